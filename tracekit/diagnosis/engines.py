"""Each engine's own names for the settings that advice turns, and how to get more out of its traces."""

from dataclasses import dataclass

from tracekit.database import Connection, value


@dataclass(frozen=True, kw_only=True)
class Engine:
    title: str
    flags: dict[str, str]
    """By our name for the setting. For a switch, the words that turn it on."""
    kv_gauges: str = ""
    """Where else it shows KV use and preemptions."""
    see_more: str = ""
    """How to record what its own spans leave out."""


_ENGINES = {
    "instrumented_engine": Engine(
        title="the engine",
        flags={
            "token_budget": "--token-budget",
            "max_seqs": "--max-seqs",
            "num_blocks": "--num-blocks",
            "block_size": "--block-size",
            "chunked_prefill": "--chunked-prefill",
            "prefix_caching": "--prefix-caching",
            "policy": "--policy decode_first",
        },
    ),
    "vllm": Engine(
        title="vLLM",
        flags={
            "token_budget": "--max-num-batched-tokens",
            "max_seqs": "--max-num-seqs",
            "num_blocks": "--gpu-memory-utilization or --kv-cache-memory-bytes",
            "block_size": "--block-size",
            "chunked_prefill": "--enable-chunked-prefill",
            "prefix_caching": "--enable-prefix-caching",
            "prompt_share": "--long-prefill-token-threshold",
        },
        kv_gauges="vllm:kv_cache_usage_perc and vllm:num_preemptions_total on its /metrics",
        see_more="Start vLLM with --scheduler-cls instrumented_engine.vllm_plugin.TracedScheduler to record them.",
    ),
    "sglang": Engine(
        title="SGLang",
        flags={
            "token_budget": "--chunked-prefill-size",
            "max_seqs": "--max-running-requests",
            "num_blocks": "--mem-fraction-static",
            "chunked_prefill": "--enable-mixed-chunk",
        },
        kv_gauges="sglang:token_usage on its /metrics (--enable-metrics)",
        see_more="SGLANG_TRACE_LEVEL=3 records them, if there is only one tokenizer worker.",
    ),
    "trtllm": Engine(
        title="TensorRT-LLM",
        flags={
            "token_budget": "--max_num_tokens",
            "max_seqs": "--max_batch_size",
            "num_blocks": "--free_gpu_memory_fraction",
            "chunked_prefill": "--enable_chunked_prefill",
        },
        kv_gauges="the KV cache statistics on its /metrics",
        see_more="Its spans cannot hold them; `tracekit load` records each gap at the client.",
    ),
}


def engine_of(db: Connection) -> Engine:
    """An engine that is not known gets our own names."""
    return _ENGINES.get(value(db, "SELECT mode(engine) FROM instances"), _ENGINES["instrumented_engine"])
