"""Spans as each backend would hold them, and stand-ins that answer as the backends' documentation says."""

import base64
import gzip
import json
import random
import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tests.support.paper import attributes_of
from tracekit.formats import flat_spans

KINDS = ["Unspecified", "Internal", "Server", "Client", "Producer", "Consumer"]
STATUSES = ["Unset", "Ok", "Error"]


class Held(NamedTuple):
    resource: dict
    scope: str
    span: dict
    start_ns: int
    end_ns: int

    @property
    def service(self):
        return self.resource.get("service.name", "unknown_service")


def read(*paths):
    """Every span in files of OTLP JSON lines."""
    found = []
    for path in map(Path, paths):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            entries = [entry for line in file for entry in json.loads(line)["resourceSpans"]]
        for entry in entries:
            resource = plain(entry["resource"])
            for scoped in entry["scopeSpans"]:
                for span in scoped["spans"]:
                    times_ns = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
                    found.append(Held(resource, scoped["scope"].get("name") or "", span, *times_ns))
    return found


def write(path, spans):
    some = (spans[first : first + 500] for first in range(0, len(spans), 500))
    requests = (flat_spans.request_of(one[:3] for one in batch) for batch in some)
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


def plain(holder):
    return attributes_of({"attributes": holder.get("attributes") or []})


def as_text(attributes):
    """As the Collector's `AsString` writes values."""

    def text(value):
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return {key: text(value) for key, value in attributes.items()}


def by_trace(spans):
    traces = defaultdict(list)
    for one in spans:
        traces[one.span["traceId"]].append(one)
    return traces


def _number(value, names):
    return value if isinstance(value, int) else names.index(value.rpartition("_")[2].title())


def clickhouse_row(one):
    span, status = one.span, one.span.get("status") or {}
    events, links = span.get("events") or [], span.get("links") or []
    return {
        "start_ns": str(one.start_ns),
        "TraceId": span["traceId"],
        "SpanId": span["spanId"],
        "ParentSpanId": span.get("parentSpanId") or "",
        "SpanName": span["name"],
        "SpanKind": KINDS[_number(span.get("kind", 0), KINDS)],
        "ServiceName": one.resource.get("service.name", ""),
        "ResourceAttributes": as_text(one.resource),
        "ScopeName": one.scope,
        "SpanAttributes": as_text(plain(span)),
        "Duration": str((one.end_ns - one.start_ns) % 2**64),
        "StatusCode": STATUSES[_number(status.get("code", 0), STATUSES)],
        "StatusMessage": status.get("message") or "",
        "event_times_ns": [str(event["timeUnixNano"]) for event in events],
        "Events.Name": [event["name"] for event in events],
        "Events.Attributes": [as_text(plain(event)) for event in events],
        "Links.TraceId": [link["traceId"] for link in links],
        "Links.SpanId": [link["spanId"] for link in links],
        "Links.Attributes": [as_text(plain(link)) for link in links],
    }


def _json(document, status=200):
    return status, {"content-type": "application/json"}, json.dumps(document).encode()


def asked(request):
    parts = urlsplit(request.path)
    return parts.path, dict(parse_qsl(parts.query))


def _otlp(spans, change):
    """A resource for each span, which is as valid as any grouping."""
    return [
        {
            "resource": {"attributes": flat_spans.attributes_of(one.resource)},
            "scopeSpans": [{"scope": {"name": one.scope}, "spans": [change(one)]}],
        }
        for one in spans
    ]


def _without_lists(attributes):
    return {key: json.dumps(value) if isinstance(value, list) else value for key, value in attributes.items()}


def _in_microseconds(one):
    """Jaeger cuts the start and the length, not the end."""
    return one.start_ns // 1000, (one.end_ns - one.start_ns) // 1000


