"""Charts of predictions and sweeps. Whatever is predicted is hollow or dashed."""

import altair as alt
import pandas as pd

from tracekit.present.charts.style import (
    ESTIMATE_DASH,
    HALF_WIDTH,
    INK,
    NEUTRAL,
    PHASE_COLOURS,
    WIDTH,
    Chart,
    estimate_outline,
    number,
)

_SIDES = {
    "measured": NEUTRAL,
    "replayed, unchanged": PHASE_COLOURS["prefill_wait"],
    "predicted": PHASE_COLOURS["prefill"],
}
_SERIES = [
    PHASE_COLOURS[phase] for phase in ("prefill", "interference", "decode", "preempted", "queue", "prefill_wait")
]


def beside_measured(bars: pd.DataFrame) -> Chart:
    """A small panel for each `metric`, with a bar for each `side`."""
    panels = []
    for metric, own in bars.groupby("metric", sort=False):
        base = alt.Chart(own).encode(
            x=alt.X("value:Q", axis=None, scale=alt.Scale(domain=[0, 1.45 * own.value.max()], nice=False)),
            y=alt.Y("side:N", sort=list(_SIDES), axis=None),
        )
        colour = alt.Color("side:N", scale=alt.Scale(domain=list(_SIDES), range=list(_SIDES.values())), title=None)
        layers = (
            base.mark_bar().encode(color=colour, **estimate_outline()),
            base.mark_text(align="left", dx=4).encode(text="text:N"),
        )
        panels.append(alt.layer(*layers).properties(width=WIDTH // 3 - 12, height=alt.Step(17), title=str(metric)))
    return alt.vconcat(*(alt.hconcat(*panels[index : index + 3]) for index in range(0, len(panels), 3)))


def frontier(points: pd.DataFrame, targets_ms: dict[str, float], *, is_predicted: bool) -> Chart:
    base = _tails(points)
    colour = alt.when("datum.is_on_frontier").then(alt.value(PHASE_COLOURS["prefill"])).otherwise(alt.value(NEUTRAL))
    on_frontier = base.transform_filter("datum.is_on_frontier")
    layers = (
        on_frontier.mark_line(color=PHASE_COLOURS["prefill"], strokeDash=_dash(is_predicted)).encode(detail="load:N"),
        base.mark_point(filled=not is_predicted, size=70, opacity=1).encode(color=colour),
        (base if len(points) <= 12 else on_frontier).mark_text(align="left", dx=8, dy=-8).encode(text="label:N"),
    )
    title = f"TTFT against ITL, {_basis(is_predicted)}: the line joins those that none beats"
    return alt.layer(*layers, *_tail_targets(targets_ms)).properties(width=WIDTH - 60, height=300, title=title)


def tails_by_rate(points: pd.DataFrame, targets_ms: dict[str, float], *, is_predicted: bool) -> Chart:
    """A path for each `configuration`, as its load rises."""
    base = _tails(points)
    layers = (
        base.mark_line(strokeDash=_dash(is_predicted)).encode(color=_by_configuration(), order="per_device:Q"),
        base.mark_point(filled=not is_predicted, size=70, opacity=1).encode(color=_by_configuration()),
        base.mark_text(align="left", dx=8, dy=-6).encode(text="load:N"),
    )
    title = f"TTFT against ITL, {_basis(is_predicted)}: the numbers are requests a second, per device"
    return alt.layer(*layers, *_tail_targets(targets_ms)).properties(width=WIDTH - 60, height=300, title=title)


def attainment(points: pd.DataFrame, needed: float, *, is_predicted: bool) -> Chart:
    base = alt.Chart(points).encode(
        x=alt.X("per_device:Q", title="requests a second, per device"),
        y=alt.Y(
            "attainment:Q", title="requests within target", axis=alt.Axis(format="%"), scale=alt.Scale(domain=[0, 1])
        ),
        color=_by_configuration(),
        tooltip=["label:N", number("attainment", "within target", ".0%")],
    )
    layers = (
        base.mark_line(strokeDash=_dash(is_predicted)),
        base.mark_point(filled=not is_predicted, size=55, opacity=1),
    )
    title = f"Attainment by rate, {_basis(is_predicted)}: goodput is at {needed:.0%}"
    line = _target({"attainment": needed}).encode(y="attainment:Q")
    return alt.layer(*layers, line).properties(width=WIDTH - 60, height=240, title=title)


def _tails(points: pd.DataFrame) -> alt.Chart:
    scale = alt.Scale(type="log", nice=False, padding=45)
    return alt.Chart(points).encode(
        x=alt.X("itl_ms:Q", title="p99 ITL (ms, log scale)", scale=scale),
        y=alt.Y("ttft_ms:Q", title="p99 TTFT (ms, log scale)", scale=scale),
        tooltip=["label:N", number("ttft_ms", "p99 TTFT"), number("itl_ms", "p99 ITL")],
    )


def _tail_targets(targets_ms: dict[str, float]) -> list[alt.Chart]:
    channels = {"ttft": {"y": "ttft_ms:Q"}, "itl": {"x": "itl_ms:Q"}}
    return [_target({f"{name}_ms": ms}).encode(**channels[name]) for name, ms in targets_ms.items() if name in channels]


def _by_configuration() -> alt.Color:
    legend = alt.Legend(labelLimit=HALF_WIDTH, columns=2)
    return alt.Color("configuration:N", title=None, scale=alt.Scale(range=_SERIES), legend=legend)


def _basis(is_predicted: bool) -> str:
    return "predicted" if is_predicted else "measured"


def _dash(is_predicted: bool) -> list[int]:
    return ESTIMATE_DASH if is_predicted else [1, 0]


def _target(datum: dict[str, float]) -> alt.Chart:
    return alt.Chart(pd.DataFrame([datum])).mark_rule(color=INK, opacity=0.6)
