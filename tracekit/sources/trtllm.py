"""TensorRT-LLM's one flat span a request. Its queue runs from arrival."""

from tracekit.model.abilities import Ability
from tracekit.sources.source import Engine, RequestSpan, Source

# The span has the same name as vLLM's, and `service.name` is not reliable, so the attributes decide.
_CONDITION = r"""
    attributes['gen_ai.latency.time_in_model_prefill'] IS NULL AND attributes['gen_ai.usage.num_sequences'] IS NULL
    AND (attributes['gen_ai.latency.kv_cache_transfer_time'] IS NOT NULL
        OR regexp_full_match(attributes['gen_ai.request.id']::VARCHAR, '\d+'))
"""

_SQL = """
INSERT INTO _source_requests BY NAME
SELECT
    * EXCLUDE (attributes, events),
    start_ns AS queued_ns,
    start_ns + _latency_ns(attributes, 'time_in_queue') AS scheduled_ns,
    true AS mixes_steps
FROM _genai_requests;

-- The events may be on another clock than the span. If so, the transfer is put just before the first token.
INSERT INTO _source_waits (request_span_id, state, start_ns, end_ns)
WITH transfers AS (
    SELECT
        span_id,
        _latency_ns(attributes, 'kv_cache_transfer_time') AS transfer_ns,
        [event.time_ns FOR event IN events IF event.name = 'kv_cache_transfer_end'][1] AS event_ns,
        if(event_ns BETWEEN start_ns AND end_ns, event_ns, first_token_ns) AS until_ns
    FROM _genai_requests
)
SELECT span_id, 'kv_transfer', until_ns - transfer_ns, until_ns FROM transfers WHERE transfer_ns > 0;
"""

SOURCE = Source(
    name="trtllm",
    engine=Engine(
        name="trtllm",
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
    request_span=RequestSpan(name="name = 'llm_request'", condition=_CONDITION),
    sql=_SQL,
    abilities=frozenset({Ability.STAGES, Ability.CACHE_HITS}),
    phases={
        "queue": ("frontend",),
        "prefill": ("preempted", "recompute", "host"),
        "prefill_wait": (),
        "decode": ("preempted", "recompute", "host"),
        "interference": (),
        "kv_transfer": (),
        "delivery": (),
    },
)
