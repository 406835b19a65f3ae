"""SGLang's tree of spans a request. Its SQL is long, and so is in sglang.sql."""

from tracekit.model.abilities import Ability
from tracekit.model.phases import PHASES
from tracekit.sources.source import Engine, RequestSpan, Source
from tracekit.store.database import script

SOURCE = Source(
    name="sglang",
    engine=Engine(
        name="sglang",
        title="SGLang",
        flags={
            "token_budget": "--chunked-prefill-size",
            "max_seqs": "--max-running-requests",
            "num_blocks": "--mem-fraction-static",
            "chunked_prefill": "--enable-mixed-chunk",
            "max_adapters": "--max-loras-per-batch",
        },
        kv_gauges="sglang:token_usage on its /metrics (--enable-metrics)",
        see_more="SGLANG_TRACE_LEVEL=3 records them, if there is only one tokenizer worker.",
    ),
    request_span=RequestSpan(
        name="contains(name, 'Req ')",
        condition="""
            _text(attributes, 'rid') IS NOT NULL
            AND coalesce(_text(attributes, 'module'), 'sglang::request') = 'sglang::request'
        """,
        request_id="coalesce(_text(attributes, 'gen_ai.request.id'), _text(attributes, 'rid'))",
        companions="contains(name, 'pid:') AND attributes['thread_label'] IS NOT NULL",
    ),
    sql=script(__package__, "sglang"),
    abilities=frozenset({Ability.STAGES, Ability.TOKEN_TIMES, Ability.PREEMPTIONS, Ability.CACHE_HITS}),
    phases={phase: ("host",) * (phase in ("frontend", "prefill", "decode")) for phase in PHASES if phase != "host"},
    omits="those still open",
)
