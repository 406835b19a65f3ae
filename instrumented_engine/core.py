"""A model, its scheduler, its thread and its tracer, put together. It deals in token ids alone."""

from collections.abc import Callable
from contextlib import ExitStack

from instrumented_engine.clock import now_ns
from instrumented_engine.config import EngineConfig, SamplingParams, TraceConfig
from instrumented_engine.loop import EngineLoop
from instrumented_engine.model.compilation import watching_compilers
from instrumented_engine.model.device import measure_peaks
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.loading import Model
from instrumented_engine.records import Arrival, Departure, Record
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.tracer import Tracer
from instrumented_engine.updates import Update
from instrumented_engine.worker import Worker


class Core:
    def __init__(
        self, model: Model, config: EngineConfig, trace: TraceConfig | None, emit: Callable[[Update], None]
    ) -> None:
        # Before the pool is sized, as measuring takes memory.
        peaks = measure_peaks(model.device, model.dtype).describe() if trace else {}
        self.limits = model.limits(config)
        self.vocab_size = model.vocab_size
        self._eos_token_ids = model.eos_token_ids
        self._executor = executor = ModelExecutor(model, self.limits)
        try:
            self.resource = describe_run(trace or TraceConfig(), self.limits, executor.describe() | peaks)
            self._tracer = Tracer(trace, self.resource) if trace else None
        except BaseException:
            executor.close()
            raise
        loop = EngineLoop(Scheduler(self.limits), executor, now_ns, self._tracer.record if self._tracer else None)
        self._worker = Worker(loop, emit, watching_compilers(self.record))

    def submit(self, arrival: Arrival, params: SamplingParams) -> None:
        self.record(arrival)
        self._worker.submit(
            Sequence(
                arrival.key, arrival.prompt, params, eos_token_ids=self._eos_token_ids, cache_salt=arrival.cache_salt
            )
        )

    def abort(self, key: int) -> None:
        self._worker.abort(key)

    def raise_if_failed(self) -> None:
        self._worker.raise_if_failed()

    def refuse(self, arrival: Arrival, reason: str) -> None:
        """`reason` goes into a span, so it must not quote the prompt."""
        self.record(arrival)
        self.record(Departure(arrival.key, arrival.queued_ns, "refused", None, [], reason))

    def record(self, record: Record) -> None:
        if self._tracer:
            self._tracer.record(record)

    def close(self) -> None:
        with ExitStack() as afterwards:
            afterwards.callback(self._executor.close)
            if self._tracer:
                afterwards.callback(self._tracer.close)
            self._worker.stop()