class Jaeger:
    """With `version` 3, the search of v1 is gone. `cap` cuts every search short without a word."""

    def __init__(self, spans, version=1, cap=None):
        self.spans, self.traces, self.version, self.cap = spans, by_trace(spans), version, cap

    def __call__(self, request):
        path, query = asked(request)
        services = sorted({one.service for one in self.spans})
        names = {one.span["name"] for one in self.spans if one.service == query.get("service")}
        operations = [{"name": name} for name in sorted(names)]
        trace_id = path.rpartition("/")[2]
        if path == "/api/services":
            return _json({"data": services})
        if self.version == 3:
            if path in ("/api/v3/services", "/api/v3/operations"):
                return _json({"services": services} if path.endswith("services") else {"operations": operations})
            if path.startswith("/api/v3/traces"):
                return self._v3(self._search_v3(query) if trace_id == "traces" else self.traces.keys() & {trace_id})
        elif path == "/api/operations":
            return _json({"data": operations})
        elif path == "/api/traces":
            names = ("service", "operation", "tags", "minDuration", "limit")
            found = self._search(int(query["start"]), int(query["end"]), *map(query.get, names))
            return _json({"data": [self._v1(one) for one in found], "errors": None})
        elif path.startswith("/api/traces/"):
            if trace_id not in self.traces:
                return _json({"data": None, "errors": [{"code": 404, "msg": "trace not found"}]}, 404)
            return _json({"data": [self._v1(trace_id)]})
        if path.startswith("/api/"):
            return 404, {}, b"404 page not found"
        return 200, {"content-type": "text/html"}, b"<!doctype html><title>Jaeger UI</title>"

    def _search_v3(self, query):
        times = (datetime.fromisoformat(query[f"query.startTime{edge}"]) for edge in ("Min", "Max"))
        names = ("serviceName", "operationName", "attributes", "durationMin", "searchDepth")
        return self._search(*(round(at.timestamp() * 1e6) for at in times), *(query.get(f"query.{n}") for n in names))

    def _search(self, since_us, until_us, service, operation, tags, least, limit):
        """The latest first."""
        matches = {
            one.span["traceId"]: one.start_ns
            for one in self.spans
            if since_us <= one.start_ns // 1000 <= until_us
            and one.service == service
            and operation in (None, one.span["name"])
            and json.loads(tags or "{}").items() <= as_text(one.resource).items()
            and one.end_ns - one.start_ns >= int((least or "0s")[:-1]) * 10**9
        }
        return sorted(matches, key=matches.get, reverse=True)[: min(int(limit), self.cap or int(limit))]

    def _v1(self, trace_id):
        def tags(attributes):
            kinds = {bool: "bool", int: "int64", float: "float64", str: "string"}
            return [{"key": k, "type": kinds[type(v)], "value": v} for k, v in _without_lists(attributes).items()]

        def converted(number, one):
            span, ids = one.span, {"traceID": trace_id.removeprefix("0" * 16)}
            parents = [{"refType": "CHILD_OF", **ids, "spanID": p} for p in [span.get("parentSpanId")] if p]
            logs = [
                {"timestamp": int(log["timeUnixNano"]) // 1000, "fields": tags({"event": log["name"], **plain(log)})}
                for log in span.get("events") or ()
            ]
            return {
                **ids,
                **dict(zip(("startTime", "duration"), _in_microseconds(one), strict=True)),
                **{"spanID": span["spanId"], "operationName": span["name"], "references": parents, "logs": logs},
                **{"tags": tags(plain(span)), "processID": f"p{number}"},
            }

        spans = list(enumerate(self.traces[trace_id]))
        processes = {f"p{number}": {"serviceName": one.service, "tags": tags(one.resource)} for number, one in spans}
        return {"traceID": trace_id, "spans": [converted(*pair) for pair in spans], "processes": processes}

    def _v3(self, ids):
        def converted(one):
            start_us, length_us = _in_microseconds(one)
            times = {"startTimeUnixNano": f"{start_us}000", "endTimeUnixNano": f"{start_us + length_us}000"}
            return one.span | times | {"attributes": flat_spans.attributes_of(_without_lists(plain(one.span)))}

        if not ids:
            return _json({"error": {"httpCode": 404, "message": "No traces found"}}, 404)
        spans = (
            one._replace(resource={"service.name": one.service} | one.resource) for i in ids for one in self.traces[i]
        )
        return _json({"result": {"resourceSpans": _otlp(spans, converted)}})


class Tempo:
    """A search gives any traces that overlap it. It refuses a limit over `most`, or silently keeps to `cap`."""

    _CONDITION = re.compile(r'([\w.-]+) (=~?) ("(?:[^"\\]|\\.)*"|[\w.-]+)( \|\| |\) && \(|\) \}$)')

    def __init__(self, spans, has_v2=True, most=None, cap=None, too_large=()):
        self.traces, self.has_v2, self.most, self.cap, self.too_large = by_trace(spans), has_v2, most, cap, too_large

    def __call__(self, request):
        path, query = asked(request)
        place, _, trace_id = path.rpartition("/")
        if path == "/api/echo":
            return 200, {}, b"echo"
        if path == "/api/search":
            return self._search(query["q"], int(query["start"]), int(query["end"]), int(query["limit"]))
        if place == "/api/v2/traces" and self.has_v2:
            spans = self.traces.get(trace_id, [])
            cut = {"status": "PARTIAL", "message": "over the size limit"} if trace_id in self.too_large else {}
            return _json({"trace": {"resourceSpans": _otlp(spans[: 1 if cut else None], self._encoded)}, **cut})
        if place == "/api/traces" and trace_id in self.traces:
            return _json({"batches": _otlp(self.traces[trace_id], self._encoded)})
        return 404, {}, b"404 page not found"

    def _search(self, traceql, start_s, end_s, limit):
        if not 0 < start_s < end_s:
            return 400, {}, b"http parameter start must be before end"
        if limit > (self.most or limit):
            return 400, {}, f"limit {limit} exceeds max limit {self.most}".encode()
        groups = self._parsed(traceql)
        found = [
            {"traceID": trace_id.lstrip("0"), "startTimeUnixNano": str(start_ns)}
            for trace_id, spans in self.traces.items()
            if (start_ns := min(one.start_ns for one in spans)) <= end_s * 10**9
            and max(one.end_ns for one in spans) >= start_s * 10**9
            and any(all(any(self._holds(one, *choice) for choice in group) for group in groups) for one in spans)
        ]
        random.Random(start_s).shuffle(found)
        return _json(
            {"traces": found[: min(limit, self.cap or limit)], "metrics": {"completedJobs": 1, "totalJobs": 1}}
        )

    def _parsed(self, traceql):
        groups, at = [[]], len("{ (")
        while at < len(traceql):
            found = self._CONDITION.match(traceql, at)
            groups[-1].append((found[1], found[2], json.loads(found[3])))
            groups += [[]] * ("&&" in found[4])
            at = found.end()
        return groups

    @staticmethod
    def _holds(one, name, operator, literal):
        value = one.span["name"] if name == "name" else one.resource.get(name.removeprefix("resource."))
        return re.fullmatch(literal, value) if operator == "=~" else value == literal

    @staticmethod
    def _encoded(one):
        def ids(holder):
            keys = (key for key in ("traceId", "spanId", "parentSpanId") if holder.get(key))
            return holder | {key: base64.b64encode(bytes.fromhex(holder[key])).decode() for key in keys}

        kind = f"SPAN_KIND_{KINDS[_number(one.span.get('kind', 0), KINDS)].upper()}"
        return ids(one.span) | {"kind": kind, "links": [ids(link) for link in one.span.get("links") or ()]}
