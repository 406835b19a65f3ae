"""Charts of requests: one in detail, many by phase, and many by length."""

import altair as alt
import pandas as pd

from tracekit.present.charts.style import (
    INK,
    NEUTRAL,
    PHASE_COLOURS,
    PHASE_TOOLTIP,
    PHASE_WORDS,
    WIDTH,
    Chart,
    estimate_outline,
    number,
    phase_colour,
    with_terms,
)
from tracekit.present.numbers import duration


def waterfall(segments: pd.DataFrame, gaps: pd.DataFrame, milestones: pd.DataFrame) -> Chart:
    """A lane per phase, and under it each gap between tokens as a box as wide and as tall as it lasted."""
    total_ms = float(milestones.at_ms.max())
    scale = alt.Scale(domain=[0, total_ms], nice=False)
    x = alt.X("start_ms:Q", title="time since arrival (ms)", scale=scale)
    lanes = [phase for phase in PHASE_COLOURS if phase in set(segments.phase)]
    bars = (
        alt.Chart(with_terms(_wide_enough_to_see(segments, total_ms)))
        .mark_bar(cursor="pointer", height=15, x2Offset=-0.7)
        .encode(
            x=x,
            x2="end_ms:Q",
            y=alt.Y("phase:N", sort=lanes, title=None, axis=alt.Axis(labelExpr=PHASE_WORDS)),
            color=phase_colour(lanes, legend=False),
            tooltip=[*PHASE_TOOLTIP, number("ms", "ms"), "basis:N", number("pieces", "pieces merged", "d")],
            **estimate_outline(),
        )
    )
    marks = alt.Chart(milestones).encode(x="at_ms:Q")
    labels = [
        marks.transform_filter(alt.datum.is_last == is_last)
        .mark_text(align="right" if is_last else "center", baseline="bottom", dy=-3 if is_last else -16)
        .encode(text="label:N", y=alt.value(0))
        for is_last in (False, True)
    ]
    top = alt.layer(bars, marks.mark_rule(color=INK, opacity=0.6), *labels)
    top = top.properties(width=WIDTH, height=22 * max(len(lanes), 1))
    if gaps.empty:
        return top
    boxes = (
        alt.Chart(gaps)
        .mark_bar(cursor="pointer", color=NEUTRAL, stroke=NEUTRAL, fillOpacity=0.55, strokeWidth=0.8)
        .encode(
            x=x,
            x2="end_ms:Q",
            y=alt.Y("gap_ms:Q", title="gap (ms)"),
            y2=alt.datum(0),
            tooltip=[number("token_no", "before token", "d"), number("gap_ms", "gap (ms)")],
            description="label:N",
        )
    )
    title = "Gaps between its tokens: click one to see what shared that step"
    return alt.vconcat(top, boxes.properties(width=WIDTH, height=110, title=title))


def _wide_enough_to_see(segments: pd.DataFrame, total_ms: float) -> pd.DataFrame:
    """At least two pixels, and no outline where it would hide the colour."""
    pixel_ms = total_ms / WIDTH
    return segments.assign(
        end_ms=segments.start_ms + segments.ms.clip(lower=2.7 * pixel_ms),
        is_estimate=segments.is_estimate & (segments.ms > 4 * pixel_ms),
        basis=segments.is_estimate.map({True: "estimated", False: "measured"}),
    )


def phase_bars(bars: pd.DataFrame, title: str, unit: str) -> Chart:
    """One stacked bar per `label`, in the frame's order. Slivers under a pixel are left out, but no bar is."""
    is_largest = bars.ms == bars.groupby("label").ms.transform("max")
    totals = bars.groupby("label", sort=False).ms.sum().reset_index()
    bars = bars[is_largest | (bars.ms * WIDTH >= totals.ms.max())]
    order = {phase: position for position, phase in enumerate(PHASE_COLOURS)}
    y = alt.Y("label:N", sort=list(totals.label), title=None)
    stacks = (
        alt.Chart(with_terms(bars.assign(position=bars.phase.map(order))))
        .mark_bar(cursor="pointer" if "action" in bars else "default")
        .encode(
            x=alt.X("ms:Q", title=unit),
            y=y,
            color=phase_colour(bars.phase),
            order="position:Q",
            tooltip=["label:N", *PHASE_TOOLTIP, number("ms", unit)],
            **estimate_outline(),
        )
    )
    if "action" in bars:
        totals = totals.merge(bars[["label", "action"]].drop_duplicates("label"))
    figures = alt.Chart(totals.assign(total=[duration(ms * 1e6) for ms in totals.ms]))
    figures = figures.mark_text(align="left", dx=5, cursor="pointer" if "action" in bars else "default")
    return alt.layer(stacks, figures.encode(x="ms:Q", y=y, text="total:N")).properties(
        title=title, width=WIDTH - 110, height=alt.Step(26)
    )


def heat_map(cells: pd.DataFrame, metric: str) -> Chart:
    base = alt.Chart(cells).encode(
        x=alt.X(
            "prompt:N",
            sort=alt.SortField("input_from"),
            title="prompt length (tokens)",
            scale=alt.Scale(paddingInner=0.04),
            axis=alt.Axis(labelAngle=0),
        ),
        y=alt.Y(
            "output:N",
            sort=alt.SortField("output_from", order="descending"),
            title="output length (tokens)",
            scale=alt.Scale(paddingInner=0.06),
        ),
        tooltip=["prompt:N", "output:N", number("ms", f"{metric} (ms)"), number("requests", "requests", ",d")],
    )
    # Cells that are all alike stay pale: only one that stands out is dark.
    top_ms = float(max(cells.ms.max(), 3 * cells.ms.min())) if cells.ms.notna().any() else 1.0
    tiles = base.mark_rect(cursor="pointer", strokeWidth=3, invalid="show", cornerRadius=3).encode(
        color=alt.when("isValid(datum.ms)")
        .then(alt.Color("ms:Q", scale=alt.Scale(scheme="purples", domain=[0, top_ms]), title=f"{metric} (ms)"))
        .otherwise(alt.value("#DDDDDD")),
        stroke=alt.when("datum.is_selected").then(alt.value(PHASE_COLOURS["queue"])).otherwise(alt.value(None)),
        description="label:N",
    )
    ink = alt.when(alt.datum.ms > 0.55 * top_ms).then(alt.value("white")).otherwise(alt.value("black"))
    values = base.mark_text(cursor="pointer", dy=-7, fontSize=13).encode(text="value:N", color=ink)
    counts = base.mark_text(cursor="pointer", dy=9).encode(text="count:N", color=ink)
    return alt.layer(tiles, values, counts).properties(
        width=min(WIDTH, 130 * cells.prompt.nunique()), height=alt.Step(58)
    )


def culprits(blame: pd.DataFrame) -> Chart:
    return (
        alt.Chart(with_terms(blame), title="Whose prompts cost others most: click one to open it", width=WIDTH - 60)
        .mark_bar(cursor="pointer")
        .encode(
            x=alt.X("seconds:Q", title="time that other requests lost (s)"),
            y=alt.Y("label:N", sort=list(dict.fromkeys(blame.label)), title=None),
            color=phase_colour(blame.phase),
            order="phase:O",
            tooltip=[
                "label:N",
                number("input_tokens", "prompt tokens", ",d"),
                *PHASE_TOOLTIP,
                number("seconds", "seconds", ",.3f"),
            ],
            **estimate_outline(),
        )
    )
