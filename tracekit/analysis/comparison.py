"""Two runs, or two selections, side by side: every metric, how sure each change is, and where the tail's time moved."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tracekit.analysis import differences, gate
from tracekit.analysis.bootstrap import Estimate, latency_percentiles_ms, read_latencies, throughput
from tracekit.analysis.differences import MIN_CHANGE, Side
from tracekit.analysis.noise import PERCENTILES, Shift, shifts
from tracekit.errors import TracekitError
from tracekit.model.instances import is_predicted
from tracekit.present.numbers import series
from tracekit.store.database import Connection, rows, value
from tracekit.store.progress import working

Outcome = Literal["better", "worse", "unclear"]

_THROUGHPUT = "output_tokens_per_s"
_OUTCOMES: dict[int, Outcome] = {-1: "better", 0: "unclear", 1: "worse"}
_OTHER_LOADS = "The runs are not replays of one load, so luck in their arrivals is part of any difference."
_OTHER_WORKLOAD = "The workload changed, so these differences are not the engine's alone."
_BEYOND_NOISE = (
    "Each interval is for one metric alone. To be better or worse, a change must also stand out from how the metrics "
    "vary over time within each side."
)
_FOLLOWS_TRAFFIC = "Throughput is not judged: here it follows the traffic that came, and how long each side is."
_LATENCIES = {
    "ttft": ("TTFT", "SELECT request_no, ttft_ns AS ns FROM requests"),
    "itl": ("ITL", "SELECT request_no, gap_ns AS ns FROM tokens"),
    "tpot": ("TPOT", "SELECT request_no, tpot_ns AS ns FROM requests"),
    "worst_gap": ("worst gap", "SELECT request_no, worst_gap_ns AS ns FROM requests"),
    "e2e": ("end-to-end", "SELECT request_no, e2e_ns AS ns FROM requests WHERE status = 'ok'"),
}
_CLIENT_LATENCIES = {
    "client_ttft": ("client's TTFT", "SELECT request_no, ttft_ns AS ns FROM clients"),
    "client_e2e": ("client's end-to-end", "SELECT request_no, e2e_ns AS ns FROM clients WHERE status = 'ok'"),
}
# Arrivals sample the length of steps, which is all that shows of a stall where gaps are not recorded.
_STEP_WAIT = {"step_wait": ("wait for the running step", "SELECT request_no, step_wait_ns AS ns FROM _selected")}


@dataclass(frozen=True, kw_only=True)
class Change:
    metric: str
    """For example `ttft_p99_ms`, or `output_tokens_per_s`."""
    label: str
    before: float | None
    after: float | None
    interval: tuple[float, float] | None
    """The 95% bootstrap interval of after minus before."""
    outcome: Outcome


@dataclass(frozen=True, kw_only=True)
class Comparison:
    verdict: str
    metrics: list[Change]
    tail_phases_ns: dict[str, dict[str, dict[str, int]]]
    """For `ttft` and `e2e`: each phase's mean in the slowest tenth of requests, `before` and `after`."""
    workload_changes: list[str]
    engine_changes: list[str]
    caveats: list[str]
    sides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For `before` and `after`: its `selection` in words, its `requests`, their first and last arrival, and where."""
    gate: dict[str, Any] = field(default_factory=dict)
    """What `--fail-if-worse` goes by. Its `outcome` is `pass`, `worse` or `cannot_tell`, and `summary` says why."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@working("Resampling both runs")
def compare(
    before: Connection, after: Connection, selections: tuple[str, str] = ("", ""), tolerance: float = MIN_CHANGE
) -> Comparison:
    """`tolerance` is the least change that counts: no interval covers a machine's drift from run to run."""
    if not 0 <= tolerance <= 10:
        raise TracekitError(f"the tolerance is a share from 0 to 10, such as 0.1 for 10%, not {tolerance}")
    old, new = Side("before", before, selections[0]), Side("after", after, selections[1])
    is_replay, are_loops = differences.is_replay(old, new), bool(old.clients and new.clients)
    # Parts of a trace differ in length and in traffic, and most such pairs have some metric whose interval misleads.
    allows_for_luck = any(selections) and not is_replay
    seeds = (None, None) if is_replay else (1, 2)
    changes, moves = _latency_changes(before, after, seeds, tolerance)
    if allows_for_luck:
        changes = [_judged(change, moves.get(change.metric), tolerance) for change in changes]
    rates = throughput(before, seeds[0]), throughput(after, seeds[1])
    rate = _change(_THROUGHPUT, "throughput", *rates, good_sign=1, tolerance=tolerance)
    is_limited = is_replay or differences.are_limited_by_the_engine(old, new)
    follows_traffic = allows_for_luck and not is_limited
    changes.append(replace(rate, outcome="unclear") if follows_traffic else rate)
    if rate.outcome == "worse" and is_limited and rate.before and rate.after:
        moves[_THROUGHPUT] = Shift(rate.before / rate.after, 1)

    counts = gate.counts(before), gate.counts(after)
    judgement = gate.judge(moves, {change.metric: change.label for change in changes}, *counts, tolerance)
    workload_changes = differences.workload_changes(old, new, allows_for_luck=allows_for_luck)
    caveats = differences.caveats(old, new) + [_OTHER_LOADS] * (not (is_replay or are_loops or any(selections)))
    warnings = [_OTHER_WORKLOAD] if workload_changes else caveats[:1]
    predicted = [f"The run {side.name} is predicted, not measured." for side in (old, new) if is_predicted(side.db)]
    answer = _verdict(changes, judgement, is_by_gate=allows_for_luck, has_throughput=not follows_traffic)
    # Between parts of one trace, the answer is wanted first.
    sentences = [answer, *warnings, *_naming(old, new)] if any(selections) else [*warnings, answer]
    return Comparison(
        verdict=" ".join([*predicted, *sentences]),
        metrics=changes,
        tail_phases_ns={metric: _tail_phases(before, after, metric) for metric in ("ttft", "e2e")},
        workload_changes=workload_changes,
        engine_changes=differences.engine_changes(old, new),
        caveats=predicted + caveats + [_BEYOND_NOISE] * allows_for_luck + [_FOLLOWS_TRAFFIC] * follows_traffic,
        sides={side.name: side.summary for side in (old, new)},
        gate=judgement,
    )


