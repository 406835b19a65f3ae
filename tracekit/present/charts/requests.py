"""Charts of requests: one in detail, many by phase, and many by length."""

import altair as alt
import pandas as pd

from tracekit.present.charts.style import (
    MS_AXIS,
    PHASE_COLOURS,
    PHASE_TOOLTIP,
    WIDTH,
    Chart,
    estimate_outline,
    number,
    phase_colour,
    with_terms,
)
from tracekit.present.numbers import duration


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
            x=alt.X("ms:Q", title=unit.replace("ms", "time"), axis=MS_AXIS),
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
