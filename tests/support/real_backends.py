"""A real Jaeger and ClickHouse's real engine, on loopback, and how spans get into each."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import requests

from tests.support.backends import as_text, clickhouse_row, plain
from tests.support.servers import free_port
from tests.support.waiting import wait_until

_TEXTS = "Map(LowCardinality(String), String)"
# The columns, types, indexes and order that the Collector's exporter gives its table.
_TABLE = f"""
    CREATE TABLE {{}} (
        Timestamp DateTime64(9), TraceId String, SpanId String, ParentSpanId String, TraceState String,
        SpanName LowCardinality(String), SpanKind LowCardinality(String), ServiceName LowCardinality(String),
        ResourceAttributes {_TEXTS}, ScopeName String, ScopeVersion String, SpanAttributes {_TEXTS},
        Duration UInt64, StatusCode LowCardinality(String), StatusMessage String,
        Events Nested (Timestamp DateTime64(9), Name LowCardinality(String), Attributes {_TEXTS}),
        Links Nested (TraceId String, SpanId String, TraceState String, Attributes {_TEXTS}),
        INDEX ids TraceId TYPE bloom_filter(0.001) GRANULARITY 1,
        INDEX resource_keys mapKeys(ResourceAttributes) TYPE bloom_filter(0.01) GRANULARITY 1,
        INDEX resource_values mapValues(ResourceAttributes) TYPE bloom_filter(0.01) GRANULARITY 1,
        INDEX span_keys mapKeys(SpanAttributes) TYPE bloom_filter(0.01) GRANULARITY 1,
        INDEX span_values mapValues(SpanAttributes) TYPE bloom_filter(0.01) GRANULARITY 1,
        INDEX durations Duration TYPE minmax GRANULARITY 1
    ) ENGINE = MergeTree PARTITION BY toDate(Timestamp) ORDER BY (ServiceName, SpanName, toDateTime(Timestamp))
"""
_JAEGER_PORTS = (
    *("admin.http.host-port", "collector.grpc-server.host-port", "collector.http-server.host-port"),
    *("collector.zipkin.host-port", "http-server.host-port", "query.grpc-server.host-port"),
    *("query.http-server.host-port", "processor.jaeger-binary.server-host-port"),
    *("processor.jaeger-compact.server-host-port", "processor.zipkin-compact.server-host-port"),
)
_SPANS_AT_ONCE = 5000


@contextmanager
def _running(command, *urls, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **quiet) as process:

        def is_up():
            assert process.poll() is None
            with suppress(requests.ConnectionError):
                return all(requests.get(url).status_code for url in urls)

        try:
            wait_until(is_up)
            yield
        finally:
            process.kill()


@contextmanager
def jaeger_holding(program, spans):
    """Yields the query API's URL. This Jaeger is older than its OTLP receiver, so the spans go as Zipkin's."""
    ports = set()
    while len(ports) < len(_JAEGER_PORTS):
        ports.add(free_port())
    at = {flag: f"127.0.0.1:{port}" for flag, port in zip(_JAEGER_PORTS, ports, strict=True)}
    at["reporter.grpc.host-port"] = at["collector.grpc-server.host-port"]
    command = [program, *(f"--{flag}={address}" for flag, address in at.items()), "--collector.queue-size=100000"]
    url, zipkin, admin = (
        f"http://{at[f'{name}.host-port']}" for name in ("query.http-server", "collector.zipkin", "admin.http")
    )

    def has_saved(number):
        lines = requests.get(f"{admin}/metrics").text.splitlines()
        counts = (line.split()[-1] for line in lines if line.startswith("jaeger_spans_saved_by_svc"))
        return sum(map(float, counts)) >= number

    with _running(command, url, zipkin, JAEGER_DISABLED="true"):  # Or it would send traces of its own.
        for first in range(0, len(spans), _SPANS_AT_ONCE):
            some = spans[first : first + _SPANS_AT_ONCE]
            requests.post(f"{zipkin}/api/v2/spans", json=[_zipkin(one) for one in some]).raise_for_status()
            wait_until(partial(has_saved, first + len(some)))
        yield url


def _zipkin(one):
    span = one.span
    notes = [
        # Jaeger makes a log's fields of an annotation that is a JSON object.
        {
            "timestamp": int(log["timeUnixNano"]) // 1000,
            "value": json.dumps({"event": log["name"], **as_text(plain(log))}),
        }
        for log in span.get("events") or ()
    ]
    return {
        **{"traceId": span["traceId"], "id": span["spanId"], "name": span["name"], "annotations": notes},
        **({"parentId": span["parentSpanId"]} if span.get("parentSpanId") else {}),
        **{"timestamp": one.start_ns // 1000, "duration": (one.end_ns - one.start_ns) // 1000},
        **{"localEndpoint": {"serviceName": one.service}, "tags": as_text(one.resource | plain(span))},
    }


@contextmanager
def clickhouse(python, folder):
    """Yields its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with _running([python, Path(__file__).with_name("clickhouse_server.py"), str(port), folder], url):
        yield url


def execute(url, query):
    response = requests.post(url, query.encode())
    assert response.ok, response.text


def fill_table(url, table, spans):
    def seconds(ns):
        return f"{ns[:-9]}.{ns[-9:]}"

    def row(one):
        found = clickhouse_row(one)
        found["Timestamp"] = seconds(found.pop("start_ns"))
        found["Events.Timestamp"] = list(map(seconds, found.pop("event_times_ns")))
        return json.dumps(found | {"Links.TraceState": [""] * len(found["Links.SpanId"])})

    execute(url, f"DROP TABLE IF EXISTS {table}")
    execute(url, _TABLE.format(table))
    for first in range(0, len(spans), _SPANS_AT_ONCE):
        execute(url, f"INSERT INTO {table} FORMAT JSONEachRow\n" + "\n".join(map(row, spans[first:][:_SPANS_AT_ONCE])))
