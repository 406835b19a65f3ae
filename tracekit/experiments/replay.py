"""Sends a workload to the engine, open-loop: each request at its time, however the engine is doing."""

import gc
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import instrumented_engine as ie
from tracekit.errors import TracekitError
from tracekit.experiments import garbage
from tracekit.formats.workloads.request import Request, Workload, synthetic_prompt

if TYPE_CHECKING:
    from instrumented_engine.model.loading import Model

_POLL_NS = 200_000_000
# A prompt is made up only when it is next, and this leaves time to make up the first.
_LEAD_NS = 20_000_000

Progress = Callable[[int, int], None]
"""Called with the number of requests sent, and the number that have ended."""


@dataclass
class Outcome:
    statuses: Counter[str] = field(default_factory=Counter)
    first_refusal: str | None = None
    interrupted: bool = False
    failure: str | None = None
    """Why the engine stopped serving."""


def replay(
    model: "Model | str",
    config: ie.EngineConfig,
    workload: Workload,
    trace: ie.TraceConfig,
    *,
    pools: ie.Pools | None = None,
    gc_pause_ns: float | None = None,
    progress: Progress = lambda sent, ended: None,
) -> Outcome:
    """On Ctrl-C, open requests are aborted and the trace is completed."""
    if not isinstance(model, str) and not pools:
        _require_one_to_fit(model, config, workload)
    outcome = Outcome()
    streams: list[ie.Stream] = []
    with ExitStack() as stack:
        stack.enter_context(_start_up_objects_frozen())
        if gc_pause_ns:
            stack.enter_context(garbage.collecting(gc_pause_ns))
        engine = stack.enter_context(ie.Engine(model, config, trace=trace, pools=pools))
        try:
            _send_all(engine, workload, streams, outcome, progress)
        except KeyboardInterrupt:
            outcome.interrupted = True
        except ie.EngineError as error:
            outcome.failure = str(error)
    for stream in streams:
        try:
            outcome.statuses["aborted" if stream.result().finish_reason == "aborted" else "ok"] += 1
        except ie.EngineError as error:
            outcome.statuses["failed"] += 1
            outcome.failure = outcome.failure or str(error)
    return outcome


def _send_all(
    engine: "ie.Engine",
    workload: Workload,
    streams: list[ie.Stream],
    outcome: Outcome,
    progress: Progress,
) -> None:
    open_streams: deque[ie.Stream] = deque()

    def wait(until_ns: int) -> None:
        nonlocal open_streams
        while (remaining_ns := until_ns - engine.now_ns()) > 0:
            if remaining_ns >= _POLL_NS // 2:
                open_streams = deque(stream for stream in open_streams if not stream.done)
                num_sent = len(streams) + outcome.statuses["refused"]
                progress(num_sent, num_sent - len(open_streams))
            time.sleep(max(min(until_ns - engine.now_ns(), _POLL_NS), 0) / 1e9)

    origin_ns = engine.now_ns() + _LEAD_NS
    for row, request in enumerate(workload):
        prompt = synthetic_prompt(request, row, engine.vocab_size) if request.prompt is None else request.prompt
        due_ns = origin_ns + request.arrival_ns
        wait(due_ns)
        try:
            stream = engine.submit(
                prompt,
                _sampling(request),
                request_id=request.request_id or f"req-{row}",
                cache_salt=request.cache_salt,
                keep_last_tokens=request.keep_last_tokens,
                arrival_ns=due_ns,
                labels=request.labels,
            )
        except ie.RequestRefused as refusal:
            outcome.statuses["refused"] += 1
            outcome.first_refusal = outcome.first_refusal or str(refusal)
        else:
            streams.append(stream)
            open_streams.append(stream)
    while open_streams:
        wait(engine.now_ns() + _POLL_NS)


def _sampling(request: Request) -> ie.SamplingParams:
    return ie.SamplingParams(
        max_tokens=request.output_tokens,
        ignore_eos=request.ignore_eos,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=request.seed,
    )


def _require_one_to_fit(model: "Model", config: ie.EngineConfig, workload: Workload) -> None:
    """Say so now, before a trace is overwritten and a long run of refusals is sat through."""
    limits = model.limits(config)
    reasons = []
    for request in workload:
        try:
            length = request.input_tokens or 0
            if request.prompt is not None:
                length = len(model.text.encode(request.prompt, request.keep_last_tokens))
            reason = limits.why_never_fits(min(length, request.keep_last_tokens or length), request.output_tokens)
        except ie.RequestRefused as refusal:
            reason = str(refusal)
        if reason is None:
            return
        reasons.append(reason)
    raise TracekitError(f"no request of the workload can run; for the first, {reasons[0]}")


@contextmanager
def _start_up_objects_frozen() -> Iterator[None]:
    """Importing torch leaves a million objects, and walking them would stall a step for no lesson."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
