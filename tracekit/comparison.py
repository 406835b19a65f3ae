"""Two runs side by side: every metric, how sure each change is, and where the tail's time moved."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from tracekit.bootstrap import PERCENTILES, Estimate, latency_percentiles_ms, throughput
from tracekit.database import Connection, row, rows, value
from tracekit.diagnosis.load_contrast import same_work_ratio
from tracekit.wording import series

# An interval covers the luck of which requests came, not a machine's drift from run to run.
_MIN_CHANGE = 0.10
_LATENCIES = {
    "ttft": ("TTFT", "SELECT request_no, ttft_ns AS ns FROM requests"),
    "itl": ("ITL", "SELECT request_no, gap_ns AS ns FROM tokens"),
    "tpot": ("TPOT", "SELECT request_no, tpot_ns AS ns FROM requests"),
    "worst_gap": ("worst gap", "SELECT request_no, worst_gap_ns AS ns FROM requests"),
    "e2e": ("end-to-end", "SELECT request_no, e2e_ns AS ns FROM requests WHERE status = 'ok'"),
}
_WORKLOAD = """
    SELECT
        count(*) AS "number of requests",
        (count(*) - 1) * 1e9 / nullif(max(start_ns) - min(start_ns), 0) AS "requests per second",
        median(input_tokens) AS "median prompt length",
        avg(input_tokens) AS "mean prompt length",
        avg(output_tokens) FILTER (status = 'ok') AS "mean output length"
    FROM requests
"""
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


def compare(before: Connection, after: Connection) -> Comparison:
    prompts = "SELECT list(input_tokens ORDER BY request_no) FROM requests"
    after_seed = 0 if value(before, prompts) == value(after, prompts) else 1
    changes = []
    for name, (label, query) in _LATENCIES.items():
        olds, news = (latency_percentiles_ms(before, query, 0), latency_percentiles_ms(after, query, after_seed))
        for p, old, new in zip(PERCENTILES, olds, news, strict=True):
            changes.append(_change(f"{name}_p{p}_ms", f"{label} p{p}", old, new, good_sign=-1))
    rates = throughput(before, 0), throughput(after, after_seed)
    changes.append(_change("output_tokens_per_s", "throughput", *rates, good_sign=1))
    workload_changes = _workload_changes(before, after)
    return Comparison(
        verdict=_verdict(changes, workload_changes),
        metrics=changes,
        tail_phases_ns={metric: _tail_phases(before, after, metric) for metric in ("ttft", "e2e")},
        workload_changes=workload_changes,
        engine_changes=_engine_changes(before, after),
        caveats=_caveats(before, after),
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
        FROM _phases LEFT JOIN (FROM ledger SEMI JOIN tail USING (request_no) WHERE stage = 'ttft' OR $1) USING (phase)
        GROUP BY phase, position ORDER BY position
    """
    sides = zip(rows(before, query, metric == "e2e"), rows(after, query, metric == "e2e"), strict=True)
    return {old["phase"]: {"before": old["ns"], "after": new["ns"]} for old, new in sides if old["ns"] or new["ns"]}


def _workload_changes(before: Connection, after: Connection) -> list[str]:
    old, new = row(before, _WORKLOAD), row(after, _WORKLOAD)
    return [
        f"{name}: {old[name]:,.4g} to {new[name]:,.4g}"
        for name in old
        if old[name] is not None and new[name] is not None and abs(new[name] - old[name]) > _MIN_CHANGE * old[name]
    ]


def _engine_changes(before: Connection, after: Connection) -> list[str]:
    columns = ", ".join(
        f"coalesce(string_agg(DISTINCT {name}::VARCHAR ORDER BY {name}::VARCHAR), 'unknown') AS {name}"
        for name in _SETTINGS.split()
    )
    old, new = (row(db, f"SELECT count(*) AS instances, {columns} FROM instances") for db in (before, after))
    return [f"{name}: {old[name]} to {new[name]}" for name in old if old[name] != new[name]]


def _caveats(before: Connection, after: Connection) -> list[str]:
    caveats = []
    ratio = same_work_ratio(before, after)
    if ratio is not None and abs(ratio - 1) >= _MIN_CHANGE:
        caveats.append(
            f"The same decode work took {ratio:.2f} times as long after as before. No scheduler setting does that: "
            "the machine or the model changed too."
        )
    for name, db in (("before", before), ("after", after)):
        seen = row(
            db, "SELECT count(*) AS total, count(*) FILTER (status != 'ok' OR lacks_tokens) AS partial FROM _selected"
        )
        if seen["partial"]:
            caveats.append(
                f"In the run {name}, {seen['partial']:,} of {seen['total']:,} requests did not complete or lack steps, "
                "which can flatter its latencies."
            )
    return caveats


def _verdict(changes: list[Change], workload_changes: list[str]) -> str:
    def labelled(outcome: str) -> str:
        return series(change.label for change in changes if change.outcome == outcome)

    verdict = f"Better: {labelled('better')}. Worse: {labelled('worse')}. The rest show no clear change."
    if all(change.outcome == "unclear" for change in changes):
        verdict = "No clear change in TTFT, ITL, end-to-end latency or throughput."
    if workload_changes:
        return f"The workload changed, so these differences are not the engine's alone. {verdict}"
    return verdict
