"""Find out why an LLM request was slow, and which request made it so."""

from tracekit.comparison import Change, Comparison
from tracekit.diagnosis.results import Check, Diagnosis, Evidence, Finding
from tracekit.errors import TracekitError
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
    "ingest",
    "open",
]
