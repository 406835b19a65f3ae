"""vLLM's /metrics, and the statistics that it logs every ten seconds."""

import re
from collections import defaultdict
from itertools import pairwise
from math import isnan, nan
from statistics import median_low

from tracekit.formats.log_lines import LogLine
from tracekit.model.series import SETTINGS, Count, Gauge, Spread
from tracekit.sources import engine_named
from tracekit.sources.series.source import Labels, LogFormat, Pick, Reading, SeriesSource, Values, find, number, picks

_USUAL_PERIOD_S = 10
_ENGINE = re.compile(r"Engine (\d+): ")
_STARTS = ("non-default args:", "args: Namespace(")
_SETTINGS = {
    Gauge.MAX_SEQS: r"\bmax_num_seqs'?[:=] ?(\d+)",
    Gauge.TOKEN_BUDGET: r"\bmax_num_batched_tokens'?[:=] ?(\d+)",
    Gauge.KV_TOKENS: r"KV cache size: ([\d,]*\d) tokens",
    Gauge.BLOCK_SIZE: r"\bblock_size'?[:=] ?(\d+)",
    Gauge.PREFIX_CACHING: r"\benable_prefix_caching'?[:=] ?(True|False)",
}


def _read_log(lines: list[LogLine]) -> list[Reading]:
    readings, rates, preemptions = [], defaultdict[str, list[Reading]](list), 0.0
    for line in lines:
        at_s = line.at_s
        if "Avg prompt throughput" in line.text:
            engine = _ENGINE.search(line.text)
            readings.append(Reading(at_s, _statistics(line.text), part=str(int(engine[1])) if engine else ""))
            rates[readings[-1].part].append(readings[-1])
        elif "SpecDecoding metrics" in line.text and readings:
            readings[-1].values[Count.ACCEPTED_TOKENS] = find(r"Accepted: (\d+)", line.text)
            readings[-1].values[Count.DRAFTED_TOKENS] = find(r"Drafted: (\d+)", line.text)
        elif "is preempted by" in line.text:
            # V0 logs every fiftieth, with their number so far.
            before, preemptions = preemptions, find(r"cumulative_preemption=(\d+)", line.text, preemptions + 1)
            readings.append(Reading(at_s, {Count.PREEMPTIONS: preemptions - before if 0 < before < preemptions else 1}))
        else:
            readings.append(Reading(at_s, _settings(line.text)))
    for own in rates.values():
        _count_tokens(own)
    return readings


def _statistics(text: str) -> Values:
    hit_share = find(r", Prefix cache hit rate: ([\d.]+)%", text) / 100
    computed = find(r"prompt throughput: ([\d.]+)", text)
    cached = computed * hit_share / (1 - hit_share) if hit_share < 1 else nan
    return {
        Gauge.RUNNING: find(r"Running: (\d+)", text),
        Gauge.WAITING: find(r"(?:Waiting|Pending): (\d+)", text) + find(r"Swapped: (\d+)", text, 0),
        Gauge.HELD: find(r"Deferred: (\d+)", text, 0),
        Gauge.KV_SHARE: find(r"KV cache usage: ([\d.]+)%", text) / 100,
        Count.INPUT_TOKENS: computed if isnan(cached) else computed + cached,
        Count.CACHED_TOKENS: cached,
        Count.OUTPUT_TOKENS: find(r"generation throughput: ([\d.]+)", text),
        # Many versions never print it, so its absence does not mean none.
        Count.PREEMPTIONS: find(r"Preemptions: (\d+)", text),
    }


def _count_tokens(rates: list[Reading]) -> None:
    """A rate covers the time since the line before, unless lines were left out while the engine was idle."""
    timed = [one for one in rates if one.at_s is not None]
    times_s = [one.at_s or 0 for one in timed]
    since_last_s = [b - a for a, b in pairwise(times_s[:1] + times_s)]
    period_s = median_low([s for s in since_last_s if 0 < s < 6 * _USUAL_PERIOD_S] or [_USUAL_PERIOD_S])
    for one, length_s in zip(timed, since_last_s, strict=True):
        one.length_s = length_s if 0 < length_s <= 1.5 * max(period_s, _USUAL_PERIOD_S) else period_s
        for tokens in (Count.INPUT_TOKENS, Count.CACHED_TOKENS, Count.OUTPUT_TOKENS):
            one.values[tokens] *= one.length_s


