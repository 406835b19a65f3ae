"""The engine's process, as the event loop sees it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from instrumented_engine import clock
from instrumented_engine.config import EngineConfig, Pools, SamplingParams, TraceConfig
from instrumented_engine.errors import EngineError
from instrumented_engine.pipes import Sender, receive
from instrumented_engine.processes import start_module
from instrumented_engine.records import Arrival, Delivery
from instrumented_engine.server.messages import Ready, Refuse, Start, Submit
from instrumented_engine.updates import Ending, Load, Update

Output = asyncio.Queue[tuple[int, int, str | None] | Ending]
"""A request's entries of `Update.tokens`, less its key, and then one ending."""


class RemoteEngine:
    def __init__(
        self,
        model: str,
        load_options: dict[str, Any],
        config: EngineConfig,
        trace: TraceConfig | None,
        pools: Pools | None,
    ) -> None:
        self.load = Load()
        self.failure: str | None = None
        self._outputs: dict[int, Output] = {}
        self._closing_error: EngineError | None = None
        self._process = start_module("instrumented_engine.server.engine_process")
        assert self._process.stdin and self._process.stdout
        self._sender, self._messages = Sender(self._process.stdin), receive(self._process.stdout)
        self._sender.send(Start(model, load_options, config, trace, pools, clock.anchor_ns()))
        self._reader: threading.Thread | None = None

    @property
    def num_open(self) -> int:
        return len(self._outputs)

    def wait_until_ready(self) -> Ready:
        message = next(self._messages, None)
        if not isinstance(message, Ready):
            raise message or EngineError(self._obituary())
        return message

    def attach(self, on_failure: Callable[[], None]) -> None:
        """Starts delivering tokens to the running event loop."""
        self._on_failure = on_failure
        self._reader = threading.Thread(target=self._read_all, args=[asyncio.get_running_loop()], daemon=True)
        self._reader.start()

    def submit(self, arrival: Arrival, params: SamplingParams) -> Output:
        output = self._outputs[arrival.key] = Output()
        self._sender.send(Submit(arrival, params))
        if self.failure:
            self._fail(self.failure)
        return output

    def refuse(self, arrival: Arrival, reason: str) -> None:
        self._sender.send(Refuse(arrival, reason))

    def finish(self, delivery: Delivery) -> None:
        """Ends the request's span, and frees its blocks if it is still running."""
        del self._outputs[delivery.key]
        self._sender.send(delivery)

    def abort_all(self) -> None:
        for output in self._outputs.values():
            output.put_nowait(Ending("aborted", "aborted", 0, 0, None))

    def close(self) -> None:
        """Waits for every span to be written. Raises if some were not."""
        if self._reader is None:
            self._process.kill()  # It has served nothing, and may be in the middle of a long download.
        self._sender.close()
        self._process.wait()
        if self._reader:
            self._reader.join()
        if self._closing_error:
            raise self._closing_error

    def _read_all(self, loop: asyncio.AbstractEventLoop) -> None:
        for message in self._messages:
            if isinstance(message, EngineError):
                self._closing_error = message
                continue
            with suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                loop.call_soon_threadsafe(self._dispatch, message)
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(self._fail, self._obituary())

    def _dispatch(self, update: Update) -> None:
        self.load = update.load
        for key, token_id, cached_tokens, finish_reason in update.tokens:
            if key in self._outputs:
                self._outputs[key].put_nowait((token_id, cached_tokens, finish_reason))
        for key in update.endings.keys() & self._outputs.keys():
            self._outputs[key].put_nowait(update.endings[key])
        if update.failure:
            self._fail(update.failure)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for output in self._outputs.values():
            output.put_nowait(Ending("failed", "failed", 0, 0, self.failure))
        self._on_failure()

    def _obituary(self) -> str:
        return f"the engine's process ended with status {self._process.wait()}"
