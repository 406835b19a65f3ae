"""Builds a selection's tables, as temporary ones in its own connection, when they are first needed."""

from collections.abc import Iterable

from tracekit.ledger.client.inference import infer_from_clients
from tracekit.model.peers import compare_peers
from tracekit.model.phases import PHASES
from tracekit.model.step_fits import fit_instances
from tracekit.model.stream_fits import fit_streams
from tracekit.store.database import Connection, all_or_nothing, explaining_shortage, run_script, value
from tracekit.store.progress import working

_BOOKING = {
    "steps": ("steps", "timeline", "tokens", "states", "phases", "blame", "waterfall"),
    "overlap": ("pieces", "phases", "blame", "waterfall"),
    "client": ("phases", "blame"),
}
_DELAYS = {"steps": ("waste", "costs", "delays"), "overlap": ("delays", "slowdowns"), "client": ("delays",)}


@explaining_shortage()
def require_ledger(db: Connection) -> Connection:
    """The views of docs/sql.md, for the scope that was applied to `db`."""
    if not _has_table(db, "_ledger"):
        with working("Booking each request's time to phases"), all_or_nothing(db):
            _run(db, ("scope", "schema", "thresholds", "intervals"))
            fit_instances(db, "_scoped_instances")
            methods = _methods(db)
            for method in methods:
                if method != "steps" and not value(db, "SELECT count(*) FROM _requests WHERE method != 'steps'"):
                    _run(db, ["timed_requests"])
                if method == "client":
                    _run(db, ["client/pace"])
                    infer_from_clients(db)
                _run(db, (f"{method}/{name}" for name in _BOOKING[method]))
            _unite(db, methods)
            _run(db, ("gaps", "views", "periods", "metrics"))
            _widen_ledger(db)
    return db


@explaining_shortage()
def require_delays(db: Connection) -> Connection:
    """The ledger, and what each request waited for."""
    if not _has_table(require_ledger(db), "_delays"):
        with working("Finding what each request waited for"), all_or_nothing(db):
            _run(db, ("delays_schema", "traffic"))
            fit_streams(db, "_scoped_instances")
            if value(db, "SELECT count(*) > 1 FROM _peer_groups"):
                compare_peers(db, "_scoped_instances")
                _run(db, ("fleet/balance", "fleet/reuse"))
            _run(db, (*(f"{method}/{name}" for method in _methods(db) for name in _DELAYS[method]), "outside_delays"))
            if value(db, "SELECT count(*) FROM _told_waits"):
                _run(db, ["told_waits"])
    return db


def _has_table(db: Connection, name: str) -> bool:
    return bool(value(db, "SELECT count(*) FROM duckdb_tables() WHERE temporary AND table_name = ?", name))


def _methods(db: Connection) -> list[str]:
    in_use = value(db, "SELECT list(DISTINCT method) FROM _scoped_instances")
    return [method for method in _BOOKING if method in in_use]


def _run(db: Connection, scripts: Iterable[str]) -> None:
    for name in scripts:
        run_script(db, __package__, name)


def _unite(db: Connection, methods: list[str]) -> None:
    def of_all(name: str) -> str:
        return " UNION ALL BY NAME ".join(f"FROM _{method}_{name}" for method in methods)

    harm = "harm(victims, since_ns, until_ns)"
    db.execute(f"""
        CREATE TEMP VIEW _stalls AS {of_all("stalls")};
        CREATE TEMP VIEW _blame AS {of_all("blame")};
        CREATE TEMP MACRO _{harm} AS TABLE {of_all(harm)};
        CREATE TEMP MACRO waterfall(wanted_no) AS TABLE {of_all("waterfall(wanted_no)")};
    """)


def _widen_ledger(db: Connection) -> None:
    sums = ", ".join(f"sum(ns) FILTER (phase = '{phase}') AS {phase}_ns" for phase in PHASES)
    columns = ", ".join(f"_booked(list_contains(seen, '{phase}'), {phase}_ns) AS {phase}_ns" for phase in PHASES)
    db.execute(f"""
        CREATE TEMP VIEW _requests_with_phases AS SELECT requests.*, {columns}
        FROM requests
        JOIN (SELECT instance, list(phase) AS seen FROM _phases WHERE is_seen GROUP BY instance) USING (instance)
        LEFT JOIN (SELECT request_no, {sums} FROM ledger GROUP BY request_no) USING (request_no)
    """)
