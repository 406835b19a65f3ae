"""`tracekit load`: a scenario or a workload file, against any OpenAI-compatible API."""

import asyncio
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import instrumented_engine as ie
from instrumented_engine.telemetry.otlp_settings import OtlpSettings, parse_headers
from tracekit.cli import workload_options as load_flags
from tracekit.cli.engine_options import RunName, option
from tracekit.cli.engine_setup import describe_pace, showing_progress
from tracekit.cli.options import AsJson, Headers
from tracekit.cli.run import INTERRUPTED, as_flags, show_outcome
from tracekit.cli.terminal import say, show_json, warn
from tracekit.errors import TracekitError
from tracekit.sources.series.reading import metrics_beside

if TYPE_CHECKING:
    import aiohttp


def load(
    url: Annotated[str, typer.Option(help="The server, such as http://127.0.0.1:8000.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The client's spans.")] = Path("client.jsonl"),
    model: Annotated[str | None, option("API", "Default: the first that the server lists.")] = None,
    chat: Annotated[bool, option("API", "Use /chat/completions, and so text.", "--chat")] = False,
    text: Annotated[bool, option("API", "Make prompts up from words, not token ids.", "--text")] = False,
    ignore_eos: Annotated[bool, option("API", "Ask for exactly each request's output length.")] = True,
    api_key: Annotated[str | None, option("API", "A bearer token.", envvar="TRACEKIT_API_KEY")] = None,
    header: Headers = None,
    timeout_s: Annotated[float, option("API", "Give a request up after this long.", min=0.001, max=1e6)] = 600,
    scrape: Annotated[
        bool, option("API", "Read the server's /metrics each second, into a .prom file beside --out.", "--scrape")
    ] = False,
    scenario: load_flags.ScenarioName = None,
    workload: load_flags.WorkloadFile = None,
    concurrency: Annotated[int | None, option("Load", "Ignore arrival times, and keep this many open.", min=1)] = None,
    max_in_flight: Annotated[int | None, option("Load", "Keep arrival times; more than this wait here.", min=1)] = None,
    seed: load_flags.Seed = 0,
    first: load_flags.First = None,
    time_scale: load_flags.TimeScale = 1.0,
    length_scale: load_flags.LengthScale = 1.0,
    output_scale: load_flags.OutputScale = None,
    turns: load_flags.Turns = 1,
    turn_gap_s: load_flags.TurnGap = 2.0,
    tenants: load_flags.Tenants = None,
    noisy_tenant: load_flags.NoisyTenant = None,
    save_workload: load_flags.SaveWorkload = None,
    run_name: RunName = None,
    as_json: AsJson = False,
) -> None:
    """Send requests to an OpenAI-compatible API, and record what the client saw."""
    choice = load_flags.WorkloadChoice({**locals(), "scenario": scenario or (None if workload else "chat")})
    # These are slow to import, and no other command needs them.
    from instrumented_engine.telemetry.claim import claimed
    from instrumented_engine.telemetry.destinations import Destinations
    from instrumented_engine.telemetry.resource import describe_process
    from tracekit.experiments.api_client import Api
    from tracekit.experiments.load import LoadRun
    from tracekit.experiments.remote_calibration import calibrate
    from tracekit.transport.scrape import scraping_meanwhile

    if concurrency and max_in_flight:
        raise TracekitError("give --concurrency or --max-in-flight, not both")
    if scenario == "host_stall":
        raise TracekitError(
            "host_stall plants its cause inside the engine's process, so only `tracekit run` can run it"
        )
    trace, backend = ie.TraceConfig(out, run_name), OtlpSettings.from_environment()
    headers = parse_headers([*(header or ()), *([f"authorization=Bearer {api_key}"] if api_key else ())])
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    interrupted, undelivered, metrics = True, None, metrics_beside(out) if scrape else None
    with asyncio.Runner() as runner, _session(runner, headers, timeout_s) as session:
        api = runner.run(Api.discover(session, url, model, use_chat=chat, send_text=text))
        api = replace(api, may_ignore_eos=ignore_eos)
        plan = choice.plan(lambda: describe_pace("On this server", runner.run(calibrate(api))))
        if plan.settings:
            warn(f"The scenario is meant for a server started with: {as_flags(plan.settings)}")
        facts = {"gen_ai.request.model": api.model, "tracekit.client.planned_requests": len(plan.workload)}
        reading = scraping_meanwhile(url, metrics, headers) if metrics else nullcontext()
        with reading as scraper, claimed(out) as path, showing_progress(len(plan.workload)) as progress:
            destinations = Destinations(path, backend, describe_process("tracekit-load", trace, facts))
            sending = LoadRun(api, destinations, progress)
            with suppress(KeyboardInterrupt):
                runner.run(sending.run(plan.workload, concurrency=concurrency, max_in_flight=max_in_flight))
                interrupted = False
            try:
                destinations.close()
            except ie.EngineError as error:
                undelivered = error

    statuses, first_error = sending.outcome.statuses, sending.outcome.first_error
    if first_error and not statuses["ok"] and not interrupted:
        raise TracekitError(f"no request succeeded; for the first, {first_error}")
    if first_error:
        warn(f"warning: {statuses.total() - statuses['ok']:,} did not succeed; for the first, {first_error}")
    if scraper and scraper.trouble:
        warn(f"warning: {scraper.trouble}")
    if as_json:
        files = {"trace": str(out), "metrics": metrics and str(metrics)}
        show_json({**files, "statuses": statuses, "interrupted": interrupted, "targets": plan.targets_ms})
    else:
        show_outcome(statuses, interrupted, out, plan.targets_ms)
        if metrics:
            say(f"The server's metrics are in {metrics}, and are read with it.")
        say(f"To join the server's spans, put them in a folder with {shlex.quote(out.name)}, and diagnose the folder.")
    if undelivered:
        raise TracekitError(f"spans are missing: {undelivered}")
    if interrupted:
        raise typer.Exit(INTERRUPTED)


@contextmanager
def _session(runner: asyncio.Runner, headers: dict[str, str], timeout_s: float) -> Iterator["aiohttp.ClientSession"]:
    import aiohttp

    async def create() -> Any:
        # No pool limit, which would be a queue that no span shows. Servers drop idle connections after 5 s.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(timeout_s))

    session = runner.run(create())
    try:
        yield session
    finally:
        runner.run(session.close())
