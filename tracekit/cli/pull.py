"""`tracekit pull`: a window from a backend, as a file."""

import re
import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.engine_options import option
from tracekit.cli.options import AsJson
from tracekit.cli.terminal import say, show_command, show_json, warn
from tracekit.errors import TracekitError
from tracekit.ledger.scope import spellings
from tracekit.present.clock import clock_range
from tracekit.present.numbers import count

_WHAT, _BACKEND = "What to pull", "Backend"


def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="The backend's query API, such as http://127.0.0.1:16686.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write. A name ending in .gz compresses it.")],
    since: Annotated[
        str | None, option(_WHAT, "15m (before now), 14:02:10, ISO 8601 or epoch seconds.", metavar="TIME")
    ] = None,
    until: Annotated[str | None, option(_WHAT, "Default: now.", metavar="TIME")] = None,
    trace_id: Annotated[
        str | None,
        option(_WHAT, "In place of a window: this request, and the steps around it.", "--trace-id", "--id"),
    ] = None,
    service: Annotated[list[str] | None, option(_WHAT, "Only this service.name. Repeatable.", metavar="NAME")] = None,
    resource: Annotated[
        list[str] | None,
        option(_WHAT, "Only from processes with this attribute, such as k8s.pod.name=llm-0.", metavar="NAME=VALUE"),
    ] = None,
    backend: Annotated[
        str | None, option(_BACKEND, "jaeger, tempo, clickhouse or prometheus. Default: ask it.", metavar="NAME")
    ] = None,
    table: Annotated[str | None, option(_BACKEND, "ClickHouse's TABLE or DATABASE.TABLE: otel_traces.")] = None,
    retry_s: Annotated[float, option(_BACKEND, "How long to keep trying each request.", min=0)] = 30,
    as_json: AsJson = False,
) -> None:
    """Fetch a window or one request from Jaeger, Tempo, ClickHouse or Prometheus, as a file to diagnose.

    Credentials come from TRACEKIT_PULL_TOKEN, from TRACEKIT_PULL_USER and _PASSWORD, or from TRACEKIT_PULL_HEADERS.
    """
    from tracekit.transport.pull import backend_at  # These are slow to import.
    from tracekit.transport.pull.backend import Wanted
    from tracekit.transport.pull.client import Client
    from tracekit.transport.pull.window import window_of

    if since is None and trace_id is None:
        raise TracekitError("give --since, such as --since 15m, or --trace-id")
    if trace_id is not None and (since or until):
        warn("warning: --since and --until are not used with --trace-id, whose request has its own time")
    wanted = Wanted(
        window=None if since is None or trace_id is not None else window_of(since, until),
        trace_id=None if trace_id is None else _trace_id(trace_id),
        services=tuple(dict.fromkeys(service or ())),
        resource=_resource(resource or []),
        table=table,
    )
    with closing(Client(url, retry_s)) as client:
        found = backend_at(client, backend)
        if table is not None and found.name != "clickhouse":
            raise TracekitError(f"--table is for ClickHouse, and {client.name} is {found.title}")
        pulled = found.pull(client, wanted, out)
    for shortfall in pulled.shortfalls:
        warn(f"warning: {out} is not whole. {shortfall}")
    if as_json:
        facts = {"backend": found.name, **pulled.window._asdict(), "is_whole": not pulled.shortfalls}
        show_json({"file": str(out), f"{pulled.noun}s": pulled.number, **facts, "shortfalls": pulled.shortfalls})
        return
    period = clock_range(*pulled.window, with_date=True)
    say(f"Wrote {count(pulled.number, pulled.noun)} from {found.title} to {out}, for {period}. Next:")
    show_command(f"tracekit diagnose {shlex.quote(str(out))}")


def _trace_id(text: str) -> str:
    """Tempo shows an id without any of its leading zeros."""
    if not re.fullmatch("[0-9a-f]{1,32}", digits := spellings(text)[1]):
        raise TracekitError(f"--trace-id takes up to 32 hex digits, or a traceparent, not {text!r}")
    return digits.zfill(32)


def _resource(pairs: list[str]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        if not (name.strip() and text):
            raise TracekitError(f"--resource takes NAME=VALUE, such as k8s.pod.name=llm-0, not {pair!r}")
        found[name.strip()] = (*found.get(name.strip(), ()), text)
    return found
