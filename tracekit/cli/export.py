"""`tracekit export`: spans to other tools."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import tracekit
from instrumented_engine.telemetry.otlp_settings import OtlpSettings, parse_headers
from tracekit.cli.engine_options import option
from tracekit.cli.options import SELECTION, AsJson, Headers, TracePath
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_json, warn
from tracekit.errors import TracekitError
from tracekit.present.numbers import count
from tracekit.store.database import Connection
from tracekit.store.files import is_trace
from tracekit.store.progress import working
from tracekit.trace import connection, only_request
from tracekit.transport.export.files import FORMATS_BY_ENDING, TABLES, write_perfetto, write_table


@with_selection
def export(
    trace: TracePath,
    selection: Selection,
    request_id: Annotated[str | None, option(SELECTION, "Only this request, as `requests` takes it.", "--id")] = None,
    out: Annotated[
        Path | None,
        option("To a file", ".jsonl or .jsonl.gz for spans, .json for Perfetto, .parquet or .csv.", metavar="FILE"),
    ] = None,
    table: Annotated[str | None, option("To a file", f"{', '.join(TABLES)}. Default: requests.")] = None,
    endpoint: Annotated[
        str | None, option("To a backend", "Default: OTEL_EXPORTER_OTLP_ENDPOINT.", metavar="URL")
    ] = None,
    protocol: Annotated[str | None, option("To a backend", "http/protobuf, or grpc (default on port 4317).")] = None,
    header: Headers = None,
    expand: Annotated[
        bool, option("Spans", "Add each request's prefill_chunk and decode_step spans.", "--expand")
    ] = False,
    ledger: Annotated[bool, option("Spans", "Put each request's phases on its span.", "--ledger")] = False,
    shift_to_now: Annotated[bool, option("Spans", "Make the run end now.", "--shift-to-now")] = False,
    retry_s: Annotated[float, option("To a backend", "How long to keep trying each batch.", min=0)] = 30,
    as_json: AsJson = False,
) -> None:
    """Send a run to an OTLP backend, or write it as spans, for Perfetto or as a table."""

    def open_trace() -> tracekit.Trace:
        selected = selection.open(trace)
        return selected if request_id is None else only_request(selected, request_id)

    narrowing = [*selection.narrowing_flags, *["--id"] * (request_id is not None)]
    options = {"with_ledger": ledger, "shift_to_now": shift_to_now, "expand": expand, "only_selected": bool(narrowing)}
    if narrowing and table == "spans":
        raise TracekitError(f"the table spans is exported a whole run at a time: for {narrowing[0]}, write a .jsonl")
    if out is not None:
        if endpoint or protocol or header:
            raise TracekitError("--out writes a file; --endpoint, --protocol and --header are for a backend")
        result, words = _to_file(open_trace, out, table, options)
    else:
        if table or not (endpoint or OtlpSettings.from_environment()):
            raise TracekitError("give --out FILE, or a backend with --endpoint or OTEL_EXPORTER_OTLP_ENDPOINT")
        settings = OtlpSettings.resolve(endpoint, protocol, parse_headers(header or []))
        result = _to_backend(connection(open_trace(), with_spans=True), settings, retry_s, options)
        words = f"{settings.name} took {count(result['accepted_spans'], 'span')}."
    show_json(result) if as_json else say(words)
    if result.get("rejected_spans"):
        raise TracekitError(f"the backend rejected {count(result['rejected_spans'], 'span')}: {result['messages'][0]}")


def _to_file(
    open_trace: Callable[[], tracekit.Trace], out: Path, table: str | None, options: dict[str, bool]
) -> tuple[dict[str, Any], str]:
    is_spans = out.name.lower().endswith((".jsonl", ".jsonl.gz"))
    file_format = "spans" if is_spans else FORMATS_BY_ENDING.get(out.suffix.lower())
    if file_format is None:
        raise TracekitError(
            f"--out must end in .jsonl, .jsonl.gz, .json (for Perfetto), .parquet or .csv, and {out.name} does not"
        )
    if file_format in ("perfetto", "spans") and table:
        raise TracekitError("--table is for .parquet and .csv")
    if not is_spans and (options["expand"] or options["shift_to_now"]):
        raise TracekitError("--expand and --shift-to-now are for a backend or a .jsonl file")
    if out.is_file() and is_trace(out):
        raise TracekitError(f"{out} holds spans, and would be overwritten")
    db = connection(open_trace(), with_spans=is_spans or table == "spans")
    if is_spans:
        from tracekit.transport.export.otlp import SpanOptions, write_spans  # It is slow to import.

        num_spans = write_spans(db, SpanOptions(**options), out)
        return {"file": str(out), "spans": num_spans}, f"Wrote {count(num_spans, 'span')} to {out}."
    if file_format == "perfetto":
        events = write_perfetto(db, out)
        return {"file": str(out), "events": events}, f"Wrote {count(events, 'event')} to {out}. Open it in Perfetto."
    num_rows = write_table(db, table or "requests", out, file_format)
    return {"file": str(out), "rows": num_rows}, f"Wrote {count(num_rows, 'row')} to {out}."


@working("Sending spans")
def _to_backend(db: Connection, settings: OtlpSettings, retry_s: float, options: dict[str, bool]) -> dict[str, Any]:
    from instrumented_engine.telemetry.otlp_client import MAX_REQUEST_BYTES, connect  # These are slow to import.
    from instrumented_engine.telemetry.retries import Refused, Unavailable, with_retries
    from tracekit.transport.export.otlp import SpanOptions, export_requests

    client, accepted, rejected = connect(settings), 0, 0
    messages: dict[str, None] = {}
    for num_spans, request in export_requests(db, SpanOptions(**options), MAX_REQUEST_BYTES):
        try:
            receipt = with_retries(partial(client.send, request), retry_s)
        except (Refused, Unavailable) as error:
            so_far = f", after taking {count(accepted, 'span')}" if accepted else ""
            raise TracekitError(f"{settings.name} failed with {error}{so_far}") from error
        accepted, rejected = accepted + num_spans - receipt.rejected_spans, rejected + receipt.rejected_spans
        if receipt.message or receipt.rejected_spans:
            messages[receipt.message or "it gave no reason"] = None
    for message in () if rejected else messages:
        warn(f"warning: the backend says: {message}")
    return {"endpoint": settings.name, "accepted_spans": accepted, "rejected_spans": rejected, "messages": [*messages]}
