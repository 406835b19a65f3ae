"""The capacity board and the roofline."""

import pandas as pd

from tracekit.analysis.capacity.supply import headroom_labels, trace_capacity
from tracekit.present.charts import planning
from tracekit.present.charts.style import NEUTRAL, PHASE_COLOURS
from tracekit.present.views.markup import element, table
from tracekit.present.views.page import Context

_WINDOWS = 24
_MEASURES = {
    "input_per_s": ("Input tokens a second, arriving", PHASE_COLOURS["prefill"]),
    "output_per_s": ("Output tokens a second, produced", PHASE_COLOURS["decode"]),
    "decodes": ("Most sequences decoding at once", PHASE_COLOURS["decode"]),
    "kv_percent": ("Peak KV use (% of the pool)", NEUTRAL),
    "ttft_ms": ("p99 TTFT (ms), by arrival", NEUTRAL),
    "itl_ms": ("Worst gap between tokens (ms)", NEUTRAL),
}


def capacity(context: Context) -> None:
    scope = context.scope
    width_s = scope.bin_ns(_WINDOWS) / 1e9
    windows = context.query(f"""
        WITH
            arriving AS (
                SELECT
                    {scope.bin("start_ns", _WINDOWS)} AS bin, sum(input_tokens) / {width_s} AS input_per_s,
                    quantile_cont(ttft_ns, 0.99) / 1e6 AS ttft_ms
                FROM chosen WHERE start_ns >= {scope.since_ns} GROUP BY bin
            ),
            produced AS (
                SELECT {scope.bin("time_ns", _WINDOWS)} AS bin, count(*) / {width_s} AS output_per_s,
                    max(gap_ns) / 1e6 AS itl_ms
                FROM tokens SEMI JOIN chosen USING (request_no)
                WHERE time_ns BETWEEN {scope.since_ns} AND {scope.until_ns} GROUP BY bin
            ),
            spread AS (
                SELECT *, unnest(range({scope.bin("start_ns", _WINDOWS)}, {scope.bin("end_ns", _WINDOWS)} + 1)) AS bin
                FROM chosen_steps
            ),
            held AS (
                SELECT bin, max(decode_seqs) AS decodes, 100 * max(kv_blocks_used / nullif(num_blocks, 0)) AS kv_percent
                FROM spread JOIN instances USING (instance) WHERE bin < {_WINDOWS} GROUP BY bin
            )
        SELECT {scope.domain_s[0]} + bin * {width_s} AS start_s, start_s + {width_s} AS end_s, * EXCLUDE bin
        FROM arriving FULL JOIN produced USING (bin) FULL JOIN held USING (bin) ORDER BY bin
    """)
    measures = {name: look for name, look in _MEASURES.items() if windows[name].notna().any()}
    if not measures:
        context.page.say_empty("Nothing arrived or ran in the selection.")
        return
    context.page.draw(planning.capacity_board(windows, measures, scope.domain_s))

    report = trace_capacity(context.db)
    context.page.add(element("h4", "The whole run"))
    columns = ("min", "p50", "p90", "p99", "max")
    body = (
        (side, "unknown" if rate is None else f"{rate:,.1f}", *(f"{lengths[column]:,.0f}" for column in columns))
        for side in ("input", "output")
        if (lengths := report[f"{side}_tokens"])
        for rate in [report[f"{side}_tokens_per_s"]]
    )
    context.page.add(table(["tokens on offer", "per second", *columns], body))
    headroom = report["headroom"]
    shares = [
        {"label": label, "share": room["engine_share"], "top_tokens_per_s": room["top_tokens_per_s"]}
        | {"colour": PHASE_COLOURS[phase.partition("_")[0]], "is_estimate": True}
        for phase, label in headroom_labels(headroom).items()
        if (room := headroom[phase])["engine_share"] is not None
    ]
    if shares:
        context.page.draw(planning.headroom(pd.DataFrame(shares)))
    else:
        context.page.say_empty("Headroom needs steps with their token counts, and arrivals at more than one time.")


def roofline(context: Context) -> None:
    points = context.query("""
        SELECT
            kind, median(flops / bytes_per_s) AS intensity, median(flops) / 1e9 AS gflops, count(*) AS steps,
            'step:' || arg_min(step_no, flops) AS action
        FROM roofline SEMI JOIN chosen_steps USING (step_no) WHERE flops > 0 AND bytes_per_s > 0
        GROUP BY kind, floor(6 * log2(flops / bytes_per_s)), floor(8 * log2(flops))
    """)
    if points.empty:
        context.page.say_empty("This needs steps, and a trace that records the device's peaks and the model's size.")
        return
    peaks = context.query("SELECT max(peak_flops) / 1e9 AS gflops, max(peak_bytes_per_s) / 1e9 AS gb FROM instances")
    gflops, gb = peaks.iloc[0]
    ridge = gflops / gb
    low, high = min(points.intensity.min(), ridge / 2), max(points.intensity.max(), 2 * ridge)
    roof = pd.DataFrame({"intensity": [low, ridge, high], "gflops": [low * gb, gflops, gflops]})
    title = f"Steps under the device's measured peaks: {gb:,.0f} GB/s and {gflops:,.0f} GFLOP/s"
    context.page.draw(planning.roofline(points, roof, title))
