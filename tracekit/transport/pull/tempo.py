"""Grafana Tempo's HTTP API: a TraceQL search for ids, and then each trace by its id."""

import json
import re
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

from tracekit.errors import TracekitError
from tracekit.transport.pull.backend import Backend, Wanted
from tracekit.transport.pull.client import Client, Refusal
from tracekit.transport.pull.searching import Found, Searcher
from tracekit.transport.pull.spans import SpanStore, pull_spans
from tracekit.transport.pull.traces import REQUEST_NAMES, SGLANG_ROOT, TIMELINE_NAMES, Trace, traces_in
from tracekit.transport.pull.window import SECOND_NS, Window

_LIMIT = 1000
_AT_ONCE = 8
_OVER_LIMIT = re.compile(rb"exceeds max limit (\d+)")
_BARE_NAME = re.compile(r"[\w.-]+", re.ASCII)
_NUMBER_OR_FLAG = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?|true|false", re.ASCII)


class _Tempo(SpanStore):
    """It finds the traces that overlap a window of whole seconds, so those that were already open too."""

    def __init__(self, client: Client, wanted: Wanted) -> None:
        super().__init__(client, Searcher(_LIMIT, SECOND_NS))
        self._most: int | None = None
        self._paths = ["/api/v2/traces/", "/api/traces/"]

    def trace(self, trace_id: str) -> Trace:
        """Only the newer API says when a trace is over the size limit."""
        for path in (paths := self._paths):
            try:
                answer = self.client.json(path + trace_id)
            except Refusal as refusal:
                if refusal.status != 404:
                    raise
                continue
            if len(paths) > 1:
                self._paths = [path]
            if str(answer.get("status")).upper() == "PARTIAL":
                self.partial_ids.add(trace_id)
            spans = answer.get("trace") if "v2" in path else answer
            return traces_in(spans or {}).get(trace_id, [])
        return []

    def traces(self, window: Window, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        found = dict(self.searcher.all_in(window, partial(self._search, _traceql(wanted))))
        ids = (trace_id for trace_id in sorted(found, key=found.__getitem__) if trace_id not in known_ids)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            while some := list(islice(ids, 4 * _AT_ONCE)):
                for trace_id, trace in zip(some, pool.map(self.trace, some), strict=True):
                    if not trace:
                        self.partial_ids.add(trace_id)
                    yield trace

    def _search(self, query: str, window: Window, limit: int) -> Found[int]:
        """The traces' starts."""
        limit = min(limit, self._most or limit)
        times = {"start": window.since_ns // SECOND_NS, "end": window.until_ns // SECOND_NS}
        try:
            answer = self.client.json("/api/search", {"q": query, **times, "limit": limit, "spss": 1})
        except Refusal as refusal:
            if not (over := _OVER_LIMIT.search(refusal.content)) or not 0 < int(over[1]) < limit:
                raise
            self._most = int(over[1])
            return self._search(query, window, limit)
        starts_ns = {
            one["traceID"].zfill(32): int(one.get("startTimeUnixNano", 0)) for one in answer.get("traces") or ()
        }
        is_cut = len(starts_ns) >= limit or _left_jobs_undone(answer.get("metrics") or {})
        return Found(starts_ns, list(starts_ns.values()), is_cut)


def _left_jobs_undone(metrics: dict[str, Any]) -> bool:
    return "completedJobs" in metrics and int(metrics["completedJobs"]) < int(metrics.get("totalJobs", 0))


def _traceql(wanted: Wanted) -> str:
    names = [f"name = {_string(name)}" for name in (*REQUEST_NAMES, *TIMELINE_NAMES)]
    conditions = [[*names, f'name =~ ".*{SGLANG_ROOT}.*"']]
    if wanted.services:
        conditions.append([f"resource.service.name = {_string(service)}" for service in wanted.services])
    for name, values in wanted.resource.items():
        if not _BARE_NAME.fullmatch(name):
            raise TracekitError(f"for Tempo, the name in --resource is letters, digits, . _ and -, not {name!r}")
        # Tempo keeps types, and a user's text does not say which is meant.
        literals = [*map(_string, values), *filter(_NUMBER_OR_FLAG.fullmatch, values)]
        conditions.append([f"resource.{name} = {literal}" for literal in literals])
    return "{ " + " && ".join(f"({' || '.join(choices)})" for choices in conditions) + " }"


def _string(text: str) -> str:
    """TraceQL's strings are Go's, which take JSON's escapes."""
    return json.dumps(text, ensure_ascii=False)


def _recognizes(client: Client) -> bool:
    try:
        return client.read("/api/echo").strip() == b"echo"
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        return "tagNames" in client.json_if_served("/api/search/tags")


BACKEND = Backend(name="tempo", title="Tempo", recognizes=_recognizes, pull=partial(pull_spans, _Tempo))
