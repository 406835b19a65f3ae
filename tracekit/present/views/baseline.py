"""This run against the baseline."""

import pandas as pd
from markupsafe import Markup

from tracekit.analysis.comparison import Change, Comparison
from tracekit.present.charts import planning
from tracekit.present.charts import requests as request_charts
from tracekit.present.numbers import amount, duration
from tracekit.present.views.markup import bullets, element, link, table
from tracekit.present.views.page import Context

_OUTCOMES = {"better": "✓ better", "worse": "✗ worse"}
_ESTIMATED_PHASES = ("prefill", "prefill_wait", "decode", "interference")


def lead(result: Comparison) -> Markup:
    """What comes first on the screen: the verdict, and each figure that clearly changed."""
    body = [
        (
            change.label,
            *(amount(change.metric, one) for one in (change.before, change.after)),
            _OUTCOMES[change.outcome],
        )
        for change in result.metrics
        if change.outcome in _OUTCOMES
    ]
    changes = table(["", "baseline", "this run", ""], body, left=(0, 3)) * bool(body)
    title = element("h3", "Against the baseline", element("span", link("view:compare", "See every figure")))
    return element("div", title, element("p", result.verdict, css_class="tk-verdict"), changes, css_class="tk-card")


def comparison(context: Context) -> None:
    page = context.page
    if (result := context.comparison()) is None:
        page.say_empty("There is nothing to compare with: pass the earlier run as the baseline.")
        return
    page.queries.append("FROM metrics")
    page.say(element("b", result.verdict), " This covers both runs whole.")
    notes = (*result.workload_changes, *result.engine_changes, *result.caveats)
    page.add(bullets(note for note in notes if note not in result.verdict))
    if ratios := [_as_ratios(change) for change in result.metrics if change.before and change.after]:
        page.draw(planning.changes(pd.DataFrame(ratios)))
    for metric, title in (("ttft", "TTFT"), ("e2e", "End-to-end")):
        if phases := result.tail_phases_ns[metric]:
            page.draw(request_charts.phase_bars(_as_bars(phases), f"{title} of the slowest tenth", "mean ms"))


def _as_ratios(change: Change) -> dict[str, object]:
    assert change.before and change.after
    ratio = change.after / change.before
    low, high = (1 + shift / change.before for shift in change.interval) if change.interval else (ratio, ratio)
    figures = {"label": change.label, "outcome": change.outcome, "before": change.before, "after": change.after}
    # An interval of a difference can reach below zero, where a log scale cannot follow.
    return {**figures, "ratio": ratio, "low": max(low, ratio / 4), "high": max(high, ratio)}


def _as_bars(phases: dict[str, dict[str, int]]) -> pd.DataFrame:
    bars = []
    for side in ("before", "after"):
        label = f"{side}: {duration(sum(ns[side] for ns in phases.values()))}"
        bars += [(label, phase, ns[side] / 1e6, phase in _ESTIMATED_PHASES) for phase, ns in phases.items()]
    return pd.DataFrame(bars, columns=["label", "phase", "ms", "is_estimate"])
