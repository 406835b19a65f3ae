"""The Python API: submit prompts from any thread, read tokens back, and get a trace."""

import atexit
import itertools
import os
import threading
import uuid
from collections.abc import Iterable, Mapping
from typing import Self

from instrumented_engine.clock import now_ns
from instrumented_engine.config import DEFAULT_MODEL, EngineConfig, Pools, SamplingParams, TraceConfig
from instrumented_engine.core import Core
from instrumented_engine.errors import EngineError, RequestRefused
from instrumented_engine.labels import checked_labels
from instrumented_engine.model.loading import Model, load_codec, load_model
from instrumented_engine.model.text import Prompt
from instrumented_engine.pools.coordinator import Coordinator
from instrumented_engine.records import Arrival
from instrumented_engine.stream import Channel, Completion, Stream
from instrumented_engine.telemetry.provider_bridge import current_traceparent
from instrumented_engine.updates import Update


class Engine:
    """Serves one model on a thread of its own. Use it in a `with` block, or call `close`."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
        config: EngineConfig | None = None,
        *,
        trace: TraceConfig | None = None,
        pools: Pools | None = None,
    ) -> None:
        """With `pools`, each worker loads the model for itself."""
        config = config or EngineConfig()
        self._channels: dict[int, Channel] = {}
        self._core: Core | Coordinator
        if pools:
            name = model.name if isinstance(model, Model) else os.fspath(model)
            options = {"dtype": model.describe()["tracekit.model.dtype"]} if isinstance(model, Model) else {}
            self._core = Coordinator(name, options, config, pools, trace, self._hand_out)
            trusts = bool(pools.prefill.get("trust_remote_code"))
            self._text = load_codec(name, self._core.vocab_size, trust_remote_code=trusts)
        else:
            loaded = model if isinstance(model, Model) else load_model(model)
            self._core, self._text = Core(loaded, config, trace, self._hand_out), loaded.text
        self.vocab_size = self._core.vocab_size
        self._joins_current_span = bool(trace and trace.tracer_provider)
        self._keys = itertools.count()
        self._closed = False
        self._closing = threading.Lock()
        atexit.register(self.close)  # Or a forgotten close would lose the last spans without a word.

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        cache_salt: str | None = None,
        keep_last_tokens: int | None = None,
        traceparent: str | None = None,
        arrival_ns: int | None = None,
        labels: Mapping[str, str | int] | None = None,
    ) -> Stream:
        """Queue text, chat messages or token ids. Raises `RequestRefused` if it could never finish.

        Only requests with equal `cache_salt` share cached prefixes. `keep_last_tokens` cuts a longer
        prompt from the front. `arrival_ns`, on the clock of `now_ns`, is when the request was due,
        for a caller that is running late. `labels`, such as `{"user.id": "acme"}`, go on its spans.
        """
        start_ns = now_ns()
        params = params or SamplingParams()
        own_labels = checked_labels(labels or {})
        request_id = request_id or f"cmpl-{uuid.uuid4().hex[:12]}"
        refusal: str | None
        try:
            token_ids = self._text.encode(prompt, keep_last_tokens)
            refusal = reason = self._core.limits.why_never_fits(len(token_ids), params.max_tokens)
        except RequestRefused as error:
            # The message may quote the prompt, which no span may hold.
            token_ids, refusal, reason = [], str(error), "the prompt could not be tokenized"

        key, channel = next(self._keys), Channel()
        arrival_ns = min(arrival_ns or start_ns, start_ns)
        traceparent = traceparent or (current_traceparent() if self._joins_current_span else None)
        with self._closing:
            if self._closed:
                raise EngineError("the engine is closed")
            self._core.raise_if_failed()
            times_ns = arrival_ns, start_ns, now_ns()
            arrival = Arrival(key, request_id, *times_ns, token_ids, cache_salt, traceparent, labels=own_labels)
            if refusal:
                self._core.refuse(arrival, reason or refusal)
                raise RequestRefused(refusal)
            self._channels[key] = channel
            self._core.submit(arrival, params)
        to_text = self._text.stream_decoder(token_ids)
        return Stream(request_id, channel, to_text, lambda: self._core.abort(key))

    def generate(self, prompts: Iterable[Prompt], params: SamplingParams | None = None) -> list[Completion]:
        """Run several prompts together and wait for all of them."""
        if isinstance(prompts, str):
            raise EngineError("generate takes a list of prompts; for one, use submit(prompt).result()")
        streams: list[Stream] = []
        try:
            streams.extend(self.submit(prompt, params) for prompt in prompts)
            return [stream.result() for stream in streams]
        finally:
            for stream in streams:
                stream.abort()

    @staticmethod
    def now_ns() -> int:
        """The clock that spans are read from: monotonic nanoseconds since the Unix epoch."""
        return now_ns()

    def close(self) -> None:
        """Abort open requests, free the KV pool and write out every span. Raises if any span could not be written."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hand_out(self, update: Update) -> None:
        for key, token_id, _, _ in update.tokens:
            self._channels[key].put(token_id)
        for key, ending in update.endings.items():
            self._channels.pop(key).put(ending)
