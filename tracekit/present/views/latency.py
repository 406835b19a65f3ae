"""Many requests at once: by percentile, by length, and quiet against loaded."""

import pandas as pd

from tracekit.model.abilities import Ability
from tracekit.model.instances import all_can
from tracekit.present.charts import requests as charts
from tracekit.present.numbers import count, duration
from tracekit.present.views.engines import how_to_record
from tracekit.present.views.markup import request_link, table
from tracekit.present.views.page import Context

COHORT_METRICS = {
    "median TTFT": "median(ttft_ns)",
    "p99 TTFT": "quantile_cont(ttft_ns, 0.99)",
    "median TPOT": "median(tpot_ns)",
    "worst gap": "max(worst_gap_ns)",
    "median end-to-end": "median(e2e_ns) FILTER (status = 'ok')",
}
_LISTED_REQUESTS = 12


def percentiles(context: Context) -> None:
    measures = (
        ("ttft", "ttft_ns", "1", "Time to first token", "ms"),
        ("stream", "tpot_ns", "greatest(output_tokens - 1, 1)", "The stream, ranked by TPOT", "ms per token"),
    )
    for stage, metric, divisor, title, unit in measures:
        bars = context.query(f"""
            WITH
                ranked AS (
                    SELECT *, row_number() OVER (ORDER BY {metric}, request_no) AS rank, count(*) OVER () AS total
                    FROM chosen WHERE {metric} IS NOT NULL
                ),
                picks AS (FROM ranked, (VALUES (50), (90), (99)) AS t(p) WHERE rank = ceil(total * p / 100))
            SELECT
                'p' || p || ': ' || picks.request_id AS label, phase, ns / 1e6 / {divisor} AS ms, is_estimate,
                'request:' || request_no AS action
            FROM picks JOIN ledger USING (request_no) WHERE stage = '{stage}' AND phase != 'delivery' ORDER BY p
        """)
        if bars.empty:
            context.page.say_empty(f"{title}: no request in the selection has the tokens for this.")
        else:
            context.page.draw(charts.phase_bars(bars, title, unit))


def cohorts(context: Context) -> None:
    picked = context.scope.selection.cohort
    cells = context.without_cohort().query(f"""
        SELECT
            band(input_tokens) AS input_from, band(output_tokens) AS output_from,
            count(*) AS requests, {COHORT_METRICS[context.cohort_metric]} / 1e6 AS ms
        FROM chosen WHERE input_tokens + output_tokens IS NOT NULL GROUP BY ALL
    """)
    if cells.empty:
        context.page.say_empty(
            "No request in the selection has known lengths. Widen it, or record prompt and output tokens, as "
            "`tracekit load` does."
        )
        return
    if cells.ms.isna().all():
        context.page.say_empty(f"There is no {context.cohort_metric} to show: {_why_no_metric(context)}")
        return
    bands = list(zip(cells.input_from, cells.output_from, strict=True))
    cells = cells.assign(
        prompt=cells.input_from.map(band_name),
        output=cells.output_from.map(band_name),
        value=["none" if pd.isna(ms) else duration(ms * 1e6) for ms in cells.ms],
        count=[count(number, "request") for number in cells.requests],
        is_selected=[band == picked for band in bands],
        label=[f"cohort of {band_name(prompt)} in and {band_name(output)} out" for prompt, output in bands],
        action=[f"cohort:{prompt}:{output}" for prompt, output in bands],
    )
    context.page.draw(charts.heat_map(cells, context.cohort_metric))
    _list_cohort(context)


def _why_no_metric(context: Context) -> str:
    if context.cohort_metric == "worst gap" and not all_can(context.db, Ability.TOKEN_TIMES):
        return f"these spans do not record single gaps. {how_to_record(context.db, Ability.TOKEN_TIMES)}"
    return "no request in the selection has one. Choose another metric."


def _list_cohort(context: Context) -> None:
    if context.scope.selection.cohort is None:
        return
    listed = context.query(f"""
        SELECT *, count(*) OVER () AS total FROM chosen ORDER BY e2e_ns DESC, request_no LIMIT {_LISTED_REQUESTS}
    """).to_dict("records")
    if not listed:
        context.page.say_empty("No request of this cohort was open in the selected window.")
        return
    body = (
        (
            request_link(r["request_no"], r["request_id"]),
            r["status"],
            f"{r['input_tokens']:,}",
            f"{r['output_tokens']:,}",
            *("" if pd.isna(r[name]) else duration(r[name]) for name in ("ttft_ns", "worst_gap_ns", "e2e_ns")),
        )
        for r in listed
    )
    context.page.say(f"The slowest {len(listed)} of the cohort's {listed[0]['total']:,}:")
    context.page.add(table(["request", "status", "in", "out", "TTFT", "worst gap", "total"], body, left=(0, 1)))


def quiet_and_loaded(context: Context) -> None:
    def mean_phases(groups: str) -> str:
        return f"""
            WITH
                grouped AS ({groups}),
                sizes AS (SELECT side, count(*) AS requests, sum(output_tokens - 1) AS gaps FROM grouped GROUP BY side)
            SELECT
                side || ' (' || requests || ' requests)' AS label, stage, phase, bool_or(is_estimate) AS is_estimate,
                sum(ns) / 1e6 / if(stage = 'ttft', requests, nullif(gaps, 0)) AS ms
            FROM grouped JOIN sizes USING (side) JOIN ledger USING (request_no) WHERE phase != 'delivery'
            GROUP BY side, requests, gaps, stage, phase ORDER BY side DESC
        """

    timed = "ttft_ns IS NOT NULL"
    if context.baseline is None:
        by_load = f"SELECT *, load AS side FROM chosen JOIN arrival_load USING (request_no) WHERE {timed}"
        bars = context.query(mean_phases(f"{by_load} AND load IS NOT NULL"))
    else:
        quiet = context.baseline.execute(mean_phases(f"SELECT *, 'baseline' AS side FROM requests WHERE {timed}")).df()
        bars = pd.concat([quiet, context.query(mean_phases(f"SELECT *, 'this run' AS side FROM chosen WHERE {timed}"))])
    if bars.label.nunique() < 2:
        context.page.say_empty(
            "These requests do not divide into quiet and busy arrivals. Give a baseline to set them against."
        )
        return
    for stage, title, unit in (("ttft", "Mean time to first token", "ms"), ("stream", "The stream", "ms per token")):
        if not (part := bars[bars.stage == stage].dropna()).empty:
            context.page.draw(charts.phase_bars(part, title, unit))


def band_name(least: int) -> str:
    return f"{least:,}-{4 * least - 1:,}" if least else "0"
