"""SGLang's /metrics, and the line that it logs for each prefill batch and every few dozen decode steps."""

import re
from collections import defaultdict
from math import isnan, nan

from tracekit.formats.log_lines import LogLine
from tracekit.model.series import Count, Gauge, Spread
from tracekit.sources import engine_named
from tracekit.sources.series.source import LogFormat, Pick, Reading, SeriesSource, Values, find, picks

_STAMP = re.compile(r"\[[\d-]* ?\d\d:\d\d:\d\d([^\]]*)\]")
_USAGE = re.compile(r"(?:token|mamba) usage: (\d+(?:\.\d+)?)")
_SETTINGS = {
    Gauge.MAX_SEQS: r"\bmax_running_requests'?[:=] ?(\d+)",
    Gauge.TOKEN_BUDGET: r"\bchunked_prefill_size'?[:=] ?(\d+)",
    Gauge.KV_TOKENS: r"\bmax_total_num_tokens=(\d+)",
}


class _Scheduler:
    """What a line means depends on the one before it."""

    def __init__(self) -> None:
        self.last_decode_s: float | None = None
        self.is_mid_prompt = False

    def prefill(self, text: str, token_budget: float) -> Values:
        new, computed, cached = (find(rf"#{name}: (\d+)", text) for name in ("new-seq", "new-token", "cached-token"))
        # A long prompt counts as new in each of its chunks.
        begun = new - self.is_mid_prompt
        pending, waiting = find(r"#pending-token: (\d+)", text), find(r"#queue-req: (\d+)", text)
        self.is_mid_prompt = computed >= token_budget or (pending > 0 and not waiting)
        counts: Values = {Count.REQUESTS: begun, Count.INPUT_TOKENS: computed + cached, Count.CACHED_TOKENS: cached}
        return counts | _gauges(text, new)

    def decode(self, text: str, at_s: float | None) -> Values:
        since_s, self.last_decode_s = self.last_decode_s, at_s
        tokens = (
            find(r"gen throughput \(token/s\): ([\d.]+)", text) * max(at_s - since_s, 0) if at_s and since_s else nan
        )
        length, share = find(r"accept len: ([\d.]+)", text), find(r"accept rate: ([\d.]+)", text)
        accepted = tokens * (1 - 1 / length) if length >= 1 else nan
        drafts: Values = {Count.ACCEPTED_TOKENS: accepted, Count.DRAFTED_TOKENS: accepted / share if share else nan}
        return {Count.OUTPUT_TOKENS: tokens} | drafts | _gauges(text, 0)


def _read_log(lines: list[LogLine]) -> list[Reading]:
    readings, schedulers, token_budget = [], defaultdict[str, _Scheduler](_Scheduler), nan
    for text, at_s, *_wrapping in lines:
        stamp = _STAMP.search(text)
        ranks = dict(re.findall(r"\b(DP|PP)(\d+)", stamp[1] if stamp else ""))
        if ranks.get("PP", "0") != "0":
            continue
        part = ranks.get("DP", "")
        if "Prefill batch" in text:
            readings.append(Reading(at_s, schedulers[part].prefill(text, token_budget), part=part))
        elif "Decode batch" in text:
            readings.append(Reading(at_s, schedulers[part].decode(text, at_s), part=part))
        elif "#retracted_reqs" in text:
            readings.append(Reading(at_s, {Count.PREEMPTIONS: find(r"#retracted_reqs: (\d+)", text)}, part=part))
        else:
            readings.append(Reading(at_s, settings := _settings(text)))
            token_budget = settings.get(Gauge.TOKEN_BUDGET, token_budget)
    return readings


def _gauges(text: str, joining: float) -> Values:
    return {
        Gauge.RUNNING: find(r"#running-req: (\d+)", text) + joining,
        # On a decode worker, requests wait for KV before they join the queue.
        Gauge.WAITING: find(r"#queue-req: (\d+)", text) + find(r"#prealloc-req: (\d+)", text, 0),
        Gauge.KV_SHARE: max(map(float, _USAGE.findall(text)), default=nan),  # The fullest of its pools.
        Count.PREEMPTIONS: 0,  # They have lines of their own.
    }


def _settings(text: str) -> Values:
    found: Values = {setting: find(pattern, text) for setting, pattern in _SETTINGS.items()}
    found[Gauge.PREFIX_CACHING] = 1 - find(r"\bdisable_radix_cache'?[:=] ?(True|False)", text)
    return {setting: value for setting, value in found.items() if "server_args=" in text or not isnan(value)}


SOURCE = SeriesSource(
    engine=engine_named("sglang"),
    prefix="sglang_",
    metrics={
        Gauge.RUNNING: picks("sglang_num_running_reqs"),
        Gauge.WAITING: (Pick("sglang_num_queue_reqs", plus=("sglang_num_decode_prealloc_queue_reqs",)),),
        Gauge.KV_SHARE: picks("sglang_token_usage"),
        Gauge.KV_TOKENS: picks("sglang_max_total_num_tokens"),
        Count.REQUESTS: picks("sglang_num_requests_total"),
        Count.ABORTED: picks("sglang_num_aborted_requests_total"),
        Count.INPUT_TOKENS: picks("sglang_prompt_tokens_total"),
        Count.CACHED_TOKENS: picks("sglang_cached_tokens_total"),
        Count.OUTPUT_TOKENS: picks("sglang_generation_tokens_total"),
        Count.PREEMPTIONS: picks("sglang_num_retracted_requests_total"),
        Count.GAPS: picks("sglang_inter_token_latency_seconds_count"),
        Count.GAP_S: picks("sglang_inter_token_latency_seconds_sum"),
        Count.QUEUE_S: picks("sglang_queue_time_seconds_sum"),
        Count.TTFT_S: picks("sglang_time_to_first_token_seconds_sum"),
        Count.E2E_S: picks("sglang_e2e_request_latency_seconds_sum"),
    },
    histograms={
        Spread.TTFT: ("sglang_time_to_first_token_seconds",),
        Spread.ITL: ("sglang_inter_token_latency_seconds",),
        Spread.TPOT: ("sglang_request_time_per_output_token_seconds",),
        Spread.E2E: ("sglang_e2e_request_latency_seconds",),
    },
    rank_labels=("tp_rank", "pp_rank", "moe_ep_rank"),
    breakdown_label="priority",
    part_label="dp_rank",
    lists_zeros=False,
    log=LogFormat(
        sign=re.compile(
            r"(?:Prefill|Decode) batch.{0,20}#(?:new-seq|running-req)"
            r"|#retracted_reqs|server_args=|max_total_num_tokens="
        ),
        read=_read_log,
        estimated=frozenset({Count.REQUESTS, Count.OUTPUT_TOKENS, Count.DRAFTED_TOKENS, Count.ACCEPTED_TOKENS}),
    ),
    get_metrics="Start SGLang with --enable-metrics.",
    get_spans="Start SGLang with --enable-trace --otlp-traces-endpoint 127.0.0.1:4317, run tracekit collect --out "
    "spans, and diagnose that folder.",
)
