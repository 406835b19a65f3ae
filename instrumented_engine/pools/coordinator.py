"""Stands where `Core` does, with two worker processes behind it. It alone writes spans, so a request is one trace."""

import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instrumented_engine import clock
from instrumented_engine.config import EngineConfig, Pools, Role, SamplingParams, TraceConfig
from instrumented_engine.errors import EngineError
from instrumented_engine.pipes import Sender, receive
from instrumented_engine.pools.messages import Abort, Connect, Loaded, Release, Report, Start
from instrumented_engine.pools.placement import ROLES, place
from instrumented_engine.processes import start_module
from instrumented_engine.records import Arrival, Departure, OnDecodeWorker, Pause, Record, Status, Step, Transfer
from instrumented_engine.scheduling.limits import PoolLimits
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.tracer import Tracer
from instrumented_engine.updates import Ending, Load, Update


class _Remote:
    def __init__(self, start: Start) -> None:
        self.role = start.role
        self.load = Load()
        self.process = start_module("instrumented_engine.pools.worker_process")
        assert self.process.stdin and self.process.stdout
        self.sender, self.messages = Sender(self.process.stdin), receive(self.process.stdout)
        self.sender.send(start)

    def answer(self) -> Any:
        message = next(self.messages, None)
        if message is None or isinstance(message, EngineError):
            raise EngineError(f"the {self.role} worker could not start: {message}" if message else self.obituary())
        return message

    def obituary(self) -> str:
        return f"the {self.role} worker ended with status {self.process.wait()}"


@dataclass
class _Open:
    input_tokens: int
    role: Role = "prefill"
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    is_aborted: bool = False
    in_transit_since_ns: int | None = None