def _settings(text: str) -> Values:
    """A new start forgets those of the last."""
    found = {setting: find(pattern, text) for setting, pattern in _SETTINGS.items()}
    is_a_start = any(start in text for start in _STARTS)
    return {setting: found[setting] for setting in SETTINGS if is_a_start or not isnan(found[setting])}


def _kv_tokens(labels: Labels) -> float:
    given = number(labels.get("kv_cache_size_tokens"))
    return number(labels.get("num_gpu_blocks")) * number(labels.get("block_size")) if isnan(given) else given


def _ended(reason: str) -> tuple[Pick, ...]:
    return (Pick("vllm_request_success_total", {"finished_reason": reason}),)


_ITL = ("vllm_inter_token_latency_seconds", "vllm_time_per_output_token_seconds")

SOURCE = SeriesSource(
    engine=engine_named("vllm"),
    prefix="vllm_",
    metrics={
        Gauge.RUNNING: picks("vllm_num_requests_running"),
        Gauge.WAITING: (Pick("vllm_num_requests_waiting", plus=("vllm_num_requests_swapped",)),),
        Gauge.HELD: (Pick("vllm_num_requests_waiting_by_reason", {"reason": "deferred"}),),
        Gauge.KV_SHARE: picks("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc"),
        Gauge.KV_TOKENS: (Pick("vllm_cache_config_info", value=_kv_tokens),),
        Gauge.BLOCK_SIZE: (Pick("vllm_cache_config_info", value=lambda of: number(of.get("block_size"))),),
        Gauge.PREFIX_CACHING: (
            Pick("vllm_cache_config_info", value=lambda of: number(of.get("enable_prefix_caching"))),
        ),
        Count.REQUESTS: picks("vllm_request_success_total", "vllm_e2e_request_latency_seconds_count"),
        Count.ABORTED: _ended("abort"),
        Count.FAILED: _ended("error"),
        Count.INPUT_TOKENS: picks("vllm_prompt_tokens_total"),
        # The last of these also counts the look-ups of preempted requests.
        Count.CACHED_TOKENS: picks("vllm_prompt_tokens_cached_total", "vllm_prefix_cache_hits_total"),
        Count.OUTPUT_TOKENS: picks("vllm_generation_tokens_total"),
        Count.DRAFTED_TOKENS: picks("vllm_spec_decode_num_draft_tokens_total"),
        Count.ACCEPTED_TOKENS: picks("vllm_spec_decode_num_accepted_tokens_total"),
        Count.PREEMPTIONS: picks("vllm_num_preemptions_total"),
        Count.STEPS: picks("vllm_iteration_tokens_total_count"),
        Count.GAPS: picks(*(f"{name}_count" for name in _ITL)),
        Count.GAP_S: picks(*(f"{name}_sum" for name in _ITL)),
        Count.QUEUE_S: picks("vllm_request_queue_time_seconds_sum"),
        Count.PREFILL_S: picks("vllm_request_prefill_time_seconds_sum"),
        Count.DECODE_S: picks("vllm_request_decode_time_seconds_sum"),
        Count.TTFT_S: picks("vllm_time_to_first_token_seconds_sum"),
        Count.E2E_S: picks("vllm_e2e_request_latency_seconds_sum"),
    },
    histograms={
        Spread.TTFT: ("vllm_time_to_first_token_seconds",),
        Spread.ITL: _ITL,  # Older versions gave each gap the name of the mean.
        Spread.TPOT: ("vllm_request_time_per_output_token_seconds",),
        Spread.E2E: ("vllm_e2e_request_latency_seconds",),
        Spread.PREFILL: ("vllm_request_prefill_time_seconds",),
        Spread.STEP_TOKENS: ("vllm_iteration_tokens_total",),
    },
    part_label="engine",
    counts_tokens_live=True,
    log=LogFormat(
        sign=re.compile(
            "Avg prompt throughput|SpecDecoding metrics|is preempted by|non-default args:|args: Namespace[(]"
            r"|KV cache size: [\d,]+ tokens|LLM engine [(]v.*with config|Chunked prefill is enabled with"
        ),
        read=_read_log,
        least_period_s=4,
        estimated=frozenset({Count.INPUT_TOKENS, Count.CACHED_TOKENS}),
    ),
    get_spans="Start vLLM with --scheduler-cls instrumented_engine.vllm_plugin.TracedScheduler, and diagnose the "
    "folder tracekit-spans.",
)
