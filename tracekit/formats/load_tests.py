"""The detailed results of vLLM's and SGLang's benchmarks, AIPerf and GuideLLM, as client spans. No text is kept."""

import hashlib
import heapq
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

from tracekit.formats.flat_spans import FlatSpan, attributes_of
from tracekit.formats.records import Note, Unusable, leaving_out
from tracekit.formats.server_timings import server_timings

_NS_IN = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9, "sec": 1e9}
_GUIDELLM_STATUSES = {"successful": "ok", "incomplete": "aborted", "errored": "failed"}
# With any other strategy a request is due when there is room for it, so it cannot be late.
_GUIDELLM_TIMED_STRATEGIES = ("constant", "poisson", "trace")
# For a result with no date.
_SOME_DAY_S = 1e9
# Rebuilt times of sending must account for the run's length this closely. It includes a call to the server.
_MOST_DRIFT_SHARE, _WIND_UP_NS = 0.05, 500_000_000
_VLLM_BENCH_TIMINGS = {"server_queue_times": "queue_time_ms", "server_ttfts": "time_to_first_token_ms"}


def from_vllm_bench(result: Mapping[str, Any]) -> Iterator[FlatSpan]:
    if "ttfts" not in result:
        raise Unusable("a summary from vllm bench serve, with no single requests: run it with --save-detailed")
    if "start_times" not in result:
        raise Unusable("a result from a vllm bench serve too old to record when each request was sent")
    run = f"vllm-bench-{result.get('date', '')}".rstrip("-")
    # Its times are monotonic. Only their differences are used, and the date just places them roughly.
    origin_s = _SOME_DAY_S
    with suppress(ValueError):
        origin_s = datetime.strptime(result.get("date", ""), "%Y%m%d-%H%M%S").replace(tzinfo=UTC).timestamp()
    first_s = min(filter(None, result["start_times"]), default=0)
    for name in (
        "errors",
        "itls",
        "ttfts",
        "input_lens",
        "output_lens",
        "queue_times",
        "latencies",
        *_VLLM_BENCH_TIMINGS,
    ):
        if len(result.get(name, result["start_times"])) != len(result["start_times"]):
            raise Unusable(f"in this vllm bench serve result, {name} and start_times differ in length")
    is_paced = result.get("request_rate") not in ("inf", float("inf")) or _were_due_over_time(result)
    for index, start_s in enumerate(result["start_times"]):
        error, gaps_s = result["errors"][index], result["itls"][index]
        has_token = result["ttfts"][index] > 0
        offsets_ns = [_ns(s) for s in accumulate([result["ttfts"][index], *gaps_s])] if has_token else []
        reported_s = {field: result[name][index] for name, field in _VLLM_BENCH_TIMINGS.items() if name in result}
        yield _client_span(
            {"tracekit.run.name": run, "gen_ai.request.model": result.get("model_id")},
            sent_ns=_ns(origin_s) + _ns(max(start_s - first_s, 0)),
            delay_ns=_ns(result["queue_times"][index]) if is_paced and "queue_times" in result else 0,
            e2e_ns=max([_ns(result["latencies"][index]) if "latencies" in result else 0, *offsets_ns]),
            status="failed" if error or not has_token else "ok",
            offsets_ns=offsets_ns,
            facts={
                "tracekit.client.index": index,
                "gen_ai.usage.input_tokens": result["input_lens"][index],
                "gen_ai.usage.output_tokens": result["output_lens"][index],
                **server_timings({field: s * 1e3 for field, s in reported_s.items() if isinstance(s, float)}),
            },
        )


def _were_due_over_time(result: Mapping[str, Any]) -> bool:
    """The replay of a timed trace has no rate either. In a true burst, all are due within the moment of starting."""
    times_s = [pair for pair in zip(result["start_times"], result.get("queue_times", ()), strict=False) if pair[0]]
    sent_s, due_s = [start for start, _ in times_s], [start - queued for start, queued in times_s]
    if len(times_s) < 2:
        return False
    most_burst_s = min(0.05 * (max(sent_s) - min(sent_s)), 1) + 0.002 * len(times_s)
    return bool(max(due_s) - min(due_s) > most_burst_s)


