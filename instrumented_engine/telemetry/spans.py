"""Derives the spans from the engine's records. See docs/spans.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Sampler
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from instrumented_engine.config import Detail
from instrumented_engine.labels import ADAPTER
from instrumented_engine.records import (
    Arrival,
    Delivery,
    Departure,
    Fetch,
    Loss,
    OnDecodeWorker,
    Pause,
    Preemption,
    Record,
    Step,
    Transfer,
)
from instrumented_engine.telemetry.prefix_hashes import PrefixHasher
from instrumented_engine.telemetry.prefix_history import CacheVerdict, PrefixHistory
from instrumented_engine.telemetry.step_changes import ChangeEncoder

SCOPE = "instrumented_engine"

_STEPS_PER_TRACE = 100
_SPANS_PER_BATCH = 1000
_KIND_INTERNAL = 1
_KINDS = {"request": 2, "client_request": 3}


Resources = Sequence[Mapping[str, Any]]
"""The engine's, or the prefill worker's and the decode worker's."""


class SpanId(NamedTuple):
    trace_id: int
    span_id: int


class Span(NamedTuple):
    name: str
    id: SpanId
    parent_span_id: int | None
    start_ns: int
    end_ns: int
    attributes: Mapping[str, Any]
    link: SpanId | None = None
    error: str | None = None
    is_sampled: bool = True
    """Whether it goes to a backend. A file gets it either way."""
    worker: int = 0
    """Whose resource it goes under. With separate pools, the decode worker is 1."""

    @property
    def kind(self) -> int:
        return _KINDS.get(self.name, _KIND_INTERNAL)


def caller_context(traceparent: str | None) -> Context:
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent} if traceparent else {})


def loss_span(time_ns: int, **counts: int) -> Span:
    ids = RandomIdGenerator()
    attributes = {f"tracekit.lost.{unit}": count for unit, count in counts.items()}
    return Span(
        "spans_lost", SpanId(ids.generate_trace_id(), ids.generate_span_id()), None, time_ns, time_ns, attributes
    )


@dataclass
class _OpenRequest:
    arrival: Arrival
    id: SpanId
    caller_span_id: int | None
    is_sampled: bool
    queued_ns: int
    worker: int = 0
    cached_tokens: int = 0
    remote_tokens: int = 0
    computed_tokens: int = 0
    cache: CacheVerdict | None = None
    is_waiting: bool = True
    """False also if the record of its admission may have been lost, so that no wait is made up."""
    eviction: tuple[Step, Preemption] | None = None
    departure: Departure | None = None
    delivery: Delivery | None = None


