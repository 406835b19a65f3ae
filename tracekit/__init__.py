"""Find out why an LLM request was slow, and which request made it so."""

from tracekit.analysis.comparison import Change, Comparison
from tracekit.diagnosis.facts import Group, Recommendation
from tracekit.errors import TracekitError
from tracekit.opening import ingest, open
from tracekit.prediction.plan import Plan
from tracekit.prediction.sweep import Point, Sweep
from tracekit.prediction.whatif import Prediction
from tracekit.present.notebook import budget_sweep, kv_calculator, recorded_sweep, sweep_charts, whatif_sliders
from tracekit.present.results import Check, Diagnosis, Evidence, Finding
from tracekit.trace import Trace

__all__ = [
    "Change",
    "Check",
    "Comparison",
    "Diagnosis",
    "Evidence",
    "Finding",
    "Group",
    "Plan",
    "Point",
    "Prediction",
    "Recommendation",
    "Sweep",
    "Trace",
    "TracekitError",
    "budget_sweep",
    "ingest",
    "kv_calculator",
    "open",
    "recorded_sweep",
    "sweep_charts",
    "whatif_sliders",
]
