"""Ledgers and comparisons as terminal text. A ~ marks an estimate."""

from typing import Any

from tracekit.analysis.comparison import Change, Comparison
from tracekit.analysis.listing import ORDERS
from tracekit.cli.terminal import heading, plain, say, show_list, show_table
from tracekit.present.clock import clock_range, clock_time
from tracekit.present.numbers import amount, count, duration, percent, series, within

_LATENCIES = {
    "ttft_ms": "TTFT",
    "itl_ms": "ITL",
    "burst_gap_ms": "burst gap",
    "tpot_ms": "TPOT",
    "worst_gap_ms": "worst gap",
    "e2e_ms": "end-to-end",
}
_STYLES = {"better": "green", "worse": "red", "unclear": "dim"}
_LARGEST_PHASES = 3
_MOST_INSTANCES_NAMED = 4


def show_latencies(metrics: dict[str, Any]) -> None:
    body = (
        (label, *(duration(metrics[name][p] * 1e6) if metrics[name] else "unknown" for p in ("p50", "p90", "p99")))
        for name, label in _LATENCIES.items()
        if name in metrics
    )
    show_table(["", "p50", "p90", "p99"], body)


def show_ranges(ranges_ms: dict[str, Any]) -> None:
    """Percentiles that are known only to within a histogram's bucket."""
    body = (
        (label, *(within(*edges_ms) for edges_ms in ranges_ms[name].values()))
        for name, label in _LATENCIES.items()
        if ranges_ms.get(name)
    )
    show_table(["", "p50", "p90", "p99"], body)


def show_requests(requests: list[dict[str, Any]], sort: str, top: int, *, has_instances: bool) -> None:
    """They are in order already."""

    def largest_phases(request: dict[str, Any]) -> str:
        known = (phase for phase in request["phases_ns"].items() if phase[1])
        # The phase that they are sorted by comes first, however small.
        largest = sorted(known, key=lambda phase: (phase[0] != sort, -phase[1]))[: _LARGEST_PHASES - has_instances]
        return ", ".join(
            f"{phase} {'~' * (phase in request['estimated_phases'])}{duration(ns)}" for phase, ns in largest if ns
        )

    shown = requests[:top]
    times, day_and_zone = _times_of_day([request["start_ns"] for request in shown])
    gap, gap_title = ("tpot_ns", "TPOT") if sort == "tpot" else ("worst_gap_ns", "worst gap")
    body = (
        (
            r["request_id"] + ("" if r["status"] == "ok" else f" ({r['status']})"),
            *("?" if r[name] is None else f"{r[name]:,}" for name in ("input_tokens", "output_tokens")),
            *("-" if r[name] is None else duration(r[name]) for name in ("ttft_ns", gap, "e2e_ns")),
            arrival,
            *[r["instance_name"]] * has_instances,
            largest_phases(r),
        )
        for r, arrival in zip(shown, times, strict=True)
    )
    headers = ["request", "in", "out", "TTFT", gap_title, "total", "arrived", *["instance"] * has_instances]
    show_table([*headers, "largest phases"], body, left=(0, 6, 7, 8))
    say(f"{len(shown):,} of {len(requests):,}, {ORDERS[sort].title} first.{day_and_zone} ~ marks an estimate.", "dim")
    say("For one request's story, add --id.", "dim")


def show_groups(groups: list[dict[str, Any]], label: str, names: dict[str, str], top: int) -> None:
    """`names` has what to show in place of a value."""
    prompt_tokens = sum(group["input_tokens"] or 0 for group in groups)
    latencies = [(name, p) for name in ("ttft_ms", "tpot_ms", "e2e_ms") for p in ("p50", "p99")]
    body = (
        (
            plain("(none)", "dim") if group["value"] is None else names.get(group["value"], group["value"]),
            f"{group['requests']:,}",
            f"{group['not_ok']:,}",
            percent(group["input_tokens"] / prompt_tokens) if group["input_tokens"] else "-",
            *(duration(group[name][p] * 1e6) if group[name] else "-" for name, p in latencies),
        )
        for group in groups[:top]
    )
    titles = ["TTFT p50", "p99", "TPOT p50", "p99", "total p50", "p99"]
    show_table([label, "requests", "not ok", "of prompt tokens", *titles], body)
    if len(groups) > top:
        say(f"The first {top:,} of {len(groups):,} values. --top shows more, and --sort ttft the worst served.", "dim")


