"""Jaeger's query API: v1, which its own UI long used, or v3 where v1 no longer searches."""

import json
from abc import abstractmethod
from collections.abc import Container, Iterator
from datetime import UTC, datetime
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.transport.pull.backend import Backend, Wanted
from tracekit.transport.pull.client import Client, Parameters, Refusal
from tracekit.transport.pull.searching import Found, Searcher
from tracekit.transport.pull.spans import LOOK_BACK_NS, SpanStore, pull_spans
from tracekit.transport.pull.traces import (
    REQUEST_NAMES,
    SGLANG_ROOT,
    TIMELINE_NAMES,
    Trace,
    Unreadable,
    as_before_jaeger,
    traces_in,
)
from tracekit.transport.pull.window import EARLIEST_NS, SECOND_NS, Window

# A search returns whole traces, and one of ours may have thousands of spans.
_LIMIT = 100
_MICROSECOND_NS = 1000
_RESOLUTION_NS = 10**6  # That of its index in Elasticsearch.
_MOST_LISTED = 12


class _Query(NamedTuple):
    service: str
    operation: str | None = None
    tags: str | None = None
    """As a JSON object."""
    least_s: int | None = None


class _Jaeger(SpanStore):
    """It searches one service at a time, and by when spans start."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, Searcher(_LIMIT, _RESOLUTION_NS))
        self._operations_to_search = cache(self._telling_operations)

    @abstractmethod
    def _services(self) -> list[str]: ...

    @abstractmethod
    def _operations(self, service: str) -> list[str]: ...

    @abstractmethod
    def _search(self, query: _Query, window: Window, limit: int) -> dict[str, Trace]: ...

    def traces(self, window: Window, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        choices = (dict(zip(wanted.resource, values, strict=True)) for values in product(*wanted.resource.values()))
        for tags, service in product(choices, self._llm_services(wanted)):
            for operation in self._operations_to_search(service):
                yield from self._all(_Query(service, operation, json.dumps(tags) if tags else None), window)

    def open_at(self, at_ns: int, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        """The further back a span began, the longer it must be. Cassandra cannot search by length and tag at once."""
        for service in self._llm_services(wanted):
            least_s, most_s = 0, 1
            while least_s * SECOND_NS < min(LOOK_BACK_NS, at_ns - EARLIEST_NS):
                window = Window(max(at_ns - most_s * SECOND_NS, EARLIEST_NS), at_ns - least_s * SECOND_NS)
                for operation in [None] if least_s else self._operations_to_search(service):
                    yield from self._all(_Query(service, operation, least_s=least_s or None), window)
                least_s, most_s = most_s, 4 * most_s

    def _all(self, query: _Query, window: Window) -> Iterator[Trace]:
        return (trace for _, trace in self.searcher.all_in(window, partial(self._found, query)))

    def _found(self, query: _Query, window: Window, limit: int) -> Found[Trace]:
        traces = self._search(query, window, limit)
        spans = (span for trace in traces.values() for span in trace if query.operation in (None, span.name))
        return Found(traces, [span.start_ns for span in spans])

    def _llm_services(self, wanted: Wanted) -> list[str]:
        known = sorted(self._services())
        if unknown := [service for service in wanted.services if service not in known]:
            listed = ", ".join(known[:_MOST_LISTED]) + ", ..." * (len(known) > _MOST_LISTED)
            raise TracekitError(f"{self.client.name} has no service {unknown[0]!r}; it has {listed or 'none'}")
        return [service for service in wanted.services or known if self._operations_to_search(service)]

    def _telling_operations(self, service: str) -> list[str | None]:
        """None stands for all of them. SGLang names each root differently, but its first stage begins with it."""
        names = set(self._operations(service))
        found: list[str | None] = [name for name in (*REQUEST_NAMES, *TIMELINE_NAMES) if name in names]
        if any(SGLANG_ROOT in name for name in names):
            found.append("tokenize" if "tokenize" in names else None)
        return found

    def _if_found(self, path: str, parameters: Parameters) -> list[dict[str, Any]]:
        """An answer may be streamed, as one object after another. A 404 that is not JSON is not Jaeger's."""
        try:
            text = self.client.read(path, parameters).decode(errors="replace").strip()
        except Refusal as refusal:
            if refusal.status != 404 or not refusal.content.startswith(b"{"):
                raise
            return []
        documents = []
        while text:
            document, end = json.JSONDecoder().raw_decode(text)
            if "error" in document:
                raise Unreadable(json.dumps(document["error"]))
            documents.append(document)
            text = text[end:].lstrip()
        return documents


