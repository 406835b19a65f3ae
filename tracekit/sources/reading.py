"""Reads one run from the store into the model, each instance by the fullest source that recorded it."""

from tracekit.errors import TracekitError
from tracekit.model.phases import PHASES
from tracekit.sources import SOURCES, request_traces, source_named
from tracekit.sources.runs import RunChoice, choose_runs, no_requests
from tracekit.sources.source import Source
from tracekit.store.database import Connection, quote, rows, run_script, value
from tracekit.store.progress import working


@working("Reading the requests")
def read_run(db: Connection, trace_name: str, choice: RunChoice) -> list[str]:
    """Returns the names of the runs that were read, as one. `trace_name` is for errors."""
    recognize(db)
    run_script(db, __package__, "catalog")
    if not (held := rows(db, "FROM _runs")):
        raise no_requests(db, trace_name)
    runs = choose_runs(held, trace_name, choice)
    db.execute("CREATE TABLE _chosen_resources AS FROM _resources WHERE list_contains(?, run)", [runs])
    for script in ("processes", "schema", "pulls"):
        run_script(db, "tracekit.model", script)
    _fill_model(db, value(db, "SELECT flatten(list(sources)) FROM _runs WHERE list_contains(?, run)", runs))
    for script in ("requests", "instances", "tokens", "labels"):
        run_script(db, "tracekit.model", script)
    if not value(db, "SELECT count(*) FROM _all_requests"):
        raise TracekitError(f"{trace_name} holds no LLM requests that have valid times")
    _declare_phases(db)
    return runs


def recognize(db: Connection) -> None:
    """Whose spans the store holds: into `_request_spans`, `_resources` and `_run_facts`."""
    run_script(db, __package__, "macros")
    declared = [(s.name, rank, s.engine and s.engine.name, sorted(s.abilities)) for rank, s in enumerate(SOURCES)]
    db.executemany("INSERT INTO _sources VALUES (?, ?, ?, ?)", declared)
    _find_request_spans(db)
    run_script(db, __package__, "recognition")


def _find_request_spans(db: Connection) -> None:
    """Of the whole store, into `_request_spans`; and into `_signs`, which resources are which source's."""
    shapes = {source.name: source.request_span for source in SOURCES if source.request_span}
    names = ", ".join(f"bool_or({shape.name})" for shape in shapes.values())
    is_present = value(db, f"SELECT [{names}] FROM (SELECT DISTINCT name FROM store.spans)")
    shapes = {name: shape for (name, shape), is_there in zip(shapes.items(), is_present, strict=True) if is_there}

    def first_of(cases: dict[str, str]) -> str:
        return f"CASE WHEN false THEN '' {' '.join(f'WHEN {when} THEN {then}' for when, then in cases.items())} END"

    source = first_of({f"({shape.name}) AND ({shape.condition})": quote(name) for name, shape in shapes.items()})
    request_id = first_of({f"source = {quote(name)}": shape.request_id for name, shape in shapes.items()})
    companion = first_of({shape.companions: quote(name) for name, shape in shapes.items()})
    db.execute(f"""
        CREATE TABLE _request_spans AS
        SELECT *, {source} AS source, {request_id} AS request_id FROM store.spans WHERE source IS NOT NULL;

        CREATE TABLE _signs AS
        SELECT resource_id, source FROM _request_spans
        UNION SELECT resource_id, {companion} AS source FROM store.spans WHERE source IS NOT NULL;
    """)


def _fill_model(db: Connection, present: list[str]) -> None:
    sources = [source for source in SOURCES if source.name in present]
    if any(source.request_span for source in sources):
        run_script(db, __package__, "genai")
    for source in sources:
        db.execute("SET VARIABLE source = ?", [source.name])
        db.execute(source.sql)
        db.execute("UPDATE _source_requests SET source = ? WHERE source IS NULL", [source.name])
    request_traces.take_over(db)
    if len(sources) > 1:
        run_script(db, __package__, "twins")


def _declare_phases(db: Connection) -> None:
    """A phase that an instance cannot show is null, not zero. Its time is in a phase that `may_hide` it."""
    db.execute("CREATE TABLE _phases (instance VARCHAR, phase VARCHAR, position INT, is_seen BOOL, may_hide VARCHAR[])")
    for (name,) in db.execute("SELECT DISTINCT source FROM _instances").fetchall():
        _declare_phases_of(db, source_named(name))


def _declare_phases_of(db: Connection, source: Source) -> None:
    insert = """
        INSERT INTO _phases
        SELECT instance, unnest($1), generate_subscripts($1, 1), unnest($2), unnest($3::VARCHAR[][])
        FROM _instances ANTI JOIN _phases USING (instance) WHERE source = $4 AND {}
    """
    variants = {
        f"instance IN (SELECT instance FROM _all_requests WHERE {c})": p for c, p in source.other_phases.items()
    }
    for condition, phases in (variants | {"true": source.phases}).items():
        are_seen = [phase in phases or phase == "unexplained" for phase in PHASES]
        may_hide = [list(phases.get(phase, ())) for phase in PHASES]
        db.execute(insert.format(condition), [list(PHASES), are_seen, may_hide, source.name])
