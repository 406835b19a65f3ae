"""The table `otel_traces` of the OpenTelemetry Collector's ClickHouse exporter, over ClickHouse's HTTP interface."""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.formats.flat_spans import from_clickhouse, request_of
from tracekit.transport.pull.backend import Backend, Wanted
from tracekit.transport.pull.client import Client, Refusal
from tracekit.transport.pull.searching import Found, Searcher
from tracekit.transport.pull.spans import LOOK_BACK_NS, SpanStore, pull_spans
from tracekit.transport.pull.traces import REQUEST_NAMES, SGLANG_ROOT, TIMELINE_NAMES, Trace, Unreadable, traces_in
from tracekit.transport.pull.window import Window

_LIMIT = 200_000
# ClickHouse takes 256 KiB of query by default.
_TRACES_AT_ONCE, _SPANS_AT_ONCE = 2000, 20_000
_TABLE = re.compile(r"(?:([\w-]+)\.)?([\w-]+)")
_START_NS = "toUnixTimestamp64Nano(Timestamp)"
_COLUMNS = (
    *("TraceId", "SpanId", "ParentSpanId", "SpanName", "SpanKind", "ServiceName", "ResourceAttributes"),
    *("SpanAttributes", "Duration", "StatusCode", "StatusMessage", "Events.Name", "Events.Attributes"),
    *("Links.TraceId", "Links.SpanId", "Links.Attributes"),
)


class _Extent(NamedTuple):
    """Of a trace: when its first and last spans start, and how many rows it has."""

    first_ns: int
    last_ns: int
    rows: int


