import tracekit
from tracekit.store.database import rows
from tracekit.trace import connection


def query(path, sql):
    """Rows as dictionaries. The GPU's tests run where there is no pandas."""
    with tracekit.open(path) as trace:
        return rows(connection(trace), sql)
