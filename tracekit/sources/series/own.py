"""The /metrics of `tracekit serve`."""

from math import prod

from tracekit.model.series import Count, Gauge, Spread
from tracekit.sources.series.source import Labels, Pick, SeriesSource, number, picks
from tracekit.sources.span_schema import ENGINE

_DURATION = "gen_ai_server_request_duration_seconds"


def _setting(*names: str) -> tuple[Pick, ...]:
    """Their product. OpenTelemetry puts the resource's attributes on this metric."""

    def value(labels: Labels) -> float:
        return prod(number(labels.get(f"tracekit_engine_{name}")) for name in names)

    return (Pick("target_info", value=value),)


def _ended(status: str) -> tuple[Pick, ...]:
    return (Pick(f"{_DURATION}_count", {"error_type": status}),)


def _tokens(kind: str) -> tuple[Pick, ...]:
    return (Pick("tracekit_tokens_total", {"type": kind}),)


SOURCE = SeriesSource(
    engine=ENGINE,
    prefix="tracekit_requests_",
    metrics={
        Gauge.RUNNING: picks("tracekit_requests_running"),
        Gauge.WAITING: picks("tracekit_requests_waiting"),
        Gauge.KV_SHARE: picks("tracekit_kv_usage"),
        Gauge.MAX_SEQS: _setting("max_seqs"),
        Gauge.TOKEN_BUDGET: _setting("token_budget"),
        Gauge.KV_TOKENS: _setting("num_blocks", "block_size"),
        Gauge.BLOCK_SIZE: _setting("block_size"),
        Gauge.PREFIX_CACHING: _setting("prefix_caching"),
        Count.REQUESTS: picks(f"{_DURATION}_count"),
        Count.ABORTED: _ended("aborted"),
        Count.FAILED: _ended("failed"),
        Count.REFUSED: _ended("refused"),
        Count.INPUT_TOKENS: _tokens("input"),
        Count.CACHED_TOKENS: _tokens("cached"),
        Count.OUTPUT_TOKENS: _tokens("output"),
        Count.PREEMPTIONS: picks("tracekit_preemptions_total"),
        Count.GAPS: picks("gen_ai_server_time_per_output_token_seconds_count"),
        Count.GAP_S: picks("gen_ai_server_time_per_output_token_seconds_sum"),
        Count.TTFT_S: picks("gen_ai_server_time_to_first_token_seconds_sum"),
        Count.E2E_S: picks(f"{_DURATION}_sum"),
    },
    histograms={
        Spread.TTFT: ("gen_ai_server_time_to_first_token_seconds",),
        Spread.TPOT: ("gen_ai_server_time_per_output_token_seconds",),
        Spread.E2E: (_DURATION,),
    },
    lists_zeros=False,
    get_spans="Start the server with --out spans.jsonl, and diagnose that file.",
)
