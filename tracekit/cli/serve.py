"""`tracekit serve`: the engine behind an OpenAI-compatible API."""

import shlex
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import instrumented_engine as ie
from instrumented_engine.config import DEFAULT_MODEL, ServerTrace
from instrumented_engine.errors import explaining_missing_extra
from instrumented_engine.rotation import Rotation
from instrumented_engine.server.label_headers import LabelHeaders
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.prefix_hashes import PrefixHasher
from tracekit.cli import engine_options as flags
from tracekit.cli.engine_options import option
from tracekit.cli.engine_setup import quieten_libraries
from tracekit.cli.options import Host
from tracekit.cli.terminal import say, show_command, warn
from tracekit.transport import listening


def serve(
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The trace to write: .jsonl or .jsonl.gz.")] = None,
    host: Host = listening.LOOPBACK,
    port: Annotated[int, option("Server", "0 takes any free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, option("Server", "Require this bearer token.", envvar="TRACEKIT_API_KEY")] = None,
    served_model_name: Annotated[str | None, option("Server", "The name that clients use. Default: --model.")] = None,
    max_body_mib: Annotated[int, option("Server", "A larger body gets 413.", min=1)] = 8,
    max_queued: Annotated[int, option("Server", "Open requests beyond --max-seqs; more get 429.", min=0)] = 1024,
    drain_s: Annotated[int, option("Server", "On SIGTERM, how long open requests may go on.", min=0)] = 30,
    label_header: Annotated[
        list[str] | None,
        option("Server", "Record a header as a label, like x-tenant=user.id. Repeatable.", metavar="HEADER=LABEL"),
    ] = None,
    model: flags.ModelName = DEFAULT_MODEL,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
    compile: flags.Compile = False,
    fast_paths: flags.FastPaths = True,
    policy: flags.Policy = None,
    token_budget: flags.TokenBudget = None,
    max_seqs: flags.MaxSeqs = None,
    block_size: flags.BlockSize = None,
    num_blocks: flags.NumBlocks = None,
    chunked_prefill: flags.ChunkedPrefill = None,
    prefix_caching: flags.PrefixCaching = None,
    disaggregate: flags.Disaggregate = None,
    prefill: flags.WorkerSettings = None,
    decode: flags.WorkerSettings = None,
    link_gbit_per_s: flags.LinkRate = None,
    detail: flags.Detail = "full",
    run_name: flags.RunName = None,
    rotate_mib: flags.RotateMib = None,
    rotate_minutes: flags.RotateMinutes = None,
    keep_gib: flags.KeepGib = None,
    keep_hours: flags.KeepHours = None,
    compress: flags.Compress = False,
) -> None:
    """Serve a model behind an OpenAI-compatible API, and record its spans."""
    arguments = dict(locals())
    config = ie.EngineConfig(**flags.chosen_settings(arguments))
    asked = Rotation(rotate_mib, rotate_minutes, keep_gib, keep_hours, compress)
    rotation = asked if asked.is_asked_for else None
    if rotation and not out:
        raise ie.EngineError("there are no files to rotate, compress or delete without --out")
    trace = ServerTrace(out, run_name, detail, rotation=rotation)  # type: ignore[arg-type]  # It checks `detail`.
    files = rotation.pattern(out) if out and rotation else out
    pools = flags.chosen_pools(arguments)
    backend = OtlpSettings.from_environment()
    label_headers = LabelHeaders.parse(label_header or ())
    PrefixHasher.from_environment()  # A bad key is found before the model is loaded.
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""):
        raise ie.EngineError("the API key must be printable ASCII, not empty, and without spaces at its ends")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listening.bind(host, port) as listener:
        quieten_libraries(model)
        with explaining_missing_extra():
            from instrumented_engine.server.app import ApiConfig
            from instrumented_engine.server.serve import serve as run_server

            if not find_spec("torch"):  # Only the engine's own process would import it.
                raise ModuleNotFoundError(name="torch")

        def announce() -> None:
            if not api_key and not listening.is_loopback(listener):
                warn("warning: anyone who can reach this address can use the model; see --api-key")
            places = " and ".join(str(place) for place in (files, backend and backend.name) if place)
            spans = f"Spans go to {places}." if places else "No spans are recorded; see --out."
            warn(f"Serving {served_model_name or model} at {listening.url_of(listener)}/v1 . {spans}")

        api = ApiConfig(
            model_name=served_model_name or model,
            api_key=api_key,
            max_body_bytes=max_body_mib * 2**20,
            max_queued=max_queued,
            drain_s=drain_s,
            label_headers=label_headers,
        )
        recording = trace if out or backend else None
        run_server(listener, model, flags.load_options(arguments), config, recording, pools, api, announce)
    if files and _holds_anything(files, is_pattern=bool(rotation)):
        say(f"Wrote {files}. Next:")
        show_command(f"tracekit diagnose {shlex.quote(str(files))}")


def _holds_anything(files: Path, *, is_pattern: bool) -> bool:
    return any(files.parent.glob(files.name)) if is_pattern else files.is_file() and files.stat().st_size > 0
