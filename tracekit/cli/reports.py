"""Ledgers and comparisons as terminal text. A ~ marks an estimate."""

from typing import Any

from tracekit.analysis.comparison import Change, Comparison
from tracekit.cli.terminal import heading, plain, say, show_list, show_table
from tracekit.present.numbers import amount, duration, percent

_LATENCIES = {
    "ttft_ms": "TTFT",
    "itl_ms": "ITL",
    "tpot_ms": "TPOT",
    "worst_gap_ms": "worst gap",
    "e2e_ms": "end-to-end",
}
_STYLES = {"better": "green", "worse": "red", "unclear": "dim"}
_LARGEST_PHASES = 3


def show_latencies(metrics: dict[str, Any]) -> None:
    body = (
        (label, *(duration(metrics[name][p] * 1e6) if metrics[name] else "unknown" for p in ("p50", "p90", "p99")))
        for name, label in _LATENCIES.items()
        if name in metrics
    )
    show_table(["", "p50", "p90", "p99"], body)


def show_requests(requests: list[dict[str, Any]], top: int) -> None:
    def largest_phases(request: dict[str, Any]) -> str:
        known = (phase for phase in request["phases_ns"].items() if phase[1])
        largest = sorted(known, key=lambda phase: -phase[1])[:_LARGEST_PHASES]
        return ", ".join(
            f"{phase} {'~' * (phase in request['estimated_phases'])}{duration(ns)}" for phase, ns in largest if ns
        )

    def known(ns: int | None) -> str:
        return "-" if ns is None else duration(ns)

    slowest = sorted(requests, key=lambda request: -request["e2e_ns"])[:top]
    body = (
        (
            r["request_id"] + ("" if r["status"] == "ok" else f" ({r['status']})"),
            *("?" if r[name] is None else f"{r[name]:,}" for name in ("input_tokens", "output_tokens")),
            known(r["ttft_ns"]),
            known(r["worst_gap_ns"]),
            known(r["e2e_ns"]),
            largest_phases(r),
        )
        for r in slowest
    )
    show_table(["request", "in", "out", "TTFT", "worst gap", "total", "largest phases"], body, left=(0, 6))
    say(
        f"The slowest {len(slowest):,} of {len(requests):,}. ~ marks an estimate. For one request's story, add --id.",
        "dim",
    )


def show_stories(requests: list[dict[str, Any]]) -> None:
    for request in requests:
        if len(requests) > 1:
            heading(f"Instance {request['instance']}, span {request['span_id']}")
        for sentence in request["story"]:
            say(sentence)
        say()
        body = [
            (phase, "~" * (phase in request["estimated_phases"]) + duration(ns), percent(ns / request["e2e_ns"]))
            for phase, ns in request["phases_ns"].items()
            if ns
        ]
        show_table(["phase", "time", "share"], [*body, ("total", duration(request["e2e_ns"]), "")])


def show_blame(blamed: list[dict[str, Any]], top: int) -> None:
    if not blamed:
        say("No prompt held up another request.")
        return
    body = (
        (
            culprit["request_id"],
            "?" if culprit["input_tokens"] is None else f"{culprit['input_tokens']:,}",
            f"{culprit['victims']:,}",
            *(
                "~" * (culprit["is_estimate"] and culprit[name] > 0) + duration(culprit[name])
                for name in ("worst_stall_ns", "interference_ns", "queue_delay_ns")
            ),
        )
        for culprit in blamed[:top]
    )
    show_table(["request", "prompt", "streams stalled", "worst stall", "cost to streams", "cost to queue"], body)
    say(f"The worst {min(top, len(blamed)):,} of {len(blamed):,}. ~ marks an estimate.", "dim")


def show_comparison(comparison: Comparison) -> None:
    say(comparison.verdict, "bold")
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


def _signed(ns: float) -> str:
    return ("+" if ns > 0 else "") + duration(ns)
