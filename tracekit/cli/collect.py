"""`tracekit collect`: spans from other tools."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from instrumented_engine.rotation import Rotation
from tracekit.cli import engine_options as flags
from tracekit.cli.engine_options import option
from tracekit.cli.options import Host
from tracekit.cli.terminal import say, show_command, warn
from tracekit.errors import TracekitError
from tracekit.lake.place import Lake, without_secrets
from tracekit.lake.tasks import runner_for
from tracekit.present.numbers import count
from tracekit.transport import listening

_LAKE = "To a lake"


def collect(
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Added to, and readable while it fills.")] = None,
    lake: Annotated[str | None, option(_LAKE, "In place of --out: a folder or fsspec URL.", metavar="PLACE")] = None,
    spool: Annotated[
        Path | None, option(_LAKE, "Where spans wait for it. Default: in your state folder.", metavar="FOLDER")
    ] = None,
    cluster: Annotated[str | None, option(_LAKE, "The Dask scheduler for its rollups.", metavar="ADDRESS")] = None,
    host: Host = listening.LOOPBACK,
    grpc_port: Annotated[int, option("Server", "0 takes any free one.", min=0, max=65535)] = 4317,
    http_port: Annotated[int, option("Server", "0 takes any free one.", min=0, max=65535)] = 4318,
    max_request_mib: Annotated[int, option("Server", "Counted after decompression.", min=1, max=1024)] = 64,
    rotate_mib: flags.RotateMib = None,
    rotate_minutes: flags.RotateMinutes = None,
    keep_gib: flags.KeepGib = None,
    keep_hours: flags.KeepHours = None,
    compress: flags.Compress = False,
) -> None:
    """Receive OTLP spans over gRPC and HTTP into a folder or a lake, until interrupted."""
    from tracekit.transport.collector.folder import SpanFolder
    from tracekit.transport.collector.lake_spool import LakeSpool  # These are slow to import.
    from tracekit.transport.collector.receiver import Receiver
    from tracekit.transport.collector.serve import serve

    if grpc_port == http_port != 0:
        raise TracekitError("--grpc-port and --http-port must differ")
    if (out is None) == (lake is None):
        raise TracekitError("give either --out, for a folder of span files, or --lake")
    if lake is None and (spool or cluster):
        raise TracekitError("--spool and --cluster are for --lake")
    if lake is not None and (rotate_mib or rotate_minutes or compress):
        raise TracekitError("a lake has compressed files of its own: only --keep-gib and --keep-hours apply to it")
    place = str(out) if lake is None else without_secrets(lake)
    rotation = Rotation(rotate_mib, rotate_minutes, keep_gib, keep_hours, compress)
    with listening.bind(host, http_port) as listener:

        def announce(bound_port: int) -> None:
            if not listening.is_loopback(listener):
                warn("warning: anyone who can reach this address can write spans")
            over_grpc = f"http://{listening.address(listener.getsockname()[0], bound_port)}"
            warn(f"Collecting into {place}: gRPC at {over_grpc} and HTTP at {listening.url_of(listener)}")

        if out is not None:
            folder = SpanFolder(out, rotation)
        else:
            assert lake is not None
            limits = {"keep_s": rotation.keep_s, "keep_bytes": rotation.keep_bytes}
            folder = LakeSpool(Lake.open_or_create(lake), spool, runner_for(cluster), **limits)
        with closing(folder):
            receiver = Receiver(folder, max_request_mib * 2**20)
            serve(receiver, listener, grpc_port, announce)
    say(f"Received {count(receiver.num_spans, 'span')}.{' Next:' if receiver.num_spans else ''}")
    if receiver.num_spans:
        show_command(f"tracekit diagnose {shlex.quote(place)}")