class Coordinator:
    def __init__(
        self,
        model: str,
        load_options: Mapping[str, Any],
        config: EngineConfig,
        pools: Pools,
        trace: TraceConfig | None,
        emit: Callable[[Update], None],
    ) -> None:
        from instrumented_engine.model.device import count_gpus  # Needs torch.

        self._emit = emit
        self._open: dict[int, _Open] = {}
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._is_closing = False
        self._remotes: dict[Role, _Remote] = {}
        placed = place(load_options, config, pools, count_gpus())
        with tempfile.TemporaryDirectory(prefix="tracekit-") as folder:
            link = pools.link_gbit_per_s, str(Path(folder) / "rendezvous"), clock.anchor_ns(), trace is not None
            try:
                for role, (options, own_config, cores) in zip(ROLES, placed, strict=True):
                    self._remotes[role] = _Remote(Start(role, model, options, own_config, cores, *link))
                self._meet(trace)
            except BaseException:
                for remote in self._remotes.values():
                    remote.process.kill()
                    remote.process.wait()
                raise
        self._readers = [threading.Thread(target=self._read, args=[r], daemon=True) for r in self._remotes.values()]
        for reader in self._readers:
            reader.start()

    def submit(self, arrival: Arrival, params: SamplingParams) -> None:
        seq = Sequence(
            arrival.key, arrival.prompt, params, eos_token_ids=self._eos_token_ids, cache_salt=arrival.cache_salt
        )
        with self._lock:
            self.record(arrival)
            self._open[arrival.key] = _Open(len(arrival.prompt))
            if self._failure:
                self._end([arrival.key], "failed")
            else:
                self._remotes["prefill"].sender.send(seq)

    def abort(self, key: int) -> None:
        with self._lock:
            if request := self._open.get(key):
                request.is_aborted = True
                self._remotes[request.role].sender.send(Abort(key))

    def raise_if_failed(self) -> None:
        if self._failure:
            raise EngineError(self._failure)

    def refuse(self, arrival: Arrival, reason: str) -> None:
        self.record(arrival)
        self.record(Departure(arrival.key, arrival.queued_ns, "refused", None, [], reason))

    def record(self, record: Record) -> None:
        if self._tracer:
            self._tracer.record(record)

    def close(self) -> None:
        self._is_closing = True
        for remote, reader in reversed(list(zip(self._remotes.values(), self._readers, strict=True))):
            remote.sender.close()  # Decode first, or it would take the other's leaving for a broken link.
            reader.join()
        self._end(list(self._open), "aborted")
        if self._tracer:
            self._tracer.close()

    def _meet(self, trace: TraceConfig | None) -> None:
        loaded: list[Loaded] = [remote.answer() for remote in self._remotes.values()]
        dtypes = [worker.facts["tracekit.model.dtype"] for worker in loaded]
        if dtypes[0] != dtypes[1]:
            raise EngineError("KV moves as it is, so both workers need one dtype, not {} and {}".format(*dtypes))
        for remote in self._remotes.values():
            remote.sender.send(Connect())
        for remote in self._remotes.values():
            remote.answer()
        self.limits = PoolLimits.of(loaded[0].limits, loaded[1].limits)
        self.vocab_size, self._eos_token_ids = loaded[0].vocab_size, loaded[0].eos_token_ids
        self.resource, other = (describe_run(trace or TraceConfig(), worker.limits, worker.facts) for worker in loaded)
        other["tracekit.run.name"] = self.resource["tracekit.run.name"]
        self._tracer = Tracer(trace, self.resource, other, watches_gc=False) if trace else None

    def _read(self, remote: _Remote) -> None:
        for report in remote.messages:
            with self._lock:
                self._take(remote, report)
        obituary = remote.obituary()
        with self._lock:
            if not self._is_closing:
                self._fail(remote.role, obituary)

    def _take(self, remote: _Remote, report: Report) -> None:
        update, remote.load = report.update, report.update.load
        for record in report.records:
            is_decodes = remote.role == "decode" and isinstance(record, Step | Pause)
            self.record(OnDecodeWorker(record) if is_decodes else record)  # type: ignore[arg-type]
            if isinstance(record, Transfer) and record.key in self._open:
                self._open[record.key].in_transit_since_ns = None
                if not record.has_landed:
                    self._remotes["prefill"].sender.send(Release(record.key))
        # A request that has been failed from here may still be going on there.
        tokens = [token for token in update.tokens if token[0] in self._open]
        for key, token_id, cached_tokens, _ in tokens:
            self._open[key].output.append(token_id)
            self._open[key].cached_tokens = cached_tokens
        for offer in report.offers:
            if request := self._open.get(offer.seq.key):
                request.role, request.in_transit_since_ns = "decode", offer.since_ns
                self._remotes["decode"].sender.send(offer)
                if request.is_aborted:
                    self.abort(offer.seq.key)
        self._announce(tokens, {key: end for key, end in update.endings.items() if self._open.pop(key, None)})
        if update.failure:
            self._fail(remote.role, f"on the {remote.role} worker, {update.failure}")

    def _fail(self, role: Role, reason: str) -> None:
        """Without the prefill worker, streams that have their KV go on to their end. Without the other, none can."""
        self._failure = self._failure or reason
        keys = [key for key, request in self._open.items() if role == "decode" or request.role == "prefill"]
        for key in keys:
            self._remotes["prefill"].sender.send(Abort(key))
        self._end(keys, "failed")

    def _end(self, keys: list[int], status: Status) -> None:
        endings, end_ns, error = {}, clock.now_ns(), self._failure if status == "failed" else None
        for key in keys:
            request = self._open.pop(key)
            if since_ns := request.in_transit_since_ns:
                self.record(Transfer(key, since_ns, since_ns, end_ns, 0, "none", has_landed=False))
            self.record(Departure(key, end_ns, status, None, request.output, error))
            endings[key] = Ending(status, status, request.input_tokens, request.cached_tokens, error)
        self._announce([], endings)

    def _announce(self, tokens: list[tuple[int, int, int, str | None]], endings: dict[int, Ending]) -> None:
        load = Load(*map(sum, zip(*(remote.load for remote in self._remotes.values()), strict=True)))
        self._emit(Update(tokens, endings, load, None if self._open else self._failure))