class SpanBuilder:
    """Feed it one engine's records in order. Each span comes out as soon as its end is known."""

    def __init__(
        self, resources: Resources, detail: Detail, sampler: Sampler | None = None, hasher: PrefixHasher | None = None
    ) -> None:
        resource = resources[0]
        self._last_instance = resources[-1]["service.instance.id"]
        self._sampler = sampler
        self._hasher = hasher
        self._detail = detail
        self._ids = RandomIdGenerator()
        self._history = PrefixHistory(
            resource["tracekit.engine.block_size"], resource["tracekit.engine.prefix_caching"]
        )
        self._open: dict[int, _OpenRequest] = {}
        self._timelines = [self._new_timeline_trace() for _ in resources]
        self._encoders = [ChangeEncoder() for _ in resources]

    def start_afresh(self) -> None:
        """The steps from here on can be read without those before."""
        for encoder in self._encoders:
            encoder.start_afresh()

    def batches(self, records: Iterable[Record]) -> Iterator[tuple[int, list[Span]]]:
        """Each with the worker that its spans belong to. Losing one does not spoil the next."""
        spans = (span for record in records for span in self.build(record))
        while batch := list(islice(spans, _SPANS_PER_BATCH)):
            for worker in range(len(self._timelines)):
                if own := [span for span in batch if span.worker == worker]:
                    yield worker, own
            self.start_afresh()

    def build(self, record: Record, worker: int = 0) -> Iterator[Span]:
        match record:
            case Arrival():
                yield from self._arrive(record)
            case Fetch(key, num_tokens) if key in self._open:
                self._open[key].remote_tokens = num_tokens
            case Step():
                yield from self._step(record, worker)
            case OnDecodeWorker():
                yield from self.build(record.record, worker=1)
            case Transfer() if record.key in self._open:
                yield self._transfer(self._open[record.key], record)
            case Departure() if record.key in self._open:
                yield from self._depart(record)
            case Delivery() if record.key in self._open:
                self._open[record.key].delivery = record
                yield from self._close_if_ended(self._open[record.key])
            case Pause(start_ns, end_ns, reason):
                yield self._on_timeline(worker, "host_pause", start_ns, end_ns, {"tracekit.pause.reason": reason})
            case Loss(time_ns, num_records):
                for request in self._open.values():
                    request.is_waiting = False
                self.start_afresh()
                yield loss_span(time_ns, records=num_records)

    def _arrive(self, arrival: Arrival) -> Iterator[Span]:
        context = caller_context(arrival.traceparent)
        caller = get_current_span(context).get_span_context()
        trace_id = caller.trace_id or self._ids.generate_trace_id()
        request = _OpenRequest(
            arrival, self._new_id(trace_id), caller.span_id or None, self._samples(context, trace_id), arrival.queued_ns
        )
        self._open[arrival.key] = request
        identity = _identity(arrival)
        if arrival.tokenize_start_ns is None:  # Or nothing would show that one still open has reached the queue.
            identity["tracekit.request.frontend_ns"] = arrival.queued_ns - arrival.arrival_ns
        yield self._child(request, "request_arrived", arrival.arrival_ns, arrival.arrival_ns, identity)
        if arrival.tokenize_start_ns is not None:
            yield self._child(request, "tokenize", arrival.tokenize_start_ns, arrival.queued_ns, {})

    def _transfer(self, request: _OpenRequest, transfer: Transfer) -> Span:
        attributes = {
            "tracekit.transfer.bytes": transfer.num_bytes,
            "tracekit.transfer.wait_ns": transfer.room_ns - transfer.start_ns,
            "tracekit.transfer.wait_reason": transfer.wait_reason,
            "tracekit.transfer.to_instance": self._last_instance,
        }
        span = self._child(request, "kv_transfer", transfer.start_ns, transfer.end_ns, attributes)
        request.worker, request.queued_ns, request.is_waiting = 1, transfer.end_ns, transfer.has_landed
        return span

    def _step(self, step: Step, worker: int) -> Iterator[Span]:
        if step.step_id % _STEPS_PER_TRACE == 0:
            self._timelines[worker] = self._new_timeline_trace()
            self._encoders[worker].start_afresh()  # A sampler keeps or drops a whole trace.
        listed = self._encoders[worker].attributes(step) if self._detail == "changes" else _member_arrays(step)
        step_span = self._on_timeline(worker, "engine_step", step.start_ns, step.end_ns, _step_attributes(step, listed))
        yield step_span
        for preemption in step.preemptions:
            if victim := self._open.get(preemption.key):
                victim.eviction, victim.is_waiting = (step, preemption), True
        members = zip(step.keys, step.kinds, step.new_tokens, step.context_tokens, strict=True)
        for key, kind, new_tokens, context_tokens in members:
            request = self._open.get(key)
            if request is None:  # Its arrival was lost.
                continue
            if request.is_waiting:
                if request.eviction is None and worker == 0:
                    self._admit(request, context_tokens)
                yield self._end_wait(request, step.start_ns)
            if worker == 0:  # Only there can a later prompt reuse it.
                request.computed_tokens = max(request.computed_tokens, context_tokens + new_tokens)
            if self._detail == "full":
                attributes = {
                    "tracekit.step.id": step.step_id,
                    "tracekit.new_tokens": new_tokens,
                    "tracekit.context_tokens": context_tokens,
                }
                if kind == "recompute":
                    attributes["tracekit.recompute"] = True
                name = "decode_step" if kind == "decode" else "prefill_chunk"
                yield self._child(request, name, step.start_ns, step.end_ns, attributes, link=step_span.id)

    def _admit(self, request: _OpenRequest, context_tokens: int) -> None:
        arrival = request.arrival
        request.cached_tokens = max(context_tokens - request.remote_tokens, 0)
        if arrival.explains_cache:
            request.cache = self._history.explain(arrival.prompt, arrival.cache_salt, context_tokens)
            self._history.remember(arrival.key, arrival.prompt, arrival.cache_salt)

    def _end_wait(self, request: _OpenRequest, end_ns: int) -> Span:
        request.is_waiting = False
        if request.eviction is None:
            return self._child(request, "queue", min(request.queued_ns, end_ns), end_ns, {})
        (step, preemption), request.eviction = request.eviction, None
        attributes = {
            "tracekit.step.id": step.step_id,
            "tracekit.preemption.by": preemption.by_key,
            "tracekit.preemption.discarded_tokens": preemption.discarded_tokens,
        }
        return self._child(request, "preempted", step.start_ns, end_ns, attributes)

    def _depart(self, departure: Departure) -> Iterator[Span]:
        request = self._open[departure.key]
        request.departure, arrival = departure, request.arrival
        if departure.status != "refused" and request.is_waiting:
            yield self._end_wait(request, departure.end_ns)
        if request.cache:
            # A later turn of the conversation can reuse the answer as well as the prompt.
            computed = (arrival.prompt + departure.output)[: request.computed_tokens]
            self._history.remember(arrival.key, computed, arrival.cache_salt)
        yield from self._close_if_ended(request)

    def _close_if_ended(self, request: _OpenRequest) -> Iterator[Span]:
        arrival, departure, delivery = request.arrival, request.departure, request.delivery
        if departure is None or (arrival.awaits_delivery and delivery is None):
            return
        del self._open[arrival.key]
        ending = delivery or departure
        attributes = {
            **_identity(arrival),
            "tracekit.request.status": ending.status,
            "gen_ai.usage.output_tokens": (delivery and delivery.output_tokens) or len(departure.output),
            "gen_ai.usage.cache_read.input_tokens": request.cached_tokens,
            "gen_ai.response.finish_reasons": [ending.finish_reason or ending.status],
        }
        if request.remote_tokens:
            attributes["tracekit.cache.remote_tokens"] = request.remote_tokens
        if request.cache:
            verdict = request.cache._asdict().items()
            attributes.update({f"tracekit.cache.{name}": value for name, value in verdict if value is not None})
        if self._hasher and arrival.is_text and departure.status != "refused":
            attributes |= self._hasher.attributes(arrival.prompt, arrival.cache_salt, dict(arrival.labels).get(ADAPTER))
        # One whose client has gone is the engine's until its blocks are freed.
        end_ns = ending.end_ns if ending.status == "ok" else max(ending.end_ns, departure.end_ns)
        extent = (request.caller_span_id, arrival.arrival_ns, end_ns)
        yield Span("request", request.id, *extent, attributes, None, departure.error, request.is_sampled)

    def _new_timeline_trace(self) -> tuple[int, bool]:
        trace_id = self._ids.generate_trace_id()
        return trace_id, self._samples(Context(), trace_id)

    def _on_timeline(self, worker: int, name: str, start_ns: int, end_ns: int, attributes: Mapping[str, Any]) -> Span:
        trace_id, is_sampled = self._timelines[worker]
        return Span(name, self._new_id(trace_id), None, start_ns, end_ns, attributes, None, None, is_sampled, worker)

    def _samples(self, context: Context, trace_id: int) -> bool:
        return self._sampler is None or self._sampler.should_sample(context, trace_id, "request").decision.is_sampled()

    def _new_id(self, trace_id: int) -> SpanId:
        return SpanId(trace_id, self._ids.generate_span_id())

    def _child(
        self,
        request: _OpenRequest,
        name: str,
        start_ns: int,
        end_ns: int,
        attributes: Mapping[str, Any],
        link: SpanId | None = None,
    ) -> Span:
        ids = self._new_id(request.id.trace_id), request.id.span_id
        return Span(name, *ids, start_ns, end_ns, attributes, link, None, request.is_sampled, request.worker)


