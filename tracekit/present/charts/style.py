"""The one look that every chart shares."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import altair as alt
import pandas as pd

from tracekit.present.clock import clock_ticks
from tracekit.present.terms import PHASE_TERMS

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
"""panel.js fits each chart to its place, so these two only say how large a chart's data may be."""
PHASE_WORDS = f"{json.dumps({phase: term.words for phase, term in PHASE_TERMS.items()})}[datum.value]"
MS_AXIS = alt.Axis(
    labelExpr="datum.value >= 1000 ? format(datum.value / 1000, ',~g') + ' s' : format(datum.value, '~g') + ' ms'"
)
PHASE_TOOLTIP = [alt.Tooltip("words:N", title="phase"), alt.Tooltip("meaning:N", title="meaning")]


class Domain(NamedTuple):
    """A stretch of time, in seconds since its origin."""

    since_s: float
    until_s: float
    origin_ns: int


def phase_colour(phases: Iterable[str], *, legend: bool = True) -> alt.Color:
    present = [phase for phase in PHASE_COLOURS if phase in set(phases)]
    scale = alt.Scale(domain=present, range=[PHASE_COLOURS[phase] for phase in present])
    return alt.Color("phase:N", scale=scale, title=None, legend=alt.Legend(labelExpr=PHASE_WORDS) if legend else None)


def with_terms(rows: pd.DataFrame) -> pd.DataFrame:
    """For `PHASE_TOOLTIP`."""
    terms = [PHASE_TERMS[phase] for phase in rows.phase]
    return rows.assign(words=[one.words for one in terms], meaning=[one.meaning for one in terms])


def estimate_outline() -> dict[str, Any]:
    """Encodings that give rows with `is_estimate` a dashed outline."""
    is_estimate = alt.when("datum.is_estimate")
    return {
        "fillOpacity": is_estimate.then(alt.value(0.85)).otherwise(alt.value(1)),
        "stroke": is_estimate.then(alt.value(INK)).otherwise(alt.value("transparent")),
        "strokeDash": alt.value([3, 2]),
        "strokeWidth": alt.value(1),
    }


def run_time(field: str, domain_s: Domain) -> alt.X:
    """Its labels are made here, so that they are in the zone of the text around them, whatever the browser's."""
    labels, zone = clock_ticks(*(domain_s.origin_ns + round(edge_s * 1e9) for edge_s in domain_s[:2]))
    ticks_s = [(at_ns - domain_s.origin_ns) / 1e9 for at_ns in labels]
    label = f"{json.dumps(list(labels.values()))}[indexof({json.dumps(ticks_s)}, datum.value)]"
    axis = alt.Axis(values=ticks_s, labelExpr=label, labelOverlap=True, labelSeparation=8, labelFlush=False)
    return alt.X(
        f"{field}:Q", title=f"time ({zone})", scale=alt.Scale(domain=list(domain_s[:2]), nice=False), axis=axis
    )


def number(field: str, title: str, digits: str = ",.1f") -> alt.Tooltip:
    return alt.Tooltip(f"{field}:Q", title=title, format=digits)


def to_spec(chart: Chart) -> dict[str, Any]:
    """Tests validate the result; doing it on every click would take longer than the query."""
    text = {"labelColor": INK, "titleColor": INK, "labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": "normal"}
    lines = {"domainColor": INK, "tickColor": INK, "gridColor": INK}
    config = {
        "background": "transparent",
        "font": "system-ui, sans-serif",
        "view": {"stroke": None},
        "axis": {**text, **lines, "gridOpacity": 0.1, "domainOpacity": 0.4, "tickOpacity": 0.4, "labelLimit": 170},
        "axisQuantitative": {"tickCount": 6},
        "legend": {
            **text,
            "orient": "top",
            "columns": 6,
            "offset": 6,
            "symbolStrokeWidth": 0,
            "symbolType": "square",
            "symbolOpacity": 1,
        },
        "header": text,
        "title": {"color": INK, "subtitleColor": INK, "anchor": "start", "fontSize": 14, "frame": "group"},
        "text": {"color": INK, "fontSize": 12},
        "concat": {"spacing": 18},
    }
    return chart.to_dict(validate=False) | {"config": config}
