"""Derives one run's tables from the spans in `store`."""

from tracekit.database import Connection, rows, run_script, value
from tracekit.errors import TracekitError
from tracekit.sql.choice import RunChoice, choose_runs
from tracekit.sql.cost_model import fit_cost_models

_LAYERS_BEFORE_FIT = ("lives", "intervals", "engine_spans", "timeline")
_LAYERS_AFTER_FIT = ("step_split", "tokens", "states", "ledger", "blame", "step_costs", "delays", "waterfall")
_INFERENCE = ("outlines/overlaps", "outlines/ledger", "outlines/delays", "client", "outlines/client_gaps")
_LAST_LAYERS = ("views", "periods", "metrics")


def build_run(db: Connection, source: str, choice: RunChoice) -> list[str]:
    """Returns the names of the runs that were read, as one. `source` names the trace in errors."""
    run_script(db, "tracekit.sql", "runs")
    runs = choose_runs(db, source, choice)
    db.execute("CREATE TABLE _chosen_resources AS FROM _resources WHERE list_contains(?, run)", [runs])
    db.execute("CREATE TABLE _dialect AS SELECT dialect FROM _runs WHERE run = ?", runs[:1])
    for layer in _LAYERS_BEFORE_FIT:
        run_script(db, "tracekit.sql", layer)
    fit_cost_models(db)
    for layer in (*_LAYERS_AFTER_FIT, *_dialect_layers(dialect(db)), *_LAST_LAYERS):
        run_script(db, "tracekit.sql", layer)
    if not value(db, "SELECT count(*) FROM _requests"):
        raise TracekitError(f"{source} holds no LLM requests that have valid times")
    _widen_ledger(db)
    return runs


def dialect(db: Connection) -> str:
    """`tracekit` for our own schema, and otherwise the name of a file in dialects/."""
    return str(value(db, "FROM _dialect"))


def _dialect_layers(name: str) -> tuple[str, ...]:
    """Other than for our own schema, they fill the tables that the layers for steps have left empty."""
    if name == "tracekit":
        return ("client",)
    booking = ("outlines/client_delays", "client") if name == "client" else _INFERENCE
    return ("outlines/tables", f"dialects/{name}", "outlines/requests", *booking)


def _widen_ledger(db: Connection) -> None:
    phases = {found["phase"]: found["is_seen"] for found in rows(db, "FROM _phases ORDER BY position")}
    sums = ", ".join(f"sum(ns) FILTER (phase = '{phase}') AS {phase}_ns" for phase in phases)
    columns = ", ".join(f"_booked({is_seen}, {phase}_ns) AS {phase}_ns" for phase, is_seen in phases.items())
    db.execute(f"""
        CREATE VIEW _requests_with_phases AS SELECT requests.*, {columns}
        FROM requests LEFT JOIN (SELECT request_no, {sums} FROM ledger GROUP BY request_no) USING (request_no)
    """)
