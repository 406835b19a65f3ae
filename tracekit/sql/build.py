"""Derives one run's tables from the spans in `store`."""

from tracekit.database import Connection, rows, run_script, value
from tracekit.errors import TracekitError
from tracekit.sql.cost_model import fit_cost_models

_LAYERS_BEFORE_FIT = ("intervals", "engine_spans", "timeline")
_LAYERS_AFTER_FIT = ("step_split", "tokens", "states", "ledger", "blame", "step_costs", "delays", "waterfall")
_INFERENCE = ("outlines/overlaps", "outlines/ledger", "outlines/delays", "client", "outlines/client_gaps")
_LAST_LAYERS = ("views", "metrics")


def build_run(db: Connection, source: str, run: str | None) -> str:
    """Returns the run's name. `source` names the trace in errors."""
    run_script(db, "tracekit.sql", "runs")
    run = _choose_run(db, source, run)
    db.execute("CREATE TABLE _run_resources AS FROM _resources WHERE run = ?", [run])
    db.execute("CREATE TABLE _dialect AS SELECT dialect FROM _runs WHERE run = ?", [run])
    for layer in _LAYERS_BEFORE_FIT:
        run_script(db, "tracekit.sql", layer)
    fit_cost_models(db)
    for layer in (*_LAYERS_AFTER_FIT, *_dialect_layers(dialect(db)), *_LAST_LAYERS):
        run_script(db, "tracekit.sql", layer)
    if not value(db, "SELECT count(*) FROM _requests"):
        raise TracekitError(f"{source} holds no LLM requests that have valid times")
    _widen_ledger(db)
    return run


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


def _choose_run(db: Connection, source: str, run: str | None) -> str:
    names: list[str] = [found["run"] for found in rows(db, "FROM _runs ORDER BY run")]
    if not names:
        held = rows(db, "SELECT name, count(*) AS n FROM store.spans GROUP BY name ORDER BY n DESC, name LIMIT 5")
        listing = ", ".join(f"{span['n']} named {span['name']!r}" for span in held)
        raise TracekitError(
            f"{source} holds no LLM requests of tracekit, vLLM, SGLang or TensorRT-LLM; its spans include {listing}"
        )
    listing = ", ".join(map(repr, names))
    if run is None and len(names) > 1:
        raise TracekitError(f"{source} holds {len(names)} runs; choose one with --run: {listing}")
    if run is not None and run not in names:
        raise TracekitError(f"{source} has no run named {run!r}; it has {listing}")
    return run or names[0]