class _V1(_Jaeger):
    def trace(self, trace_id: str) -> Trace:
        answers = self._if_found(f"/api/traces/{trace_id}", {"raw": "true"})
        return traces_in([self._data(answer) for answer in answers]).get(trace_id, [])

    def _services(self) -> list[str]:
        return self._data(self.client.json("/api/services"))

    def _operations(self, service: str) -> list[str]:
        return [one["name"] for one in self._data(self.client.json("/api/operations", {"service": service}))]

    def _search(self, query: _Query, window: Window, limit: int) -> dict[str, Trace]:
        parameters = {
            "service": query.service,
            "operation": query.operation,
            "tags": query.tags,
            "minDuration": query.least_s and f"{query.least_s}s",
            # Whether a store includes either end varies.
            "start": window.since_ns // _MICROSECOND_NS - 1,
            "end": window.until_ns // _MICROSECOND_NS,
            "limit": limit,
        }
        answer = self.client.json("/api/traces", {name: one for name, one in parameters.items() if one})
        return traces_in(self._data(answer))

    def _data(self, answer: dict[str, Any]) -> list[Any]:
        """Errors may come beside it, with the status 200. A shorter search would only meet them again."""
        for error in answer.get("errors") or ():
            if not (trace_id := error.get("traceID")):
                raise TracekitError(f"{self.client.name} reported an error: {self.client.quoted(json.dumps(error))}")
            self.partial_ids.add(trace_id.zfill(32))
        return answer["data"] or []


class _V3(_Jaeger):
    def trace(self, trace_id: str) -> Trace:
        return self._get(f"/api/v3/traces/{trace_id}", {"rawTraces": "true", "raw_traces": "true"}).get(trace_id, [])

    def _get(self, path: str, parameters: Parameters) -> dict[str, Trace]:
        traces = traces_in([answer.get("result", answer) for answer in self._if_found(path, parameters)])
        return {trace_id: as_before_jaeger(trace) for trace_id, trace in traces.items()}

    def _services(self) -> list[str]:
        return self.client.json("/api/v3/services").get("services") or []

    def _operations(self, service: str) -> list[str]:
        answer = self.client.json("/api/v3/operations", {"service": service})
        return [one["name"] for one in answer.get("operations") or ()]

    def _search(self, query: _Query, window: Window, limit: int) -> dict[str, Trace]:
        # Releases spell these differently, and each ignores the names that it does not know.
        spellings = {
            ("serviceName", "service_name"): query.service,
            ("operationName", "operation_name"): query.operation,
            ("attributes",): query.tags,
            ("durationMin", "duration_min"): query.least_s and f"{query.least_s}s",
            ("startTimeMin", "start_time_min"): _rfc_3339(window.since_ns - _MICROSECOND_NS),
            ("startTimeMax", "start_time_max"): _rfc_3339(window.until_ns),
            ("searchDepth", "search_depth", "num_traces"): limit,
            ("rawTraces", "raw_traces"): "true",
        }
        parameters = {f"query.{name}": one for names, one in spellings.items() for name in names if one}
        return self._get("/api/v3/traces", parameters)


def _rfc_3339(at_ns: int) -> str:
    return f"{datetime.fromtimestamp(at_ns // SECOND_NS, UTC):%Y-%m-%dT%H:%M:%S}.{at_ns % SECOND_NS:09}Z"


def _searches_by_v1(client: Client) -> bool:
    """Where the search is gone, the list of services may still be there."""
    services = client.json_if_served("/api/services")
    if "data" not in services:
        return False
    nothing: Parameters = {"service": (services["data"] or ["none"])[0], "start": 1, "end": 2, "limit": 1}
    return "data" in client.json_if_served("/api/traces", nothing)


def _recognizes(client: Client) -> bool:
    return "data" in client.json_if_served("/api/services") or "services" in client.json_if_served("/api/v3/services")


def _store(client: Client, wanted: Wanted) -> SpanStore:
    return _V1(client) if _searches_by_v1(client) else _V3(client)


BACKEND = Backend(name="jaeger", title="Jaeger", recognizes=_recognizes, pull=partial(pull_spans, _store))
