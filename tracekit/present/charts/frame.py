"""The frame of every chart that follows the reader's picks. The screen's scripts fill its three tables."""

import altair as alt

from tracekit.present.charts.style import ESTIMATE_DASH, INK, Chart


def time_frame() -> Chart:
    """Across, milliseconds within `domain_ms`, labelled as `tick_labels` says. Down, pixels."""
    domain, ticks, labels = (alt.param(name, value=[]) for name in ("domain_ms", "ticks_ms", "tick_labels"))
    axis = alt.Axis(
        values=alt.ExprRef("ticks_ms"), labelExpr="tick_labels[indexof(ticks_ms, datum.value)]", labelFlush=False
    )
    scale = alt.Scale(domain=alt.ExprRef("domain_ms"), nice=False, zero=False)
    x = alt.X("from_ms:Q", title=None, scale=scale, axis=axis)
    extent = {"x": x, "x2": "to_ms:Q", "y": alt.Y("top:Q", scale=None), "y2": "bottom:Q"}
    colour = alt.Color("colour:N", scale=None)
    boxes = (
        alt.Chart(alt.NamedData("boxes"))
        .mark_rect(
            clip=True,
            cursor=alt.ExprRef("datum.action ? 'pointer' : null"),
            fillOpacity=alt.ExprRef("isValid(datum.opacity) ? datum.opacity : 1"),
            stroke=alt.ExprRef(f"datum.is_picked || datum.is_estimate ? '{INK}' : null"),
            strokeWidth=alt.ExprRef("datum.is_picked ? 2 : 0.7"),
            strokeDash=alt.ExprRef("datum.is_picked ? [] : [3, 2]"),
        )
        .encode(**extent, fill=alt.Fill("colour:N", scale=None), tooltip="tip:N", description="label:N")
    )
    lines = (
        alt.Chart(alt.NamedData("lines"))
        .mark_rule(strokeDash=alt.ExprRef(f"datum.is_dashed ? {ESTIMATE_DASH} : []"), aria=False)
        .encode(**extent, color=colour)
    )
    texts = (
        alt.Chart(alt.NamedData("texts"))
        .mark_text(
            align=alt.ExprRef("datum.align"),
            dx=alt.ExprRef("datum.align == 'right' ? -6 : 4"),
            fontWeight=alt.ExprRef("datum.is_bold ? 'bold' : 'normal'"),
            cursor=alt.ExprRef("datum.action ? 'pointer' : null"),
        )
        .encode(x=x, y=extent["y"], text="text:N", tooltip="tip:N", description="label:N")
    )
    return alt.layer(boxes, lines, texts).add_params(domain, ticks, labels)
