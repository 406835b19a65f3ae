"""The capacity board and the roofline."""

import pandas as pd

from tracekit.analysis.capacity.supply import headroom_labels, trace_capacity
from tracekit.model.abilities import Ability
from tracekit.model.instances import any_can
from tracekit.present.charts import planning
from tracekit.present.charts.style import NEUTRAL, PHASE_COLOURS
from tracekit.present.views.engines import why_empty
from tracekit.present.views.markup import element, table
from tracekit.present.views.page import Context
from tracekit.store.database import value

_WINDOWS = 24
_NO_PEAKS = (
    "This needs steps, with the device's peaks and the model's size. Only our own engine records those: "
    "trace it with `tracekit run` or `tracekit serve`."
)
_MEASURES = {
    "input_per_s": ("Input tokens a second, arriving", PHASE_COLOURS["prefill"]),
    "output_per_s": ("Output tokens a second, produced", PHASE_COLOURS["decode"]),
    "decodes": ("Most sequences decoding at once", PHASE_COLOURS["decode"]),
    "kv_percent": ("Peak KV use (% of the pool)", NEUTRAL),
    "ttft_ms": ("p99 TTFT (ms), by arrival", NEUTRAL),
    "itl_ms": ("Worst gap between tokens (ms)", NEUTRAL),
}


def capacity(context: Context) -> None:
    windows = _windows(context)
    measures = {name: look for name, look in _MEASURES.items() if windows[name].notna().any()}
    if not measures:
        context.page.say_empty("Nothing arrived or ran in the selection. Widen it.")
        return
    if windows.is_estimate.any():
        measures["output_per_s"] = ("Output tokens a second, estimated", PHASE_COLOURS["decode"])
    context.page.draw(planning.capacity_board(windows, measures, context.scope.domain_s))
    _show_whole_run(context)


def _windows(context: Context) -> pd.DataFrame:
    scope = context.scope
    width_ns = scope.bin_ns(_WINDOWS)
    width_s = width_ns / 1e9
    # A request without token times has its tokens spread evenly from its first to its last.
    return context.query(f"""
        WITH
            arriving AS (
                SELECT
                    {scope.bin("start_ns", _WINDOWS)} AS bin, sum(input_tokens) / {width_s} AS input_per_s,
                    quantile_cont(ttft_ns, 0.99) / 1e6 AS ttft_ms
                FROM chosen WHERE start_ns >= {scope.since_ns} GROUP BY bin
            ),
            untimed AS (
                SELECT
                    output_tokens, first_token_ns AS first_ns, last_token_ns AS last_ns,
                    unnest(range({scope.bin("first_ns", _WINDOWS)}, {scope.bin("last_ns", _WINDOWS)} + 1)) AS bin
                FROM _requests SEMI JOIN chosen USING (request_no) ANTI JOIN _token_runs USING (request_no)
                WHERE output_tokens > 0 AND last_ns >= {scope.since_ns} AND first_ns <= {scope.until_ns}
            ),
            made AS (
                SELECT time_ns, gap_ns, number, false AS is_estimate FROM _later_tokens('chosen')
                UNION ALL
                SELECT time_ns, coalesce(gap_ns, if(extra_tokens > 0, 0, NULL)), 1 + extra_tokens, false
                FROM _token_runs SEMI JOIN chosen USING (request_no)
                UNION ALL
                SELECT
                    {scope.since_ns} + bin * {width_ns} AS edge_ns, NULL,
                    output_tokens * if(last_ns = first_ns, 1,
                        _overlap_ns(first_ns, last_ns, edge_ns, edge_ns + {width_ns}) / (last_ns - first_ns)),
                    true
                FROM untimed
            ),
            produced AS (
                SELECT
                    {scope.bin("time_ns", _WINDOWS)} AS bin, sum(number) / {width_s} AS output_per_s,
                    max(gap_ns) / 1e6 AS itl_ms, bool_or(is_estimate) AS is_estimate
                FROM made WHERE time_ns BETWEEN {scope.since_ns} AND {scope.until_ns} GROUP BY bin
            ),
            spread AS (
                SELECT *, unnest(range({scope.bin("start_ns", _WINDOWS)}, {scope.bin("end_ns", _WINDOWS)} + 1)) AS bin
                FROM chosen_steps
            ),
            held AS (
                SELECT bin, max(decode_seqs) AS decodes, 100 * max(kv_blocks_used / nullif(num_blocks, 0)) AS kv_percent
                FROM spread JOIN instances USING (instance) WHERE bin < {_WINDOWS} GROUP BY bin
            )
        SELECT
            {scope.domain_s[0]} + bin * {width_s} AS start_s, start_s + {width_s} AS end_s,
            * EXCLUDE bin REPLACE (is_estimate IS TRUE AS is_estimate)
        FROM arriving FULL JOIN produced USING (bin) FULL JOIN held USING (bin) ORDER BY bin
    """)


def _show_whole_run(context: Context) -> None:
    report = trace_capacity(context.db)
    columns = ("min", "p50", "p90", "p99", "max")
    body = [
        (side, "unknown" if rate is None else f"{rate:,.1f}", *(f"{lengths[column]:,.0f}" for column in columns))
        for side in ("input", "output")
        if (lengths := report[f"{side}_tokens"])
        for rate in [report[f"{side}_tokens_per_s"]]
    ]
    context.page.add(element("h4", "The whole run"))
    if body:
        headers = ["tokens on offer", "a second", "fewest in a request", "p50", "p90", "p99", "most"]
        context.page.add(table(headers, body))
    headroom = report["headroom"]
    shares = [
        {"label": label, "share": room["engine_share"], "top_tokens_per_s": room["top_tokens_per_s"]}
        | {"colour": PHASE_COLOURS[phase.partition("_")[0]], "is_estimate": True}
        for phase, label in headroom_labels(headroom).items()
        if (room := headroom[phase])["engine_share"] is not None
    ]
    if shares:
        context.page.draw(planning.headroom(pd.DataFrame(shares)))
    elif any_can(context.db, Ability.STEPS):
        context.page.say_empty("Headroom needs steps with their token counts, and arrivals at more than one time.")
    else:
        what = "the costs of steps, so headroom and KV use are unknown"
        context.page.say_empty(why_empty(context, Ability.STEPS, what))


def roofline(context: Context) -> None:
    points = context.query("""
        SELECT
            kind, median(flops / bytes_per_s) AS intensity, median(flops) / 1e9 AS gflops, count(*) AS steps,
            'step:' || arg_min(step_no, flops) AS action
        FROM roofline SEMI JOIN chosen_steps USING (step_no) WHERE flops > 0 AND bytes_per_s > 0
        GROUP BY kind, floor(6 * log2(flops / bytes_per_s)), floor(8 * log2(flops))
    """)
    if points.empty:
        is_recorded = value(context.db, "SELECT EXISTS (FROM roofline)")
        context.page.say_empty("No engine step is in the selection. Widen it." if is_recorded else _NO_PEAKS)
        return
    peaks = context.query("SELECT max(peak_flops) / 1e9 AS gflops, max(peak_bytes_per_s) / 1e9 AS gb FROM instances")
    gflops, gb = peaks.iloc[0]
    ridge = gflops / gb
    low, high = min(points.intensity.min(), ridge / 2), max(points.intensity.max(), 2 * ridge)
    roof = pd.DataFrame({"intensity": [low, ridge, high], "gflops": [low * gb, gflops, gflops]})
    title = f"Steps under the device's measured peaks: {gb:,.0f} GB/s and {gflops:,.0f} GFLOP/s"
    context.page.draw(planning.roofline(points, roof, title))
