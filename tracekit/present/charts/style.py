"""The one look that every chart shares."""

from collections.abc import Iterable
from typing import Any

import altair as alt

Chart = alt.Chart | alt.LayerChart | alt.VConcatChart | alt.HConcatChart | alt.FacetChart

# The phases that meet most often take the Okabe-Ito colours, and the rest come from Paul Tol's sets.
PHASE_COLOURS = {
    "frontend": "#999933",
    "queue": "#E69F00",
    "prefill": "#0072B2",
    "prefill_wait": "#56B4E9",
    "decode": "#009E73",
    "interference": "#D55E00",
    "preempted": "#CC79A7",
    "recompute": "#AA4499",
    "kv_transfer": "#7A68C9",
    "host": "#DDCC77",
    "delivery": "#44AA99",
    "unexplained": "#888888",
}
# Drawn as SVG, so lines and text take the colour of the page and suit any theme.
INK = "currentColor"
NEUTRAL = "#7C8BA1"
ESTIMATE_DASH = [4, 3]
WIDTH = 720
HALF_WIDTH = 320


def phase_colour(phases: Iterable[str], *, legend: bool = True) -> alt.Color:
    present = [phase for phase in PHASE_COLOURS if phase in set(phases)]
    scale = alt.Scale(domain=present, range=[PHASE_COLOURS[phase] for phase in present])
    return alt.Color("phase:N", scale=scale, title=None, legend=alt.Legend() if legend else None)


def estimate_outline() -> dict[str, Any]:
    """Encodings that give rows with `is_estimate` a dashed outline."""
    is_estimate = alt.when("datum.is_estimate")
    return {
        "fillOpacity": is_estimate.then(alt.value(0.85)).otherwise(alt.value(1)),
        "stroke": is_estimate.then(alt.value(INK)).otherwise(alt.value("transparent")),
        "strokeDash": alt.value([3, 2]),
        "strokeWidth": alt.value(1),
    }


def run_time(field: str, domain_s: tuple[float, float]) -> alt.X:
    return alt.X(f"{field}:Q", title="time into the run (s)", scale=alt.Scale(domain=list(domain_s), nice=False))


def number(field: str, title: str, digits: str = ",.1f") -> alt.Tooltip:
    return alt.Tooltip(f"{field}:Q", title=title, format=digits)


def to_spec(chart: Chart) -> dict[str, Any]:
    """Tests validate the result; doing it on every click would take longer than the query."""
    text = {"labelColor": INK, "titleColor": INK, "labelFontSize": 11, "titleFontSize": 11, "titleFontWeight": "normal"}
    lines = {"domainColor": INK, "tickColor": INK, "gridColor": INK}
    config = {
        "background": "transparent",
        "font": "system-ui, sans-serif",
        "view": {"stroke": None},
        "axis": {**text, **lines, "gridOpacity": 0.1, "domainOpacity": 0.4, "tickOpacity": 0.4, "labelLimit": 170},
        "axisQuantitative": {"tickCount": 6},
        "legend": {**text, "orient": "top", "columns": 6, "offset": 6, "symbolStrokeWidth": 0, "symbolOpacity": 1},
        "header": text,
        "title": {"color": INK, "subtitleColor": INK, "anchor": "start", "fontSize": 13, "frame": "group"},
        "text": {"color": INK, "fontSize": 11},
        "concat": {"spacing": 18},
    }
    return chart.to_dict(validate=False) | {"config": config}
