"""Two runs side by side: every metric, how sure each change is, and where the tail's time moved."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from tracekit.analysis.bootstrap import PERCENTILES, Estimate, latency_percentiles_ms, throughput
from tracekit.diagnosis.contrast import same_work_ratio
from tracekit.diagnosis.problems import outside_failures
from tracekit.model.closed_loop import find_closed_loop
from tracekit.model.instances import is_predicted, kinds, viewpoint
from tracekit.present.numbers import series
from tracekit.present.sentences import word
from tracekit.store.database import Connection, row, rows, value
from tracekit.store.progress import working

# An interval covers the luck of which requests came, not a machine's drift from run to run.
_MIN_CHANGE = 0.10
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
_WORKLOAD = """
    SELECT
        count(*) AS "number of requests",
        (count(*) - 1) * 1e9 / (SELECT arrivals_ns FROM _period) AS "requests per second",
        median(input_tokens) AS "median prompt length",
        avg(input_tokens) AS "mean prompt length",
        if(bool_and(status = 'ok'), avg(output_tokens), NULL) AS "mean output length"
    FROM requests
"""
# These are noisy or near zero, so they must also differ by the amount given.
_SHAPE = """
    SELECT
        stddev_pop(gap_ns) / nullif(avg(gap_ns), 0) AS "burstiness (spread of arrival gaps over their mean)",
        sum(cached_tokens + lost_tokens) / nullif(sum(input_tokens), 0) AS "share of prompt tokens seen before"
    FROM (SELECT *, start_ns - lag(start_ns) OVER (ORDER BY start_ns) AS gap_ns FROM requests)
"""
_SHAPE_MARGINS = (0.5, 0.1)
_TIMING = ("requests per second", "burstiness (spread of arrival gaps over their mean)")
_SETTINGS = "model device role policy token_budget max_seqs block_size num_blocks chunked_prefill prefix_caching"


@dataclass(frozen=True, kw_only=True)
class Change:
    metric: str
    """For example `ttft_p99_ms`, or `output_tokens_per_s`."""
    label: str
    before: float | None
    after: float | None
    interval: tuple[float, float] | None
    """The 95% bootstrap interval of after minus before."""
    outcome: Literal["better", "worse", "unclear"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    verdict: str
    metrics: list[Change]
    tail_phases_ns: dict[str, dict[str, dict[str, int]]]
    """For `ttft` and `e2e`: each phase's mean in the slowest tenth of requests, `before` and `after`."""
    workload_changes: list[str]
    engine_changes: list[str]
    caveats: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@working("Resampling both runs")
def compare(before: Connection, after: Connection) -> Comparison:
    is_replay = _is_replay(before, after)
    before_seed, after_seed = (None, None) if is_replay else (1, 2)
    changes = []
    have_clients = all(value(db, "SELECT count(*) FROM clients") for db in (before, after))
    have_waits = all(value(db, "SELECT count(step_wait_ns) FROM _selected") for db in (before, after))
    latencies = _LATENCIES | (_STEP_WAIT if have_waits else {}) | (_CLIENT_LATENCIES if have_clients else {})
    for name, (label, query) in latencies.items():
        olds, news = (
            latency_percentiles_ms(before, query, before_seed),
            latency_percentiles_ms(after, query, after_seed),
        )
        for p, old, new in zip(PERCENTILES, olds, news, strict=True):
            changes.append(_change(f"{name}_p{p}_ms", f"{label} p{p}", old, new, good_sign=-1))
    rates = throughput(before, before_seed), throughput(after, after_seed)
    changes.append(_change("output_tokens_per_s", "throughput", *rates, good_sign=1))
    clients = [_clients_of_closed_loop(db) for db in (before, after)]
    workload_changes = _workload_changes(before, after, clients)
    caveats = _caveats(before, after, is_replay, clients)
    warnings = (
        ["The workload changed, so these differences are not the engine's alone."] if workload_changes else caveats
    )
    predicted = [
        f"The run {side} is predicted, not measured."
        for side, db in (("before", before), ("after", after))
        if is_predicted(db)
    ]
    return Comparison(
        verdict=" ".join([*predicted, *warnings[:1], _verdict(changes)]),
        metrics=changes,
        tail_phases_ns={metric: _tail_phases(before, after, metric) for metric in ("ttft", "e2e")},
        workload_changes=workload_changes,
        engine_changes=_engine_changes(before, after),
        caveats=predicted + caveats,
    )


def _is_replay(before: Connection, after: Connection) -> bool:
    """The same prompt lengths, arriving at much the same times."""
    query = "SELECT input_tokens, start_ns - min(start_ns) OVER () AS at_ns FROM requests ORDER BY request_no"
    old, new = rows(before, query), rows(after, query)
    slack_ns = _MIN_CHANGE * old[-1]["at_ns"] / len(old) + value(
        before, "SELECT coalesce(max(typical_step_ns), 0) FROM instances"
    )
    return len(old) == len(new) and all(
        a["input_tokens"] == b["input_tokens"] and abs(a["at_ns"] - b["at_ns"]) <= slack_ns
        for a, b in zip(old, new, strict=True)
    )