class _ClickHouse(SpanStore):
    def __init__(self, client: Client, wanted: Wanted) -> None:
        super().__init__(client, Searcher(_LIMIT, resolution_ns=1))
        if not (parts := _TABLE.fullmatch(wanted.table or "otel_traces")):
            raise TracekitError(f"--table takes TABLE or DATABASE.TABLE, not {wanted.table!r}")
        database, table = parts.groups()
        self._table = f"`{database or self._database_of(table)}`.`{table}`"
        types = {column["name"]: column["type"] for column in self._rows(f"DESCRIBE TABLE {self._table}")}
        if lacking := [name for name in _COLUMNS if name not in types]:
            raise TracekitError(f"{self._table} is not the exporter's table of spans: it has no {lacking[0]}")
        if not types["SpanAttributes"].startswith("Map"):
            raise TracekitError(f"{self._table} keeps attributes as {types['SpanAttributes']}; only maps can be pulled")
        columns = [f"`{name}`" for name in (*_COLUMNS, "ScopeName") if name in types]  # Early exporters lack the last.
        event_times = "arrayMap(time -> toUnixTimestamp64Nano(time), `Events.Timestamp`)"
        self._columns = f"{', '.join(columns)}, {_START_NS} AS start_ns, {event_times} AS event_times_ns"

    def trace(self, trace_id: str) -> Trace:
        extents = self._extents(f"TraceId = {_string(trace_id)}", 1).traces
        return next(self._fetch(list(extents), extents), [])

    def traces(self, window: Window, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        return self._matching(window, _conditions(wanted), known_ids)

    def open_at(self, at_ns: int, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        condition = f"{_conditions(wanted)} AND {_START_NS} + Duration >= {at_ns}"
        return self._matching(Window(max(at_ns - LOOK_BACK_NS, 0), at_ns), condition, known_ids)

    def _matching(self, window: Window, condition: str, known_ids: Container[str]) -> Iterator[Trace]:
        def search(part: Window, limit: int) -> Found[_Extent]:
            ids = f"SELECT TraceId FROM {self._table} WHERE {_between(*part)} AND {condition}"
            near = _between(part.since_ns - LOOK_BACK_NS, part.until_ns + LOOK_BACK_NS)
            return self._extents(f"{near} AND TraceId GLOBAL IN ({ids})", limit)

        extents = dict(self.searcher.all_in(window, search))
        some: list[str] = []
        num_rows = 0
        for trace_id in sorted(extents, key=extents.__getitem__):
            if trace_id in known_ids:
                continue
            if len(some) == _TRACES_AT_ONCE or num_rows >= _SPANS_AT_ONCE:
                yield from self._fetch(some, extents)
                some, num_rows = [], 0
            some.append(trace_id)
            num_rows += extents[trace_id].rows
        yield from self._fetch(some, extents)

    def _extents(self, condition: str, limit: int) -> Found[_Extent]:
        """A user's profile may cut any result short without an error, so each row has the true number."""
        rows = self._rows(f"""
            SELECT TraceId, min({_START_NS}) AS first_ns, max({_START_NS}) AS last_ns, count() AS rows,
                count() OVER () AS traces
            FROM {self._table} WHERE {condition} GROUP BY TraceId LIMIT {limit}
        """)
        extents = {row["TraceId"]: _Extent(*(int(row[name]) for name in _Extent._fields)) for row in rows}
        is_cut = any(int(row["traces"]) > len(rows) for row in rows[:1])
        return Found(extents, [extent.first_ns for extent in extents.values()], is_cut, is_counted=True)

    def _fetch(self, ids: Sequence[str], extents: Mapping[str, _Extent]) -> Iterator[Trace]:
        if not ids:
            return
        own = [extents[trace_id] for trace_id in ids]
        period = _between(min(one.first_ns for one in own), max(one.last_ns for one in own) + 1)
        rows = self._rows(f"SELECT {self._columns} FROM {self._table} WHERE {period} AND TraceId IN {_list(ids)}")
        if len(rows) < sum(one.rows for one in own):
            if len(ids) > 1:
                yield from self._fetch(ids[: len(ids) // 2], extents)
                yield from self._fetch(ids[len(ids) // 2 :], extents)
                return
            self.partial_ids.update(ids)
        yield from traces_in(request_of(map(from_clickhouse, rows))).values()

    def _database_of(self, table: str) -> str:
        """The exporter's is `default`, and its examples' is `otel`."""
        found = self._rows(f"""
            SELECT database, database = currentDatabase() AS is_own FROM system.tables WHERE name = {_string(table)}
        """)
        names = sorted(row["database"] for row in [row for row in found if row["is_own"]] or found)
        if len(names) != 1 or "`" in names[0]:
            held = f"a table {table} in each of {', '.join(names)}" if names else f"no table {table}"
            raise TracekitError(f"{self.client.name} has {held}: give --table DATABASE.TABLE")
        return str(names[0])

    def _rows(self, query: str) -> list[dict[str, Any]]:
        """An error that comes after the first rows still has the status 200."""
        rows = []
        lines = self.client.read("/", body=f"{query} FORMAT JSONEachRow").splitlines()
        for number, line in enumerate(lines):
            try:
                rows.append(json.loads(line.decode(errors="replace")))
            except ValueError:
                raise Unreadable(b" ".join(lines[number:])[-1000:].decode(errors="replace")) from None
            if "exception" in rows[-1]:
                raise Unreadable(rows[-1]["exception"])
        return rows


def _conditions(wanted: Wanted) -> str:
    """The table is sorted by service and span name, so these spare most of it."""
    names = _list((*REQUEST_NAMES, *TIMELINE_NAMES))
    conditions = [f"(SpanName IN {names} OR position(SpanName, {_string(SGLANG_ROOT)}) > 0)"]
    conditions += [f"ServiceName IN {_list(wanted.services)}"] * bool(wanted.services)
    conditions += [f"ResourceAttributes[{_string(name)}] IN {_list(ones)}" for name, ones in wanted.resource.items()]
    return " AND ".join(conditions)


def _between(since_ns: int, until_ns: int) -> str:
    since, until = (f"fromUnixTimestamp64Nano(toInt64({min(max(ns, 0), 2**63 - 1)}))" for ns in (since_ns, until_ns))
    return f"Timestamp >= {since} AND Timestamp < {until}"


def _list(texts: Iterable[str]) -> str:
    return f"({', '.join(map(_string, texts))})"


def _string(text: str) -> str:
    """Any byte but a letter, a digit and a few signs is written as its code."""
    escaped = re.sub(rb"[^\w. -]", lambda found: b"\\x%02x" % found[0][0], text.encode(errors="replace"))
    return f"'{escaped.decode()}'"


def _recognizes(client: Client) -> bool:
    try:
        return b"ClickHouse" in client.read("/", body="SELECT concat('Click', 'House')")[:100]
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        return False


BACKEND = Backend(name="clickhouse", title="ClickHouse", recognizes=_recognizes, pull=partial(pull_spans, _ClickHouse))
