from types import SimpleNamespace

import tracekit
from tracekit.diagnosis.problems import problems
from tracekit.ledger.metrics import metrics
from tracekit.present.sentences import word_each
from tracekit.store.database import rows
from tracekit.trace import connection


def query(path, sql):
    """Rows as dictionaries. The GPU's tests run where there is no pandas."""
    with tracekit.open(path) as trace:
        return rows(connection(trace), sql)


def as_read(path):
    """The `metrics` and `problems` of a diagnosis, at half its cost."""
    with tracekit.open(path) as trace:
        db = connection(trace)
        return SimpleNamespace(metrics=metrics(db), problems=word_each(problems(db)))
