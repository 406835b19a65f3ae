"""The same OTLP JSON lines, as other tools would have saved them."""

import base64
import gzip
import json
import random
import re

import pyarrow as pa
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from tests.support.paper import attributes_of
from tracekit.formats.otlp import request_from_json

_METRICS = MetricsData(
    resource_metrics=[
        {"scope_metrics": [{"metrics": [{"name": "load", "gauge": {"data_points": [{"as_double": -1.5}]}}]}]}
    ]
)
_LOGS = LogsData(
    resource_logs=[{"scope_logs": [{"log_records": [{"time_unix_nano": 5, "body": {"string_value": "hi"}}]}]}]
)
_STRANGER = b'{"resourceSpans":[{"scopeSpans":[{"spans":[{"name":"GET /","traceId":"","spanId":""}]}]}]}\n'


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def _framed(messages):
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def _protobufs(lines):
    return [request_from_json(line).SerializeToString() for line in lines]


def _protobuf_json(lines, **options):
    return [MessageToJson(request_from_json(line), **options) for line in lines]


def _merged(documents, key="resourceSpans"):
    return {key: [entry for document in documents for entry in json.loads(document)["resourceSpans"]]}


def _flat(lines):
    for entry in _merged(lines)["resourceSpans"]:
        for span in entry["scopeSpans"][0]["spans"]:
            start_ns, end_ns = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
            yield attributes_of(entry["resource"]), span, attributes_of(span), start_ns, end_ns


def _jaeger(lines):
    def tags(attributes):
        kinds = {bool: "bool", int: "int64", float: "float64"}
        return [
            {"key": key, "type": kinds.get(type(v), "string"), "value": json.dumps(v) if isinstance(v, list) else v}
            for key, v in attributes.items()
        ]

    traces = {}
    for resource, span, attributes, start_ns, end_ns in _flat(lines):
        trace_id = span["traceId"].removeprefix("0" * 16)
        process = {"serviceName": "engine", "tags": tags(resource)}
        parents = [span["parentSpanId"]] if "parentSpanId" in span else []
        traces.setdefault(trace_id, {"traceID": trace_id, "spans": [], "processes": {"p1": process}})["spans"].append(
            {"traceID": trace_id, "spanID": span["spanId"], "operationName": span["name"], "processID": "p1"}
            | {"references": [{"refType": "CHILD_OF", "traceID": trace_id, "spanID": p} for p in parents] or None}
            | {"startTime": start_ns // 1000, "duration": end_ns // 1000 - start_ns // 1000, "tags": tags(attributes)}
        )
    return json.dumps({"data": list(traces.values()), "errors": None}).encode()


def _zipkin(lines):
    spans = [
        {"traceId": span["traceId"], "id": span["spanId"], "parentId": span.get("parentSpanId"), "name": span["name"]}
        | {"timestamp": start_ns // 1000, "duration": end_ns // 1000 - start_ns // 1000}
        | {"localEndpoint": {"serviceName": "engine"}}
        | {"tags": {k: v if isinstance(v, str) else json.dumps(v) for k, v in (resource | attributes).items()}}
        for resource, span, attributes, start_ns, end_ns in _flat(lines)
    ]
    return json.dumps([spans[:3], spans[3:]], indent=1).encode()


def _console(lines):
    def context(span, key):
        return SpanContext(int(span["traceId"], 16), int(span[key], 16), False) if key in span else None

    return "".join(
        ReadableSpan(
            *(span["name"], context(span, "spanId"), context(span, "parentSpanId"), Resource(resource), attributes),
            start_time=start_ns,
            end_time=end_ns,
        ).to_json()
        + "\n"
        for resource, span, attributes, start_ns, end_ns in _flat(lines)
    ).encode()


def _ids(lines, change):
    return re.sub(rb'(?<=Id":")\w+', lambda found: change(found[0]), b"".join(lines))


EXACT = {
    "pretty document": lambda lines: json.dumps(_merged(lines), indent=2).encode(),
    "array": lambda lines: b"[" + b",".join(lines) + b"]",
    "documents back to back": lambda lines: "".join(_protobuf_json(lines)).encode(),
    "snake case": lambda lines: "\n".join(
        _protobuf_json(lines, indent=None, preserving_proto_field_name=True)
    ).encode(),
    "upper-case ids": lambda lines: _ids(lines, bytes.upper),
    "base64 ids": lambda lines: _ids(lines, lambda digits: base64.b64encode(bytes.fromhex(digits.decode()))),
    "integers as numbers": lambda lines: re.sub(rb'(Nano|intValue)":"(\d+)"', rb'\1":\2', b"".join(lines)),
    "before 1.0": lambda lines: b"".join(lines).replace(b"scopeSpans", b"instrumentationLibrarySpans"),
    "shuffled and repeated": lambda lines: b"".join(random.Random(0).sample(lines * 2, 2 * len(lines))),
    "among others": lambda lines: (
        b'{"resourceLogs":[]}\n' + _STRANGER + b"\n\n".join(lines) + b'{"resource_metrics":[]}'
    ),
    "PowerShell": lambda lines: b"".join(lines).decode().replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, no mark": lambda lines: b"".join(lines).decode().encode("utf-16-le"),
    "UTF-16, gzipped": lambda lines: gzip.compress(b"".join(lines).decode().encode("utf-16")),
    "byte-order marks": lambda lines: b"".join(b"\xef\xbb\xbf" + line for line in lines),
    "zstd": lambda lines: zstd(b"".join(lines)),
    "bare protobuf": lambda lines: b"".join(_protobufs(lines)),
    "prefixed protobuf": lambda lines: _framed(_protobufs(lines)),
    "prefixed, among others": lambda lines: _framed(
        [_METRICS.SerializeToString(), *_protobufs(lines), _LOGS.SerializeToString()]
    ),
    "Collector zstd protobuf": lambda lines: _framed(map(zstd, _protobufs(lines))),
    "Collector zstd JSON": lambda lines: _framed(map(zstd, lines)),
    "Collector native zstd": lambda lines: zstd(_framed(_protobufs(lines))),
    "Jaeger v3": lambda lines: json.dumps({"result": _merged(lines)}).encode(),
    "Tempo": lambda lines: json.dumps(_merged(_protobuf_json(lines), "batches")).encode(),
    "Tempo v2": lambda lines: json.dumps({"trace": _merged(_protobuf_json(lines)), "metrics": {}}).encode(),
}
TO_THE_MICROSECOND = {"Jaeger v1": _jaeger, "Zipkin": _zipkin, "console": _console}
ALL = EXACT | TO_THE_MICROSECOND
