"""The digest: spans of our own schema as typed rows, with a row per stretch where the spans have an entry per token.

It is derived when spans are stored, so that no analysis has to parse a step's members again. It is only a cache. If it
is missing, of another version, or does not count the spans that are there, it is derived afresh.
"""

import logging

from tracekit.store.database import Connection, run_script, value
from tracekit.store.digest.decoding import decode_change_lists
from tracekit.store.progress import working

# Raise it whenever the SQL in this folder gives other rows or columns.
_VERSION = 3
TABLES = ("requests", "request_children", "token_spans", "pauses", "steps", "stretches", "processes")
_SPAN_COUNTS = """
    SELECT writer_id, sum(spans)::BIGINT AS spans
    FROM (SELECT resource_id, count(*) AS spans FROM store.spans GROUP BY ALL) JOIN _writers USING (resource_id)
    GROUP BY writer_id
"""
_MANY_SPANS = 50_000

_logger = logging.getLogger(__name__)


def update(db: Connection, catalog: str = "store") -> None:
    """Derives again the rows of each writer that has new spans, into the schema `digest` of `catalog`."""
    digest = f"{catalog}.digest"
    if not _has_this_version(db, catalog):
        db.execute(f"""
            DROP SCHEMA IF EXISTS {digest} CASCADE;
            CREATE SCHEMA {digest};
            CREATE TABLE {digest}.version AS SELECT {_VERSION} AS version;
            CREATE TABLE {digest}.writers (writer_id UBIGINT, spans BIGINT);
        """)
    db.execute(f"CREATE TEMP TABLE changed_writers AS {_SPAN_COUNTS} EXCEPT FROM {digest}.writers")
    with working("Finding each request's stretches of steps"):
        for script in ("processes", "requests", "step_spans"):
            run_script(db, __package__, script)
        decode_change_lists(db)
        run_script(db, __package__, "steps")
    outdated = f"SELECT process_id FROM {digest}.processes SEMI JOIN changed_writers USING (writer_id)"
    for table in TABLES:
        db.execute(f"CREATE TABLE IF NOT EXISTS {digest}.{table} AS FROM new_{table} LIMIT 0")
    for table in TABLES:
        db.execute(f"""
            DELETE FROM {digest}.{table} WHERE process_id IN ({outdated});
            INSERT INTO {digest}.{table} FROM new_{table};
            DROP TABLE new_{table};
        """)
    db.execute(f"""
        DELETE FROM {digest}.writers WHERE writer_id IN (SELECT writer_id FROM changed_writers);
        INSERT INTO {digest}.writers FROM changed_writers;
        DROP TABLE changed_writers;
    """)


def expose(db: Connection, store_name: str) -> None:
    """As the views `_digest_steps` and so on. The store is not written to."""
    catalog = "store"
    if not _has_this_version(db, "store") or value(db, f"{_SPAN_COUNTS} EXCEPT FROM store.digest.writers") is not None:
        if value(db, "SELECT count(*) FROM store.spans") > _MANY_SPANS:
            advice = "another version of tracekit wrote %s. It will open faster after: tracekit ingest %s --db %s"
            _logger.warning(advice, *[store_name] * 3)
        update(db, catalog := "memory")
    db.execute("".join(f"CREATE VIEW _digest_{table} AS FROM {catalog}.digest.{table};" for table in TABLES))


def _has_this_version(db: Connection, catalog: str) -> bool:
    query = "SELECT 1 FROM duckdb_tables() WHERE (database_name, schema_name, table_name) = (?, 'digest', 'version')"
    return bool(value(db, query, catalog)) and value(db, f"FROM {catalog}.digest.version") == _VERSION
