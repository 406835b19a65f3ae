"""Charts for decisions: comparisons, budgets, capacity, the roofline and KV size."""

import altair as alt
import pandas as pd

from tracekit.present.charts.style import (
    ESTIMATE_DASH,
    HALF_WIDTH,
    INK,
    MS_AXIS,
    NEUTRAL,
    PHASE_COLOURS,
    WIDTH,
    Chart,
    Domain,
    estimate_outline,
    number,
    run_time,
)

_OUTCOMES = {"better": "#0072B2", "worse": "#D55E00", "unclear": NEUTRAL}
_FINE_RATIOS = [0.1, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.4, 1.6, 2, 4, 10]


def changes(metrics: pd.DataFrame) -> Chart:
    base = alt.Chart(metrics).encode(
        y=alt.Y("label:N", sort=None, title=None),
        color=alt.Color(
            "outcome:N", scale=alt.Scale(domain=list(_OUTCOMES), range=list(_OUTCOMES.values())), title=None
        ),
        tooltip=["label:N", "outcome:N", number("before", "before"), number("after", "after")],
    )
    is_narrow = metrics.ratio.dropna().between(0.5, 2).all()
    ticks = _FINE_RATIOS if is_narrow else [2.0**power for power in range(-8, 9)]
    axis = alt.Axis(values=ticks, format=".2~r", tickCount=17, labelOverlap=True)
    x = alt.X("ratio:Q", title="after / before, with the change's 95% interval (log scale)", axis=axis)
    points = base.mark_point(filled=True, size=70, opacity=1).encode(x=x.scale(type="log", nice=False, padding=25))
    intervals = base.mark_rule(strokeWidth=2).encode(x="low:Q", x2="high:Q")
    no_change = alt.Chart(pd.DataFrame({"ratio": [1]})).mark_rule(color=INK, opacity=0.6).encode(x="ratio:Q")
    return alt.layer(points, intervals, no_change).properties(width=WIDTH - 60, height=alt.Step(19))


def budget_trade(curve: pd.DataFrame, targets_ms: dict[str, float | None], *, is_estimate: bool) -> Chart:
    """Side by side, what a token budget does to `gap_ms` and to `ttft_ms`."""
    titles = {"gap_ms": "Worst gap between tokens", "ttft_ms": "TTFT of the longest prompt"}
    panels = []
    for (field, title), phase in zip(titles.items(), ("interference", "prefill"), strict=True):
        colour = PHASE_COLOURS[phase]
        base = alt.Chart(curve).encode(
            x=alt.X(
                "budget:Q",
                title="token budget (log scale)",
                scale=alt.Scale(type="log", base=2, nice=False, padding=12),
                axis=alt.Axis(values=curve.budget.tolist(), format=",d", labelOverlap=True),
            ),
            y=alt.Y(f"{field}:Q", title=None, axis=MS_AXIS),
            tooltip=[number("budget", "budget", ",d"), number(field, "ms")],
        )
        layers = [
            base.mark_line(color=colour, strokeDash=ESTIMATE_DASH if is_estimate else [1, 0]),
            base.mark_point(color=colour, filled=not is_estimate, size=45, opacity=1),
        ]
        if targets_ms.get(field):
            target = alt.Chart(pd.DataFrame({field: [targets_ms[field]]})).encode(y=f"{field}:Q")
            label = target.mark_text(text="target", align="left", baseline="bottom", dy=-2).encode(x=alt.value(4))
            layers += [target.mark_rule(color=INK, opacity=0.7), label]
        heading = f"{title}, {'estimated' if is_estimate else 'measured'}"
        panels.append(alt.layer(*layers).properties(width=HALF_WIDTH, height=180, title=heading))
    return alt.hconcat(*panels)


def capacity_board(windows: pd.DataFrame, measures: dict[str, tuple[str, str]], domain_s: Domain) -> Chart:
    """`measures` maps a column to its title and its colour."""
    panels = [
        alt.Chart(windows, title=title, width=HALF_WIDTH, height=80)
        .mark_bar(color=colour, clip=True, xOffset=0.5, x2Offset=-0.5)
        .encode(
            x=run_time("start_s", domain_s),
            x2="end_s:Q",
            y=alt.Y(f"{field}:Q", title=None, axis=alt.Axis(tickCount=3)),
            y2=alt.datum(0),
            tooltip=[number("start_s", "from (s)"), number(field, title)],
        )
        for field, (title, colour) in measures.items()
    ]
    return alt.vconcat(*(alt.hconcat(*panels[index : index + 2]) for index in range(0, len(panels), 2)))


def headroom(shares: pd.DataFrame) -> Chart:
    x = alt.X("share:Q", title="share of the engine that the load on offer needs", axis=alt.Axis(format="%"))
    bars = (
        alt.Chart(shares)
        .mark_bar()
        .encode(
            x=x,
            y=alt.Y("label:N", sort=None, title=None),
            color=alt.Color("colour:N", scale=None),
            tooltip=["label:N", number("share", "share", ".0%"), number("top_tokens_per_s", "top tokens/s")],
            **estimate_outline(),
        )
    )
    full = alt.Chart(pd.DataFrame({"share": [1]})).mark_rule(color=INK).encode(x="share:Q")
    return alt.layer(bars, full).properties(width=WIDTH - 160, height=alt.Step(24), title="Headroom, estimated")


def roofline(points: pd.DataFrame, roof: pd.DataFrame, title: str) -> Chart:
    kinds = {"decode": PHASE_COLOURS["decode"], "mixed": NEUTRAL, "prefill": PHASE_COLOURS["prefill"]}
    log_axis = alt.Axis(values=[step * 10.0**power for power in range(-3, 8) for step in (1, 3)], format=",.3~r")
    scale = alt.Scale(type="log", nice=False, padding=14)
    x = alt.X("intensity:Q", title="arithmetic per byte read (FLOP/B, log scale)", scale=scale, axis=log_axis)
    y = alt.Y("gflops:Q", title="GFLOP/s (log scale)", scale=scale, axis=log_axis)
    steps = (
        alt.Chart(points)
        .mark_point(filled=True, size=45, opacity=0.8, cursor="pointer")
        .encode(
            x=x,
            y=y,
            color=alt.Color("kind:N", scale=alt.Scale(domain=list(kinds), range=list(kinds.values())), title=None),
            shape=alt.Shape("kind:N", scale=alt.Scale(domain=list(kinds)), title=None),
            tooltip=["kind:N", number("gflops", "GFLOP/s"), number("steps", "steps like it", ",d")],
        )
    )
    line = alt.Chart(roof).mark_line(color=INK, opacity=0.7).encode(x=x, y=y)
    return alt.layer(steps, line).properties(width=WIDTH, height=280, title=title)


def sequences_that_fit(curve: pd.DataFrame) -> Chart:
    base = alt.Chart(curve).encode(
        x=alt.X("context_tokens:O", title="tokens in a sequence", axis=alt.Axis(labelAngle=0, format=",d")),
        y=alt.Y(
            "sequences:Q",
            title="sequences that fit (log scale)",
            scale=alt.Scale(type="symlog"),
            axis=alt.Axis(labels=False, ticks=False, grid=False),
        ),
    )
    colour = alt.when("datum.is_selected").then(alt.value(PHASE_COLOURS["prefill"])).otherwise(alt.value(NEUTRAL))
    labels = base.mark_text(dy=-7).encode(text=alt.Text("sequences:Q", format=",d"))
    return alt.layer(base.mark_bar().encode(color=colour), labels).properties(width=WIDTH, height=170)
