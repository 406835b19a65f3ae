"""What notebooks use besides a trace's own methods. Widgets are imported on use, because Altair is slow to import."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tracekit.diagnosis.targets import Targets
from tracekit.prediction.recorded import by_their_differences, point_of
from tracekit.prediction.sweep import Sweep, sweep_of
from tracekit.trace import Trace, connection, predictor

if TYPE_CHECKING:
    from ipywidgets import Widget


def kv_calculator(model: str | None = None) -> "Widget":
    """How many sequences fit. `model` is a name, folder or config.json; without one, sliders set its shape."""
    from tracekit.present.widgets import kv_calculator

    return kv_calculator.build(model)


def budget_sweep(traces: Iterable[Trace]) -> "Widget":
    """The worst gap and the longest prompt's TTFT, for runs of one load under different token budgets."""
    from tracekit.present.widgets import budget_sweep

    return budget_sweep.build(connection(trace) for trace in traces)


def whatif_sliders(trace: Trace) -> "Widget":
    """Sliders for the settings, and the prediction that they make beside the measured run."""
    from tracekit.present.widgets import whatif

    return whatif.build(predictor(trace))


def recorded_sweep(
    traces: Iterable[Trace],
    *,
    slo_ttft_ms: float | None = None,
    slo_tpot_ms: float | None = None,
    slo_itl_ms: float | None = None,
) -> Sweep:
    """Runs of one load as a sweep over whatever differs between them."""
    targets: dict[str, Any] = {"slo_ttft_ms": slo_ttft_ms, "slo_tpot_ms": slo_tpot_ms, "slo_itl_ms": slo_itl_ms}
    diagnosed = ((trace, trace.diagnose(**targets, test_advice=False)) for trace in traces)
    points = [point_of(connection(trace), found.metrics, found.targets) for trace, found in diagnosed]
    return sweep_of(by_their_differences(points), Targets(*targets.values()), [])


def sweep_charts(sweep: Sweep) -> "Widget":
    """A sweep's frontier of TTFT against ITL, and with targets, its attainment by rate and its goodput."""
    from tracekit.present.views.prediction import sweep_page
    from tracekit.present.widgets.panel import Panel

    panel = Panel()
    panel.show(sweep_page(sweep))
    return panel
