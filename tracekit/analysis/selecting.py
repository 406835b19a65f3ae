"""What a user asked to select, checked against the trace. Each error says what the trace does hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from tracekit.analysis.moments import Extent, Moment, moment_ns, offset_ns
from tracekit.errors import TracekitError
from tracekit.ledger.scope import Scope
from tracekit.present.clock import clock_range, clock_time
from tracekit.present.numbers import count
from tracekit.store.database import Connection, row, value

Where = Mapping[str, object] | str | Sequence[str]

INSTANCE = "instance"
"""It can be used wherever a label can."""

_MOST_LISTED = 12


def narrowed(
    scope: Scope,
    *,
    since_ns: int | None,
    until_ns: int | None,
    where: Where | None,
    instance: str | Sequence[str] | None,
) -> Scope:
    """What is not given stays as it was, and so does each label that is not named."""
    labels = parse_labels({} if where is None else where)
    places = (() if instance is None else _texts(INSTANCE, instance)) + labels.pop(INSTANCE, ())
    return replace(
        scope,
        places=places or scope.places,
        since_ns=scope.since_ns if since_ns is None else since_ns,
        until_ns=scope.until_ns if until_ns is None else until_ns,
        labels={**scope.labels, **labels},
    )


def bound_ns(extent: Callable[[], Extent], name: str, moment: Moment | None, offset_s: float | None) -> int | None:
    """One end of a window, which may be given in either way."""
    if moment is not None and offset_s is not None:
        raise TracekitError(f"give either --{name} or --{name}-s, not both")
    if moment is not None:
        return moment_ns(moment, extent())
    return None if offset_s is None else offset_ns(offset_s, extent())


def selected(db: Connection, scope: Scope, run: str) -> Connection:
    """A connection of its own for the scope, which must name what the trace holds, and select some request."""
    replace(scope, request_id=None).apply(own := db.cursor())
    for place in scope.places:
        _require_place(own, run, place)
    for name, values in scope.labels.items():
        _require_values(own, name, values)
    _require_requests(own, replace(scope, request_id=None))
    scope.pick_request(own)
    return own


def require_label(db: Connection, name: str) -> None:
    if name == INSTANCE or value(db, "SELECT EXISTS (FROM _all_labels WHERE attribute = ?)", name):
        return
    query = """
        SELECT list(attribute ORDER BY _is_setting(attribute), attribute)
        FROM (SELECT DISTINCT attribute FROM _all_labels)
    """
    raise TracekitError(
        f"no request has the label {name!r}; there are {_listed([INSTANCE, *(value(db, query) or ())], name)}"
    )


def _require_requests(db: Connection, scope: Scope) -> None:
    """`db` has had the scope applied."""
    if value(db, "SELECT count(*) FROM _picked"):
        return
    timeless = replace(scope, since_ns=None, until_ns=None)
    is_of_lake = value(db, "SELECT EXISTS (FROM _excerpt) AND NOT EXISTS (FROM _pulls)")
    whole = "the part of the lake around it" if is_of_lake else "the trace"
    held = [f"{whole} has {_arrivals(db, Scope())}, and ends at {clock_time(extent_of(db).end_ns)}"]
    if timeless not in (scope, Scope()):
        held.append(f"{describe(timeless)}, it has {_arrivals(db, timeless)}")
    raise holds_no_request(scope, "; ".join(held))


def holds_no_request(scope: Scope, what_is_held: str) -> TracekitError:
    if scope.since_ns is not None and scope.until_ns is not None and scope.since_ns >= scope.until_ns:
        why = f"it starts at {clock_time(scope.since_ns)}, and ends no later, at {clock_time(scope.until_ns)}"
    else:
        why = f"it asks for those {describe(scope, with_date=True)}"
    return TracekitError(f"the selection holds no request: {why}; {what_is_held}")


def describe(scope: Scope, *, with_date: bool = False) -> str:
    """Words to follow "requests". Empty if it selects them all."""
    parts = [f"on {' or '.join(scope.places)}"] if scope.places else []
    if scope.labels:
        parts.append("with " + " and ".join(f"{name}={' or '.join(ones)}" for name, ones in scope.labels.items()))
    if scope.since_ns is not None and scope.until_ns is not None:
        parts.append(f"from {clock_range(scope.since_ns, scope.until_ns, with_date=with_date)}")
    elif scope.since_ns is not None:
        parts.append(f"since {clock_time(scope.since_ns)}")
    elif scope.until_ns is not None:
        parts.append(f"until {clock_time(scope.until_ns)}")
    return " ".join(parts)


def parse_labels(where: Where) -> dict[str, tuple[str, ...]]:
    if isinstance(where, Mapping):
        return {str(name): _texts(name, values) for name, values in where.items()}
    labels: dict[str, tuple[str, ...]] = {}
    for pair in _texts("where", where) if where != [] else ():
        name, _, text = pair.partition("=")
        if not (name.strip() and text):
            raise TracekitError(f"--where takes LABEL=VALUE, such as user.id=tenant-8, not {pair!r}")
        labels[name.strip()] = (*labels.get(name.strip(), ()), text)
    return labels


def _texts(name: str, values: object) -> tuple[str, ...]:
    """As labels are stored: as JSON writes them."""
    several = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    texts = tuple(dict.fromkeys(str(one).lower() if isinstance(one, bool) else str(one) for one in several))
    if not texts:
        raise TracekitError(f"no value was given for {name}")
    # Bytes in an argument that are not UTF-8 would be refused by DuckDB, with a traceback.
    return tuple(text.encode(errors="backslashreplace").decode() for text in texts)


def _require_place(db: Connection, run: str, place: str) -> None:
    if value(db, "SELECT count(*) FROM _instances_called(?::VARCHAR)", place):
        return
    query = """
        SELECT list(instance || coalesce(' (' || nullif(concat_ws(' on ', pod, host), '') || ')', '') ORDER BY instance)
        FROM _instance_names
    """
    raise no_such_place(run, place, value(db, query))


def no_such_place(run: str, place: str, known: list[str]) -> TracekitError:
    return TracekitError(f"run {run!r} has no instance, pod or host {place!r}; it has {_listed(known, place)}")


def _require_values(db: Connection, name: str, values: tuple[str, ...]) -> None:
    query = """
        SELECT list(value ORDER BY requests DESC, value)
        FROM (SELECT value, count(*) AS requests FROM _all_labels WHERE attribute = ? GROUP BY value)
    """
    if not (known := value(db, query, name)):
        require_label(db, name)
    for one in values:
        if one not in known:
            raise TracekitError(f"no request has {name}={one!r}; its values are {_listed(known, one)}")


def _listed(known: list[str], wanted: str) -> str:
    """If they are too many to show, those most like the one that was wanted come first."""
    if len(known) <= _MOST_LISTED:
        return ", ".join(known)
    alike = [one for one in known if wanted in one][:3] or get_close_matches(wanted, known[:10_000])
    shown = list(dict.fromkeys(alike + known))[:_MOST_LISTED]
    return f"{', '.join(shown)} and {len(known) - len(shown):,} more"


def extent_of(db: Connection) -> Extent:
    return Extent(**row(db, "SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns FROM _all_requests"))


def _arrivals(db: Connection, scope: Scope) -> str:
    with db.cursor() as other:
        scope.apply(other)
        found = row(other, "SELECT count(*) AS n, min(start_ns) AS first_ns, max(start_ns) AS last_ns FROM _picked")
    if not found["n"]:
        return "none"
    times = clock_range(found["first_ns"], found["last_ns"], with_date=True)
    since_s, until_s = ((found[name] - extent_of(db).start_ns) / 1e9 for name in ("first_ns", "last_ns"))
    return f"{count(found['n'], 'arrival')}, from {times} ({since_s:,.1f} to {until_s:,.1f} s into the run)"