def from_sglang_bench(result: Mapping[str, Any]) -> Iterator[FlatSpan]:
    """It appends a line for each run, with neither a date nor the times of sending."""
    if "ttfts" not in result:
        raise Unusable("a summary from SGLang's bench_serving, with no single requests: run it with --output-details")
    for name in ("errors", "itls", "input_lens", "output_lens", "cached_tokens"):
        if len(result.get(name, result["ttfts"])) != len(result["ttfts"]):
            raise Unusable(f"in this bench_serving result, {name} and ttfts differ in length")
    offsets_ns = [
        [_ns(s) for s in accumulate([ttft_s, *gaps_s])] if ttft_s > 0 else []
        for ttft_s, gaps_s in zip(result["ttfts"], result["itls"], strict=True)
    ]
    lengths_ns = [max(offsets, default=0) for offsets in offsets_ns]
    sending, sent_ns = _sglang_sending(result, lengths_ns)
    fingerprint = hashlib.sha256(json.dumps(lengths_ns).encode()).hexdigest()[:6]
    run = "-".join(map(str, filter(None, ("sglang-bench", result.get("tag"), fingerprint))))
    for index, offsets in enumerate(offsets_ns):
        yield _client_span(
            {"tracekit.run.name": run},
            sent_ns=_ns(_SOME_DAY_S) + sent_ns[index],
            delay_ns=0,
            e2e_ns=lengths_ns[index],
            status="failed" if result["errors"][index] or not offsets else "ok",
            offsets_ns=offsets,
            facts={
                "gen_ai.response.id": f"request-{index}",
                "tracekit.client.send_time": sending,
                "gen_ai.usage.input_tokens": result["input_lens"][index],
                "gen_ai.usage.output_tokens": result["output_lens"][index],
                "gen_ai.usage.cache_read.input_tokens": result["cached_tokens"][index]
                if "cached_tokens" in result
                else None,
            },
        )