def _change(metric: str, label: str, before: Estimate, after: Estimate, good_sign: int) -> Change:
    interval = None
    outcome: Literal["better", "worse", "unclear"] = "unclear"
    if before.resampled is not None and after.resampled is not None:
        assert before.value is not None and after.value is not None
        low, high = np.percentile(after.resampled - before.resampled, [2.5, 97.5])
        interval = float(low), float(high)
        difference = after.value - before.value
        if (low > 0 or high < 0) and abs(difference) >= _MIN_CHANGE * before.value:
            outcome = "better" if difference * good_sign > 0 else "worse"
    return Change(
        metric=metric, label=label, before=before.value, after=after.value, interval=interval, outcome=outcome
    )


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


def _workload_changes(before: Connection, after: Connection, clients: list[int | None]) -> list[str]:
    old, new = (row(db, _SHAPE) | row(db, _WORKLOAD) for db in (before, after))
    margins = dict(zip(old, _SHAPE_MARGINS, strict=False))
    if all(clients):
        # Such clients send when they are answered, so their timing is the engine's doing.
        old["number of clients"], new["number of clients"] = clients
        old = {name: figure for name, figure in old.items() if name not in _TIMING}
        if abs(_duration_ratio(before, after) - 1) <= _MIN_CHANGE:
            del old["number of requests"]
    return [
        f"{name}: {old[name]:,.4g} to {new[name]:,.4g}"
        for name in old
        if old[name] is not None
        and new[name] is not None
        and abs(new[name] - old[name]) > max(_MIN_CHANGE * old[name], margins.get(name, 0))
    ]


def _clients_of_closed_loop(db: Connection) -> int | None:
    loop = find_closed_loop(*db.execute("SELECT list(start_ns), list(end_ns) FROM requests").fetchall()[0])
    return loop.clients if loop else None


def _duration_ratio(before: Connection, after: Connection) -> float:
    old, new = (value(db, "SELECT greatest(max(start_ns) - min(start_ns), 1) FROM requests") for db in (before, after))
    return float(new / old)


def _engine_changes(before: Connection, after: Connection) -> list[str]:
    columns = ", ".join(
        f"coalesce(string_agg(DISTINCT {name}::VARCHAR ORDER BY {name}::VARCHAR), 'unknown') AS {name}"
        for name in _SETTINGS.split()
    )
    old, new = (row(db, f"SELECT count(*) AS instances, {columns} FROM instances") for db in (before, after))
    return [f"{name}: {old[name]} to {new[name]}" for name in old if old[name] != new[name]]


def _caveats(before: Connection, after: Connection, is_replay: bool, clients: list[int | None]) -> list[str]:
    """The gravest first."""
    caveats = []
    if (sources := (viewpoint(before), viewpoint(after)))[0] != sources[1]:
        caveats.append("The run before is as its {} saw it, and the run after as its {} did.".format(*sources))
    elif {kind.source for kind in kinds(before)} != {kind.source for kind in kinds(after)}:
        caveats.append("The runs were recorded in different ways, so a phase may move only because one cannot see it.")
    for name, db in (("before", before), ("after", after)):
        seen = row(
            db, "SELECT count(*) AS total, count(*) FILTER (status != 'ok' OR lacks_tokens) AS cut FROM _selected"
        )
        if seen["cut"]:
            caveats.append(
                f"In the run {name}, {seen['cut']:,} of {seen['total']:,} requests did not complete or lack steps, "
                "which can flatter its latencies."
            )
        if failures := outside_failures(db):
            caveats.append(f"In the run {name}, {word(failures)}")
    ratio = same_work_ratio(before, after)
    if ratio is not None and abs(ratio - 1) >= _MIN_CHANGE:
        caveats.append(
            f"The same decode work took {ratio:.2f} times as long after as before. "
            "No scheduler setting does that: the machine or the model changed too."
        )
    if all(clients):
        caveats.append(
            "Both loads are closed loops ({:,} and {:,} clients), so the faster is sent more.".format(*clients)
        )
    elif not is_replay:
        caveats.append("The runs are not replays of one load, so luck in their arrivals is part of any difference.")
    return caveats


def _verdict(changes: list[Change]) -> str:
    if all(change.outcome == "unclear" for change in changes):
        return "No clear change in TTFT, ITL, end-to-end latency or throughput."
    better, worse = (series(c.label for c in changes if c.outcome == outcome) for outcome in ("better", "worse"))
    return f"Better: {better}. Worse: {worse}. The rest show no clear change."
