"""Derives one run's tables from the spans in `store`."""

from tracekit.database import Connection, rows, run_script
from tracekit.errors import TracekitError
from tracekit.sql.cost_model import fit_cost_models

_LAYERS_BEFORE_FIT = ("intervals", "engine_spans", "client_only", "timeline")
_LAYERS_AFTER_FIT = (
    "step_split",
    "tokens",
    "states",
    "ledger",
    "blame",
    "client",
    "step_costs",
    "delays",
    "client_delays",
    "waterfall",
    "views",
    "metrics",
)


def build_run(db: Connection, source: str, run: str | None) -> str:
    """Returns the run's name. `source` names the trace in errors."""
    run_script(db, "tracekit.sql", "runs")
    run = _choose_run(db, source, run)
    db.execute("CREATE TABLE _run_resources AS FROM _resources WHERE run = ?", [run])
    db.execute("CREATE TABLE _source AS SELECT source FROM _runs WHERE run = ?", [run])
    for layer in _LAYERS_BEFORE_FIT:
        run_script(db, "tracekit.sql", layer)
    fit_cost_models(db)
    for layer in _LAYERS_AFTER_FIT:
        run_script(db, "tracekit.sql", layer)
    _widen_ledger(db)
    return run


def _widen_ledger(db: Connection) -> None:
    phases = [found["phase"] for found in rows(db, "FROM _phases ORDER BY position")]
    sums = ", ".join(f"sum(ns) FILTER (phase = '{phase}') AS {phase}_ns" for phase in phases)
    columns = ", ".join(f"_booked('{phase}', {phase}_ns) AS {phase}_ns" for phase in phases)
    db.execute(f"""
        CREATE VIEW _requests_with_phases AS SELECT requests.*, {columns}
        FROM requests LEFT JOIN (SELECT request_no, {sums} FROM ledger GROUP BY request_no) USING (request_no)
    """)


def _choose_run(db: Connection, source: str, run: str | None) -> str:
    names: list[str] = [found["run"] for found in rows(db, "FROM _runs ORDER BY run")]
    if not names:
        held = rows(db, "SELECT name, count(*) AS n FROM store.spans GROUP BY name ORDER BY n DESC, name LIMIT 5")
        listing = ", ".join(f"{span['n']} named {span['name']!r}" for span in held)
        raise TracekitError(f"{source} holds no LLM requests in tracekit's span schema; its spans include {listing}")
    listing = ", ".join(map(repr, names))
    if run is None and len(names) > 1:
        raise TracekitError(f"{source} holds {len(names)} runs; choose one with --run: {listing}")
    if run is not None and run not in names:
        raise TracekitError(f"{source} has no run named {run!r}; it has {listing}")
    return run or names[0]