def _identity(arrival: Arrival) -> dict[str, Any]:
    return {
        **dict(arrival.labels),
        "gen_ai.response.id": arrival.request_id,
        "tracekit.request.key": arrival.key,
        "gen_ai.usage.input_tokens": len(arrival.prompt),
    }


def _member_arrays(step: Step) -> dict[str, Any]:
    return {
        "tracekit.step.requests": step.keys,
        "tracekit.step.kinds": step.kinds,
        "tracekit.step.new_tokens": step.new_tokens,
        "tracekit.step.context_tokens": step.context_tokens,
        "tracekit.step.output_tokens": list(map(int, step.output_tokens)),
    }


def _step_attributes(step: Step, members: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {
        "tracekit.step.id": step.step_id,
        **members,
        "tracekit.step.num_waiting": step.num_waiting,
        "tracekit.step.kv_blocks_used": step.kv_blocks_used,
        "tracekit.step.schedule_ns": step.schedule_ns,
        **{f"tracekit.step.{name}": fact for name, fact in step.times._asdict().items() if fact is not None},
    }
    if step.wait_reason:
        attributes["tracekit.step.wait_reason"] = step.wait_reason
    if step.preemptions:
        # A `preempted` span is written when the wait ends; this shows the waits that never did.
        attributes["tracekit.step.preempted"] = [preemption.key for preemption in step.preemptions]
    return attributes
