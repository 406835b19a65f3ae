"""Charts of the engine over time, and of its steps."""

import altair as alt
import pandas as pd

from tracekit.present.charts.style import (
    INK,
    MS_AXIS,
    NEUTRAL,
    PHASE_COLOURS,
    WIDTH,
    Chart,
    Domain,
    number,
    phase_colour,
    run_time,
)

_WORK_WORDS = "{'prefill': 'prompt tokens', 'decode': 'decoded tokens', 'host': 'engine paused'}[datum.value]"
_WHOLE_NUMBERS = alt.Axis(labelExpr="datum.value % 1 ? '' : format(datum.value, ',d')")
_POWERS_OF_FOUR = [0, *(4**power for power in range(1, 12))]


def step_tokens(steps: pd.DataFrame, pauses: pd.DataFrame, budget: int | None, domain_s: Domain, whose: str) -> Chart:
    """Each step as wide as it lasted, its prompt tokens stacked on its decodes. A bar is as solid as its `share`."""
    top = max(int(steps.high.max()), budget or 0)
    ticks = [tick for tick in _POWERS_OF_FOUR if tick <= top]
    y = alt.Y(
        "high:Q",
        title="tokens in the step (log scale)",
        scale=alt.Scale(type="symlog", domain=[0, top], nice=False),
        axis=alt.Axis(values=ticks),
    )
    colour = phase_colour([*steps.phase, *pauses.phase]).legend(labelExpr=_WORK_WORDS)
    held_up = (
        alt.Chart(pauses)
        .mark_rect(clip=True)
        .encode(x="start_s:Q", x2="end_s:Q", color=colour, tooltip=["reason:N", number("ms", "paused (ms)")])
    )
    bars = (
        alt.Chart(steps)
        .mark_bar(cursor="pointer", clip=True, minBandSize=1)
        .encode(
            x=run_time("start_s", domain_s),
            x2="end_s:Q",
            y=y,
            y2="low:Q",
            color=colour,
            opacity=alt.Opacity("share:Q", scale=alt.Scale(domain=[0, 1], range=[0.12, 1]), legend=None),
            tooltip=[
                *(number("step_id", "step", "d"), "phase:N", number("tokens", "tokens", ",d"), number("ms", "ms")),
                number("share", "of this time in such steps", ".0%"),
            ],
        )
    )
    layers = [] if pauses.empty else [held_up]
    title = alt.Title(f"The steps of {whose}: click one to see its members")
    if (steps.share < 1).any():
        title.subtitle = "Where steps share a bar, it is the longest, and paler the less of their time was such work."
    return alt.layer(bars, *layers, *_limit("high", budget, "token budget")).properties(
        width=WIDTH, height=170, title=title
    )


def gaps_against_prompts(points: pd.DataFrame) -> Chart:
    ticks = [tick for tick in _POWERS_OF_FOUR if tick <= points.prompt_tokens.max()]
    return (
        alt.Chart(
            points, width=WIDTH, height=150, title="Gaps against the prompt work in their step, preemptions aside"
        )
        .mark_point(filled=True, size=55, opacity=0.75, color=NEUTRAL, cursor="pointer")
        .encode(
            x=alt.X(
                "prompt_tokens:Q",
                title="prompt tokens in the step (log scale)",
                scale=alt.Scale(type="symlog", domain=[-0.2, 1.2 * int(points.prompt_tokens.max()) + 1], nice=False),
                axis=alt.Axis(values=ticks, format=",d"),
            ),
            y=alt.Y("gap_ms:Q", title="worst gap", axis=MS_AXIS),
            tooltip=[number("prompt_tokens", "prompt tokens", ",d"), number("gap_ms", "gap (ms)")],
        )
    )


def kv_use(use: pd.DataFrame, events: pd.DataFrame, pool_blocks: int | None, domain_s: Domain, whose: str) -> Chart:
    area = (
        alt.Chart(use)
        .mark_area(interpolate="step-after", color=NEUTRAL, opacity=0.6, clip=True)
        .encode(x=run_time("at_s", domain_s), y=alt.Y("blocks:Q", title="KV blocks in use", axis=_WHOLE_NUMBERS))
    )
    # A line for a pool that is mostly empty would flatten the curve.
    is_near = pool_blocks is not None and use.blocks.max() * 3 >= pool_blocks
    size = "whose size is not recorded" if pool_blocks is None else f"which has {pool_blocks:,} blocks"
    top = alt.layer(area, *_limit("blocks", pool_blocks if is_near else None, "pool"))
    top = top.properties(width=WIDTH, height=130, title=f"The pool of {whose}, {size}")
    if events.empty:
        return top
    ticks = (
        alt.Chart(events, width=WIDTH, height=alt.Step(22), title="Click a preemption to open its request")
        .mark_tick(thickness=3, size=16, cursor="pointer", opacity=1, clip=True)
        .encode(
            x=run_time("at_s", domain_s),
            y=alt.Y("event:N", title=None),
            color=phase_colour(events.phase, legend=False),
            tooltip=["event:N", number("tokens", "tokens or requests", ",d")],
        )
    )
    return alt.vconcat(top, ticks)


def gauges(readings: pd.DataFrame, domain_s: Domain | None) -> Chart:
    """`at` is in seconds; or without a clock, a reading's number."""
    x = run_time("at", domain_s) if domain_s else alt.X("at:Q", title="reading")
    colours = {"running": PHASE_COLOURS["decode"], "waiting": PHASE_COLOURS["queue"]}
    requests = (
        alt.Chart(readings.melt("at", list(colours), "state", "requests"), width=WIDTH, height=130)
        .mark_line(interpolate="step-before")
        .encode(
            x=x,
            y=alt.Y("requests:Q"),
            color=alt.Color("state:N", scale=alt.Scale(domain=list(colours), range=list(colours.values())), title=None),
        )
    )
    if readings.kv_share.isna().all():
        return requests
    use = alt.Y("kv_share:Q", title="KV in use", scale=alt.Scale(domain=[0, 1]), axis=alt.Axis(format="%", tickCount=2))
    pool = alt.Chart(readings, width=WIDTH, height=60).mark_area(interpolate="step-before", color=NEUTRAL, opacity=0.6)
    return alt.vconcat(requests, pool.encode(x=x, y=use))


def cache_outcomes(outcomes: pd.DataFrame) -> Chart:
    colours = {
        "reused": NEUTRAL,
        "computed": PHASE_COLOURS["prefill"],
        "computed, avoidably": PHASE_COLOURS["recompute"],
    }
    scale = alt.Scale(domain=list(colours), range=list(colours.values()))
    return (
        alt.Chart(outcomes, width=WIDTH - 60, height=alt.Step(24), title="Prompt tokens, by the cache's miss reason")
        .mark_bar()
        .encode(
            x=alt.X("tokens:Q", title="prompt tokens"),
            y=alt.Y("label:N", title=None, sort="-x"),
            color=alt.Color("fate:N", scale=scale, title=None),
            tooltip=["label:N", "fate:N", number("tokens", "tokens", ",d")],
        )
    )


def _limit(field: str, value: int | None, name: str) -> list[alt.Chart]:
    if value is None:
        return []
    line = alt.Chart(pd.DataFrame({field: [value], "label": [f"{name}: {value:,}"]})).encode(y=f"{field}:Q")
    label = line.mark_text(align="right", baseline="top", dy=3).encode(text="label:N", x=alt.value("width"))
    return [line.mark_rule(color=INK, opacity=0.7), label]
