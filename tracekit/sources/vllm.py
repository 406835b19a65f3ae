"""vLLM's one flat span a request."""

from tracekit.model.abilities import Ability
from tracekit.sources.source import Engine, Phases, RequestSpan, Source

# V1 times queue and prefill inside the engine's core, and exports only their lengths. They are laid out backwards
# from the first token, and what is left of TTFT lies before the queue. V0's queue runs from arrival.
_SQL = """
INSERT INTO _source_requests BY NAME
WITH spans AS (
    SELECT
        *,
        _latency_ns(attributes, 'time_in_queue') AS queue_ns,
        _latency_ns(attributes, 'time_in_model_prefill') AS prefill_ns,
        _latency_ns(attributes, 'time_in_model_decode') AS decode_ns,
        prefill_ns IS NOT NULL AS is_v1
    FROM _genai_requests
)
SELECT
    * EXCLUDE (attributes, events, queue_ns, prefill_ns, decode_ns, is_v1)
        REPLACE (coalesce(first_token_ns + decode_ns, last_token_ns) AS last_token_ns),
    if(is_v1, first_token_ns - prefill_ns - queue_ns, start_ns) AS queued_ns,
    if(is_v1, first_token_ns - prefill_ns, start_ns + queue_ns) AS scheduled_ns,
    is_v1 AS is_queued_between_steps,
    is_v1 AS mixes_steps
FROM spans;
"""

_V0_PHASES: Phases = {
    "queue": ("frontend", "kv_transfer"),
    "prefill": ("preempted", "recompute", "host"),
    "prefill_wait": (),
    "decode": ("preempted", "recompute", "host"),
    "interference": (),
    "delivery": (),
}

SOURCE = Source(
    name="vllm",
    engine=Engine(
        name="vllm",
        title="vLLM",
        flags={
            "token_budget": "--max-num-batched-tokens",
            "max_seqs": "--max-num-seqs",
            "num_blocks": "--gpu-memory-utilization or --kv-cache-memory-bytes",
            "block_size": "--block-size",
            "chunked_prefill": "--enable-chunked-prefill",
            "prefix_caching": "--enable-prefix-caching",
            "prompt_share": "--long-prefill-token-threshold",
            "largest_graph": "--max-cudagraph-capture-size",
            "max_adapters": "--max-loras",
        },
        budget_covers_slots=True,
        kv_gauges="vllm:kv_cache_usage_perc and vllm:num_preemptions_total on its /metrics",
        see_more="Start vLLM with --scheduler-cls instrumented_engine.vllm_plugin.TracedScheduler to record them.",
        has_plug_in=True,
    ),
    request_span=RequestSpan(name="name = 'llm_request'", condition="_is_about_llm(attributes)"),
    sql=_SQL,
    abilities=frozenset({Ability.STAGES, Ability.CACHE_HITS}),
    phases=_V0_PHASES,
    other_phases={"is_queued_between_steps": {**_V0_PHASES, "frontend": ("host",), "queue": ("kv_transfer",)}},
)
