"""Runs the fleet with one fault, and leaves its replicas' spans and its client's in a folder."""

import asyncio
import secrets
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path

import aiohttp

from instrumented_engine.clock import now_ns
from instrumented_engine.config import TINY_MODEL, TraceConfig
from instrumented_engine.telemetry.claim import claimed
from instrumented_engine.telemetry.destinations import Destinations
from instrumented_engine.telemetry.prefix_hashes import KEY_FILE_VARIABLE, KEY_VARIABLE
from instrumented_engine.telemetry.resource import describe_process
from tracekit.errors import TracekitError
from tracekit.experiments.api_client import Api, Exchange
from tracekit.experiments.fleet.faults import MAX_SEQS, OPENING_TOKENS, REPLICAS, Fault, fleet_workload
from tracekit.experiments.fleet.replicas import Replica, serving
from tracekit.experiments.fleet.router import Router
from tracekit.experiments.load import CONVERSATION_HEADER, LoadRun
from tracekit.experiments.replay import Progress
from tracekit.formats.workloads.request import Request

_RUN_NAME = "fleet"
_CLIENT = "client"
# All replicas together then need less than one core, so that none slows another, as if each had a device.
_CPU_SHARE = 0.25
_PROBE_OUTPUT_TOKENS = 26
_FLAGS = {
    "--model": TINY_MODEL,
    "--device": "cpu",
    "--dtype": "float32",
    "--max-seqs": MAX_SEQS,
    "--token-budget": 32,
    "--num-blocks": 2048,
    "--detail": "steps",
    "--drain-s": 0,
    "--run-name": _RUN_NAME,
    "--label-header": f"{CONVERSATION_HEADER}=gen_ai.conversation.id",
}

ShowProgress = Callable[[int], AbstractContextManager[Progress]]
"""Takes the number of requests."""


def record_fleet(fault: Fault, folder: Path, show_progress: ShowProgress, seed: int = 0) -> None:
    """It replaces the files of an earlier recording, which would otherwise be read as part of this one."""
    key = secrets.token_hex(32)
    with claimed(_file(folder, _CLIENT), keeps_cut_off=False) as path:
        _remove_earlier_files(folder)
        with serving([_replica(name, fault, folder, key) for name in REPLICAS]) as urls:
            asyncio.run(_send_load(fault, urls, path, show_progress, seed))


def _remove_earlier_files(folder: Path) -> None:
    try:
        for name in REPLICAS:
            _file(folder, name).unlink(missing_ok=True)
    except OSError as error:
        raise TracekitError(f"cannot replace the recording in {folder}: {error.strerror}") from error


def _file(folder: Path, name: str) -> Path:
    return folder / f"{name}.jsonl.gz"


def _replica(name: str, fault: Fault, folder: Path, key: str) -> Replica:
    variables = {
        "OMP_NUM_THREADS": "1",
        "OTEL_RESOURCE_ATTRIBUTES": f"service.instance.id={name},k8s.pod.name={name},host.name=localhost",
        "TRACEKIT_CPU_SHARE": str(_CPU_SHARE / 2 if name == fault.slow_replica else _CPU_SHARE),
        KEY_VARIABLE: key,
        KEY_FILE_VARIABLE: "",
    }
    flags = _FLAGS | {"--out": _file(folder, name).absolute()}
    return Replica(name, [str(word) for pair in flags.items() for word in pair], variables)


async def _send_load(fault: Fault, urls: list[str], path: Path, show_progress: ShowProgress, seed: int) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    router = Router(urls, is_sticky=fault.is_sticky)
    async with aiohttp.ClientSession(connector=connector) as session, router.listening(session) as url:
        api = await Api.discover(session, url, None, use_chat=False, send_text=False)
        step_ns = statistics.median([await _step_ns(api, index) for index in range(len(urls))])
        workload = fleet_workload(fault, step_ns, seed)
        resource = describe_process("tracekit-load", TraceConfig(path, _RUN_NAME), {"host.name": "localhost"})
        destinations = Destinations(path, None, resource)
        try:
            with show_progress(len(workload)) as progress:
                sending = LoadRun(api, destinations, progress)
                await sending.run(workload, concurrency=None, max_in_flight=None)
        finally:
            destinations.close()
    if sending.outcome.first_error:
        raise TracekitError(f"not every request to the fleet succeeded; for the first, {sending.outcome.first_error}")


async def _step_ns(api: Api, index: int) -> float:
    """Timed on a request like any other, since it will be in the trace."""
    request = Request(arrival_ns=0, input_tokens=OPENING_TOKENS, output_tokens=_PROBE_OUTPUT_TOKENS)
    exchange = Exchange(f"warm-up-{index + 1}", now_ns())
    await api.post(*api.body_for(request, row=-1 - index), {"x-request-id": exchange.response_id}, exchange)
    if exchange.status != "ok":
        raise TracekitError(f"a request to measure the fleet got {exchange.error}: {exchange.error_detail}")
    return statistics.median(later - earlier for earlier, later in pairwise(exchange.token_times_ns))