def _sglang_sending(result: Mapping[str, Any], lengths_ns: list[int]) -> tuple[str, list[int]]:
    """With no rate, requests go out in order, each when one of `max_concurrency` ends. A rate's draws are lost."""
    duration_ns = _ns(result["duration"])
    # Conversations go out turn by turn instead, and show only in that their input is not counted.
    if result.get("request_rate") in ("inf", float("inf")) and result.get("total_input_tokens") != 0:
        free_ns, sent_ns = [0] * min(result.get("max_concurrency") or len(lengths_ns), len(lengths_ns)), []
        for length_ns in lengths_ns:
            sent_ns.append(heapq.heapreplace(free_ns, free_ns[0] + length_ns))
        if abs(max(free_ns, default=0) - duration_ns) <= _MOST_DRIFT_SHARE * duration_ns + _WIND_UP_NS:
            return "rebuilt", sent_ns
    spacing_ns = min(((duration_ns - ns) // index for index, ns in enumerate(lengths_ns) if index), default=0)
    return "unknown", [index * max(spacing_ns, 0) for index in range(len(lengths_ns))]


def from_aiperf(record: Mapping[str, Any]) -> FlatSpan:
    about, metrics = record["metadata"], record["metrics"] or {}

    def value(*names: str) -> Any:
        return next((metrics[name]["value"] for name in names if name in metrics), None)

    def times_ns(*names: str) -> list[int]:
        name = next((name for name in names if name in metrics), None)
        metric: Any = metrics.get(name, {"value": [], "unit": "ns"})
        if metric["unit"] not in _NS_IN:
            raise Unusable(f"in this AIPerf record, metrics.{name}.unit is {metric['unit']!r:.40}, which is no time")
        values = metric["value"] if isinstance(metric["value"], list) else [metric["value"]]
        return [round(float(one) * _NS_IN[metric["unit"]]) for one in values]

    sent_ns, first_ns = int(about["request_start_ns"]), times_ns("time_to_first_token", "ttft")
    has_gaps = "inter_chunk_latency" in metrics
    is_warm_up = about.get("benchmark_phase") == "warmup"
    return _client_span(
        {"tracekit.run.name": "aiperf-warmup" if is_warm_up else "aiperf"},
        sent_ns=sent_ns,
        delay_ns=max(sent_ns - int(about.get("credit_issued_ns") or sent_ns), 0),
        e2e_ns=next(iter(times_ns("request_latency")), int(about["request_end_ns"]) - sent_ns),
        status="aborted" if about.get("was_cancelled") else "failed" if record.get("error") else "ok",
        offsets_ns=list(accumulate(first_ns + times_ns("inter_chunk_latency"))) if first_ns and has_gaps else None,
        ends_ns=first_ns + times_ns("request_latency") if first_ns else [],
        facts={
            "gen_ai.response.id": about.get("x_request_id"),
            "gen_ai.usage.input_tokens": value("input_sequence_length", "error_isl"),
            "gen_ai.usage.output_tokens": value("output_sequence_length", "output_token_count"),
        },
    )


def from_guidellm(report: Mapping[str, Any], note: Note) -> Iterator[FlatSpan]:
    """Each benchmark of a sweep is a run."""
    for number, benchmark in enumerate(report["benchmarks"]):
        resource = {"tracekit.run.name": f"guidellm-{number}"}
        strategy = ((benchmark.get("config") or benchmark.get("args") or {}).get("strategy") or {}).get("type_")
        for outcome, status in _GUIDELLM_STATUSES.items():
            for index, request in enumerate(benchmark["requests"].get(outcome) or ()):
                where = f"benchmarks[{number}].requests.{outcome}[{index}]"
                with leaving_out("GuideLLM request", request, note, where):
                    times_s = _guidellm_times(request, where)
                    if times_s.get("request_start"):  # Or the benchmark ended before it was sent.
                        yield _guidellm_span(request, times_s, resource, status, strategy in _GUIDELLM_TIMED_STRATEGIES)


def _guidellm_span(
    request: Mapping[str, Any], times_s: Any, resource: dict[str, Any], status: str, is_timed: bool
) -> FlatSpan:
    sent_s, due_s = times_s["request_start"], times_s.get("targeted_start") if is_timed else None
    ends_s = [times_s.get(f"{end}_token_iteration") for end in ("first", "last")]
    has_output = status == "ok" or ends_s[0]  # Otherwise its count is what was asked for.
    return _client_span(
        resource,
        sent_ns=_ns(sent_s),
        delay_ns=max(_ns(sent_s - (due_s or sent_s)), 0),
        e2e_ns=_ns((times_s.get("request_end") or times_s.get("resolve_end") or sent_s) - sent_s),
        status=status,
        ends_ns=[_ns(end_s - sent_s) for end_s in ends_s if end_s],
        facts={
            "gen_ai.response.id": request.get("response_id") or request["request_id"],
            "gen_ai.usage.input_tokens": request.get("prompt_tokens"),
            "gen_ai.usage.output_tokens": request.get("output_tokens") if has_output else 0,
            "gen_ai.usage.cache_read.input_tokens": request.get("cached_tokens"),
            **server_timings(request.get("response_metrics")),
        },
    )


def _guidellm_times(request: Mapping[str, Any], where: str) -> Any:
    if "info" in request:
        return request["info"]["timings"]
    if "scheduler_info" not in request:
        raise Unusable(
            f"in this GuideLLM report, {where} has neither 'info' nor 'scheduler_info', which hold its times"
        )
    return {  # The layout of 2025.
        **request["scheduler_info"],
        "targeted_start": request["scheduler_info"].get("targeted_start_time"),
        "first_token_iteration": request.get("first_token_time"),
        "last_token_iteration": request.get("last_token_time"),
    }


def _client_span(
    resource: dict[str, Any],
    *,
    sent_ns: int,
    delay_ns: int,
    e2e_ns: int,
    status: str,
    facts: dict[str, Any],
    offsets_ns: list[int] | None = None,
    ends_ns: list[int] | None = None,
) -> FlatSpan:
    """Times count from sending. `ends_ns` are those of the first and last token, for a tool that keeps no others."""
    attributes = {**facts, "tracekit.request.status": status, "tracekit.client.send_delay_ns": delay_ns}
    if offsets_ns is not None:
        attributes["tracekit.client.token_offsets_ns"] = [delay_ns + ns for ns in offsets_ns]
    else:
        ends = zip(("first", "last"), ends_ns or (), strict=False)
        attributes |= {f"tracekit.client.{end}_token_offset_ns": delay_ns + ns for end, ns in ends}
    # From its content, so that a result which is read twice counts once.
    digest = hashlib.sha256(json.dumps([resource, sent_ns, attributes]).encode()).hexdigest()
    span = {
        "traceId": digest[:32],
        "spanId": digest[32:48],
        "name": "client_request",
        "kind": "SPAN_KIND_CLIENT",
        "startTimeUnixNano": sent_ns - delay_ns,
        "endTimeUnixNano": sent_ns + e2e_ns,
        "attributes": attributes_of({name: item for name, item in attributes.items() if item is not None}),
    }
    return {**resource, "service.instance.id": "client"}, None, span


def _ns(seconds: float) -> int:
    return round(float(seconds) * 1e9)