def show_stories(requests: list[dict[str, Any]]) -> None:
    for request in requests:
        if len(requests) > 1:
            heading(f"Instance {request['instance_name']}, span {request['span_id']}")
        for sentence in request["story"]:
            say(sentence)
        say()
        body = [
            (phase, "~" * (phase in request["estimated_phases"]) + duration(ns), percent(ns / request["e2e_ns"]))
            for phase, ns in request["phases_ns"].items()
            if ns
        ]
        show_table(["phase", "time", "share"], [*body, ("total", duration(request["e2e_ns"]), "")])


def show_blame(blamed: list[dict[str, Any]], top: int, *, has_instances: bool) -> None:
    if not blamed:
        say("The trace shows no prompt that held up another request.")
        return
    body = (
        (
            culprit["request_id"],
            *[culprit["instance_name"]] * has_instances,
            "?" if culprit["input_tokens"] is None else f"{culprit['input_tokens']:,}",
            f"{culprit['victims']:,}",
            *(
                "~" * (culprit["is_estimate"] and culprit[name] > 0) + duration(culprit[name])
                for name in ("worst_stall_ns", "interference_ns", "queue_delay_ns")
            ),
        )
        for culprit in blamed[:top]
    )
    costs = ["prompt", "streams stalled", "worst stall", "cost to streams", "cost to queue"]
    show_table(["request", *["instance"] * has_instances, *costs], body, left=range(1 + has_instances))
    say(f"The worst {min(top, len(blamed)):,} of {len(blamed):,}. ~ marks an estimate.", "dim")


def show_comparison(comparison: Comparison) -> None:
    say(comparison.verdict, "bold")
    if any(side["selection"] for side in comparison.sides.values()):
        say()
        sides = (_side_cells(name, side) for name, side in comparison.sides.items())
        show_table(["", "requests", "arrived", "on"], sides, left=(0, 2, 3))
    show_list("The workload changed", comparison.workload_changes)
    show_list("The engine changed", comparison.engine_changes)
    say()
    show_changes(comparison.metrics)
    for metric, title in (("ttft", "TTFT"), ("e2e", "End-to-end")):
        heading(f"{title} of the slowest tenth, by phase (prefill, decode and the waits in their steps are estimates)")
        body = (
            (phase, duration(ns["before"]), duration(ns["after"]), _signed(ns["after"] - ns["before"]))
            for phase, ns in comparison.tail_phases_ns[metric].items()
        )
        show_table(["", "before", "after", "change"], body)
    show_list("Read with care", comparison.caveats)


def show_changes(changes: list[Change]) -> None:
    def cells(change: Change) -> tuple[Any, ...]:
        is_time = change.metric.endswith("_ms")
        values = (amount(change.metric, value) for value in (change.before, change.after))
        ends = (_signed(end * 1e6) if is_time else f"{end:+,.1f}" for end in change.interval or ())
        missing = "" if None in (change.before, change.after) else "too few"
        return (change.label, *values, " to ".join(ends) or missing, plain(change.outcome, _STYLES[change.outcome]))

    show_table(["", "before", "after", "change, 95% interval", ""], map(cells, changes), left=(0, 4))


def _side_cells(name: str, side: dict[str, Any]) -> tuple[str, ...]:
    names = side["instance_names"]
    where = series(names) if len(names) <= _MOST_INSTANCES_NAMED else count(len(names), "instance")
    return name, f"{side['requests']:,}", clock_range(side["start_ns"], side["end_ns"], with_date=True), where


def _times_of_day(times_ns: list[int]) -> tuple[list[str], str]:
    """If they share a day and a zone, those are said once, in a sentence."""
    parts = [clock_time(at_ns).split(" ", 2) for at_ns in times_ns]
    if len({(day, zone) for day, _, zone in parts}) > 1:
        return [" ".join(one) for one in parts], ""
    return [time[: len("14:02:10.5")] for _, time, _ in parts], f" Times are {parts[0][2]}, on {parts[0][0]}."


def _signed(ns: float) -> str:
    return ("+" if ns > 0 else "") + duration(ns)
