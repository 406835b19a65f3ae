"""Find out why an LLM request was slow, and which request made it so."""

from tracekit.comparison import Change, Comparison
from tracekit.diagnosis.results import Check, Diagnosis, Evidence, Finding
from tracekit.errors import TracekitError
from tracekit.notebook import budget_sweep, kv_calculator
from tracekit.store.files import ingest
from tracekit.trace import Trace, open

__all__ = [
    "Change",
    "Check",
    "Comparison",
    "Diagnosis",
    "Evidence",
    "Finding",
    "Trace",
    "TracekitError",
    "budget_sweep",
    "ingest",
    "kv_calculator",
    "open",
]
