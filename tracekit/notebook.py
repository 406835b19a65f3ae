"""Widgets that do not belong to one trace. They are imported on use, because Altair is slow to import."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tracekit.trace import Trace, connection

if TYPE_CHECKING:
    from ipywidgets import Widget


def kv_calculator(model: str | None = None) -> "Widget":
    """How many sequences fit. `model` is a name, folder or config.json; without one, sliders set its shape."""
    from tracekit.widgets import kv_calculator

    return kv_calculator.build(model)


def budget_sweep(traces: Iterable[Trace]) -> "Widget":
    """The worst gap and the longest prompt's TTFT, for runs of one load under different token budgets."""
    from tracekit.widgets import budget_sweep

    return budget_sweep.build(connection(trace) for trace in traces)
