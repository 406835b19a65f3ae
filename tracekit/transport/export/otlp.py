"""A run's spans as OTLP export requests, for a backend or a span file."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span

from instrumented_engine.telemetry.appending import packed_for
from instrumented_engine.telemetry.otlp_values import PROTOBUF_NAMES, ValueEncoder
from tracekit.errors import TracekitError
from tracekit.formats.otlp import json_line
from tracekit.store.database import Connection, rows, run_script, value
from tracekit.store.progress import working
from tracekit.transport.export.files import replacing

_ROWS_PER_FETCH = 2000
_LINE_BYTES = 2**18  # As protobuf.
_FRAMING_BYTES = 16  # A field's tag and length, with room to spare.
# In the store's JSON, bytes and nested values are already in OTLP's own form.
_VALUES = ValueEncoder(PROTOBUF_NAMES, lambda item: ParseDict(item or {}, AnyValue(), ignore_unknown_fields=True))


class SpanOptions(NamedTuple):
    with_ledger: bool = False
    shift_to_now: bool = False
    expand: bool = False
    """Whether to add the selected requests' `prefill_chunk` and `decode_step` spans."""
    only_selected: bool = False


def export_requests(db: Connection, options: SpanOptions, max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Each with its number of spans. A trace's spans stay together, parents first, as backends like them."""
    for batch in _batches(db, options, max_bytes):
        yield batch.num_spans, batch.request.SerializeToString()


@working("Writing spans")
def write_spans(db: Connection, options: SpanOptions, path: Path) -> int:
    """As OTLP JSON lines. Returns their number."""
    num_spans = 0
    with replacing(path) as draft, draft.open("wb") as file:
        for batch in _batches(db, options, _LINE_BYTES):
            for entry in batch.request.resource_spans:
                (scoped,) = entry.scope_spans
                file.write(packed_for(path.name.lower(), json_line(entry, scoped, scoped.spans)))
            num_spans += batch.num_spans
    return num_spans


def _batches(db: Connection, options: SpanOptions, max_bytes: int) -> Iterator["_Batch"]:
    if options.expand and not value(db, "SELECT count(*) FROM (FROM _all_steps LIMIT 1)"):
        raise TracekitError(
            "--expand needs engine_step spans, as our engine and the vLLM plug-in write: this run has none"
        )
    if options.only_selected and not value(db, "SELECT count(*) FROM _picked"):
        raise TracekitError("no request is selected, so there is nothing to export")
    for script, is_needed in {
        "spans": True,
        "selected_spans": options.only_selected,
        "token_spans": options.expand,
    }.items():
        if is_needed:
            run_script(db, __package__, script)
    shift_ns = time.time_ns() - value(db, "SELECT max(end_ns) FROM _exported_spans") if options.shift_to_now else 0
    resources = {found["resource_id"]: _attributes(found["attributes"]) for found in rows(db, "FROM store.resources")}
    batch = _Batch(resources)
    for found in _span_rows(db, options):
        span = _span(found, shift_ns)
        if batch.num_spans and batch.num_bytes + batch.cost_of(found, span) > max_bytes:
            yield batch
            batch = _Batch(resources)
        batch.add(found, span)
    yield batch


class _Batch:
    def __init__(self, resources: Mapping[int, list[KeyValue]]) -> None:
        self.request = ExportTraceServiceRequest()
        self.num_spans = self.num_bytes = 0
        self._resources = resources
        self._scopes: dict[tuple[int, str | None], ScopeSpans] = {}

    def cost_of(self, found: dict[str, Any], span: Span) -> int:
        parts: list[Any] = [span]
        is_new = (found["resource_id"], found["scope"]) not in self._scopes
        if is_new:
            parts += [*self._resources[found["resource_id"]], KeyValue(key=found["scope"])]
        return sum(part.ByteSize() + _FRAMING_BYTES for part in parts)

    def add(self, found: dict[str, Any], span: Span) -> None:
        self.num_spans, self.num_bytes = self.num_spans + 1, self.num_bytes + self.cost_of(found, span)
        group = found["resource_id"], found["scope"]
        if group not in self._scopes:
            entry = self.request.resource_spans.add(resource={"attributes": self._resources[found["resource_id"]]})
            self._scopes[group] = entry.scope_spans.add(scope={"name": found["scope"]})
        self._scopes[group].spans.append(span)


def _span_rows(db: Connection, options: SpanOptions) -> Iterator[dict[str, Any]]:
    spans = "(FROM _exported_spans UNION ALL BY NAME FROM _token_spans)" if options.expand else "_exported_spans"
    result = db.execute(
        f"""
        SELECT * EXCLUDE ledger
            REPLACE (if(? AND ledger IS NOT NULL, map_concat(attributes, ledger), attributes) AS attributes)
        FROM {spans} LEFT JOIN _ledger_attributes USING (trace_id, span_id)
        ORDER BY trace_id, start_ns, end_ns DESC
        """,
        [options.with_ledger],
    )
    names = [column[0] for column in result.description]
    while found := result.fetchmany(_ROWS_PER_FETCH):
        yield from (dict(zip(names, values, strict=True)) for values in found)


def _span(found: dict[str, Any], shift_ns: int) -> Span:
    def time_of(ns: int | None) -> int:
        return max((ns or 0) + shift_ns, 0)

    span = Span(
        trace_id=_id(found["trace_id"]),
        span_id=_id(found["span_id"]),
        parent_span_id=_id(found["parent_span_id"]),
        name=found["name"],
        kind=found["kind"],
        start_time_unix_nano=time_of(found["start_ns"]),
        end_time_unix_nano=time_of(found["end_ns"]),
        attributes=_attributes(found["attributes"]),
    )
    for event in found["events"] or ():
        span.events.add(
            time_unix_nano=time_of(event["time_ns"]), name=event["name"], attributes=_attributes(event["attributes"])
        )
    for link in found["links"] or ():
        span.links.add(
            trace_id=_id(link["trace_id"]), span_id=_id(link["span_id"]), attributes=_attributes(link["attributes"])
        )
    if found["status_code"]:
        span.status.code, span.status.message = found["status_code"], found["status_message"] or ""
    return span


def _id(digits: str | None) -> bytes:
    try:
        return bytes.fromhex(digits or "")
    except ValueError:  # Only a span's own ids are checked when it is read.
        return b""


def _attributes(attributes: Mapping[str, str | None]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_VALUES.value(json.loads(text or "null"))) for key, text in attributes.items()]
