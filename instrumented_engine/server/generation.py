"""One request's life in the HTTP process: limits, tokenizing, detokenizing, and the end of its span."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instrumented_engine.clock import now_ns
from instrumented_engine.config import SamplingParams
from instrumented_engine.errors import RequestRefused
from instrumented_engine.labels import Labels
from instrumented_engine.model.text import TextCodec
from instrumented_engine.records import Arrival, Delivery, Status
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.server.remote_engine import Output, RemoteEngine
from instrumented_engine.server.schema import ApiError, ChatRequest, CompletionRequest
from instrumented_engine.server.stop_text import StopFilter
from instrumented_engine.telemetry.metrics import ServerMetrics
from instrumented_engine.updates import Ending

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's.


class Call(NamedTuple):
    body: CompletionRequest | ChatRequest
    request_id: str
    arrival_ns: int
    traceparent: str | None
    labels: Labels

    @property
    def is_chat(self) -> bool:
        return isinstance(self.body, ChatRequest)


@dataclass
class Generation:
    """Iterate for each token's text. `finish_reason` is set by the time that the last is given."""

    output: Output
    codec: TextCodec
    prompt: list[int]
    stops: list[str]
    status: Status = field(default="aborted", init=False)
    """Whoever sends the last byte sets it to `ok`."""
    finish_reason: str | None = field(default=None, init=False)
    first_token_ns: int | None = field(default=None, init=False)
    output_tokens: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)

    async def __aiter__(self) -> AsyncIterator[str]:
        to_text, stop_filter = self.codec.stream_decoder(self.prompt), StopFilter(self.stops)
        while self.finish_reason is None:
            item = await self.output.get()
            if isinstance(item, Ending):
                self.status = item.status
                if item.error:
                    raise ApiError(500, "engine_failed", item.error)
                raise ApiError(503, "shutting_down", "The server shut down before this request ended.")
            token_id, self.cached_tokens, finish_reason = item
            self.output_tokens += 1
            self.first_token_ns = self.first_token_ns or now_ns()
            text = stop_filter.feed(to_text(token_id))
            self.finish_reason = "stop" if stop_filter.has_stopped else finish_reason
            yield text + stop_filter.flush() if self.finish_reason else text

    @property
    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": len(self.prompt),
            "completion_tokens": self.output_tokens,
            "total_tokens": len(self.prompt) + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class Frontend:
    def __init__(
        self, engine: RemoteEngine, codec: TextCodec, limits: Limits, metrics: ServerMetrics, max_queued: int
    ) -> None:
        self._engine = engine
        self._codec = codec
        self._limits = limits
        self._metrics = metrics
        self._max_queued = max_queued
        self._max_prompt_characters = limits.max_context_tokens * codec.longest_token_characters()
        self._keys = itertools.count()
        self._num_open = 0

    @asynccontextmanager
    async def generating(self, call: Call) -> AsyncIterator[Generation]:
        """Raises `ApiError` if the request is refused. However the block ends, the request's blocks are freed."""
        self._num_open += 1
        try:
            arrival, params = await self._admit(call)
            stops = [call.body.stop] if isinstance(call.body.stop, str) else call.body.stop
            generation = Generation(self._engine.submit(arrival, params), self._codec, arrival.prompt, stops)
            try:
                yield generation
            finally:
                reason = generation.finish_reason if generation.status == "ok" else None
                sent_tokens = generation.output_tokens if generation.status == "ok" else None
                self._engine.finish(Delivery(arrival.key, now_ns(), generation.status, reason, sent_tokens))
                self._count(call, generation)
        finally:
            self._num_open -= 1

    async def _admit(self, call: Call) -> tuple[Arrival, SamplingParams]:
        body, prompt, start_ns = call.body, call.body.one_prompt(), now_ns()
        token_ids: list[int] = []

        def arrival(*, is_served: bool) -> Arrival:
            key, times_ns = next(self._keys), (call.arrival_ns, start_ns, now_ns())
            details = token_ids, body.cache_salt, call.traceparent
            return Arrival(key, call.request_id, *times_ns, *details, awaits_delivery=is_served, labels=call.labels)

        def refuse(status: int, code: str, reason: str, message: str | None = None) -> ApiError:
            self._engine.refuse(arrival(is_served=False), reason)
            self._count(call, None)
            message = message or reason
            return ApiError(status, code, f"{message[0].upper()}{message[1:]}.")

        if self._num_open > self._limits.max_seqs + self._max_queued:
            raise refuse(429, "queue_full", f"the queue is full, at {self._max_queued} requests beyond max_seqs")
        if _characters(prompt) > self._max_prompt_characters and not body.truncate_prompt_tokens:
            reason = f"the prompt is far longer than the model's context of {self._limits.max_context_tokens} tokens"
            raise refuse(400, "context_length_exceeded", reason)
        try:
            token_ids = await asyncio.to_thread(self._codec.encode, prompt, body.truncate_prompt_tokens)
        except RequestRefused as error:  # Its message may quote the prompt, which no span may hold.
            raise refuse(400, "invalid_prompt", "the prompt could not be tokenized", str(error)) from None
        max_tokens = body.max_tokens or _DEFAULT_COMPLETION_TOKENS
        if isinstance(body, ChatRequest):
            max_tokens = body.max_completion_tokens or body.max_tokens or self._limits.room_after(len(token_ids))
        if never_fits := self._limits.why_never_fits(len(token_ids), max_tokens):
            raise refuse(400, "context_length_exceeded" if token_ids else "invalid_prompt", never_fits)
        return arrival(is_served=True), SamplingParams(
            max_tokens=max_tokens,
            temperature=body.temperature if body.top_p else 0,  # A top_p of 0 keeps only the likeliest token.
            top_p=body.top_p or 1,
            seed=body.seed,
            stop_token_ids=tuple(body.stop_token_ids),
            ignore_eos=body.ignore_eos,
        )

    def _count(self, call: Call, generation: Generation | None) -> None:
        ttft_ns, tokens = None, {}
        if generation and generation.first_token_ns:
            ttft_ns = generation.first_token_ns - call.arrival_ns
            tokens = {"input": len(generation.prompt), "cached": generation.cached_tokens}
            tokens["output"] = generation.output_tokens
        self._metrics.count_request(
            "chat" if call.is_chat else "text_completion",
            generation.status if generation else "refused",
            duration_ns=now_ns() - call.arrival_ns,
            ttft_ns=ttft_ns,
            tokens=tokens,
        )


def _characters(prompt: Any) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(message["content"]) for message in prompt) if prompt and isinstance(prompt[0], dict) else 0