def _latency_changes(
    before: Connection, after: Connection, seeds: tuple[int | None, int | None], tolerance: float
) -> tuple[list[Change], dict[str, Shift | None]]:
    """Each by its own interval; and, for those that either side shows, against the noise of them all."""
    have_clients = all(value(db, "SELECT count(*) FROM clients") for db in (before, after))
    have_waits = all(value(db, "SELECT count(step_wait_ns) FROM _selected") for db in (before, after))
    latencies = _LATENCIES | (_STEP_WAIT if have_waits else {}) | (_CLIENT_LATENCIES if have_clients else {})
    changes, moves = [], {}
    for name, (label, query) in latencies.items():
        old, new = read_latencies(before, query), read_latencies(after, query)
        olds, news = latency_percentiles_ms(before, old, seeds[0]), latency_percentiles_ms(after, new, seeds[1])
        found = shifts(old, new, is_paired=seeds[0] is None, num_metrics=len(latencies) * len(PERCENTILES))
        for p, one, other, shift in zip(PERCENTILES, olds, news, found, strict=True):
            metric = f"{name}_p{p}_ms"
            changes.append(_change(metric, f"{label} p{p}", one, other, good_sign=-1, tolerance=tolerance))
            if one.value is not None or other.value is not None:
                moves[metric] = shift
    return changes, moves


def _change(metric: str, label: str, before: Estimate, after: Estimate, *, good_sign: int, tolerance: float) -> Change:
    interval = None
    outcome: Outcome = "unclear"
    if before.resampled is not None and after.resampled is not None:
        assert before.value is not None and after.value is not None
        low, high = np.percentile(after.resampled - before.resampled, [2.5, 97.5])
        interval = float(low), float(high)
        difference = after.value - before.value
        if (low > 0 or high < 0) and abs(difference) >= tolerance * before.value:
            outcome = "better" if difference * good_sign > 0 else "worse"
    return Change(
        metric=metric, label=label, before=before.value, after=after.value, interval=interval, outcome=outcome
    )


def _judged(change: Change, shift: Shift | None, tolerance: float) -> Change:
    return replace(change, outcome=_OUTCOMES[shift.direction(tolerance) if shift else 0])


def _tail_phases(before: Connection, after: Connection, metric: str) -> dict[str, dict[str, int]]:
    query = f"""
        WITH
            timed AS (FROM requests WHERE {"ttft_ns IS NOT NULL" if metric == "ttft" else "status = 'ok'"}),
            tail AS (FROM timed WHERE {metric}_ns >= (SELECT quantile_cont({metric}_ns, 0.9) FROM timed))
        SELECT phase, (coalesce(sum(ns), 0) / greatest((SELECT count(*) FROM tail), 1))::BIGINT AS ns
        FROM (SELECT DISTINCT phase, position FROM _phases)
        LEFT JOIN (FROM ledger SEMI JOIN tail USING (request_no) WHERE stage = 'ttft' OR $1) USING (phase)
        GROUP BY phase, position ORDER BY position
    """
    sides = zip(rows(before, query, metric == "e2e"), rows(after, query, metric == "e2e"), strict=True)
    return {old["phase"]: {"before": old["ns"], "after": new["ns"]} for old, new in sides if old["ns"] or new["ns"]}


def _naming(before: Side, after: Side) -> list[str]:
    if before.selection == after.selection:
        return [f"Both sides are the requests {before.selection}."] if before.selection else []
    old, new = (f"requests {side.selection}" if side.selection else "the whole run" for side in (before, after))
    return [f"Before: {old}. After: {new}."]


def _verdict(changes: list[Change], judgement: dict[str, Any], *, is_by_gate: bool, has_throughput: bool) -> str:
    better, worse = ([c.label for c in changes if c.outcome == outcome] for outcome in ("better", "worse"))
    worse = ["the share of requests that failed"] * (gate.FAILED in judgement["worse"]) + worse
    if better or worse:
        return f"Better: {series(better)}. Worse: {series(worse)}. The rest show no clear change."
    if is_by_gate and judgement["outcome"] == "cannot_tell":
        return f"Cannot tell. {judgement['summary']}"
    others = ", end-to-end latency or throughput" if has_throughput else " or end-to-end latency"
    return f"No clear change in TTFT, ITL{others}."
