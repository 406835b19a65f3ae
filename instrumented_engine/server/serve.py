"""Starts the engine's process and the HTTP server, and on a signal drains the one and flushes the other."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from instrumented_engine.config import EngineConfig, Pools, TraceConfig
from instrumented_engine.errors import EngineError
from instrumented_engine.server.app import ApiConfig, create_app
from instrumented_engine.server.generation import Frontend
from instrumented_engine.server.remote_engine import RemoteEngine
from instrumented_engine.telemetry.metrics import ServerMetrics

_LAST_WORDS_S = 2


class _DrainingServer(uvicorn.Server):
    """When its patience runs out, open requests get an error that says so, not a cut connection."""

    def __init__(self, app: ASGIApp, engine: RemoteEngine, drain_s: int) -> None:
        grace_s = drain_s + _LAST_WORDS_S
        super().__init__(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=grace_s))
        self._engine, self._drain_s = engine, drain_s

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:  # A second signal cuts the wait short, and still in good order.
            asyncio.get_running_loop().call_soon_threadsafe(self._engine.abort_all)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._engine.num_open and not self._engine.failure:
            words = "waiting up to %d s for open requests (%d); signal again to end them now"
            logging.getLogger(__name__).warning(words, self._drain_s, self._engine.num_open)
        asyncio.get_running_loop().call_later(self._drain_s, self._engine.abort_all)
        await super().shutdown(sockets)


def serve(
    listener: socket.socket,
    model: str,
    load_options: dict[str, Any],
    config: EngineConfig,
    trace: TraceConfig | None,
    pools: Pools | None,
    api: ApiConfig,
    on_ready: Callable[[], None],
) -> None:
    """`listener` is bound, and starts listening once the model is ready."""
    with closing(RemoteEngine(model, load_options, config, trace, pools)) as engine:
        from instrumented_engine.model.loading import load_codec  # Slow, so it overlaps the engine's own start.

        limits, vocab_size, resource = engine.wait_until_ready()
        codec = load_codec(model, vocab_size, trust_remote_code=load_options["trust_remote_code"])
        with closing(ServerMetrics(resource, lambda: engine.load)) as metrics:
            frontend = Frontend(engine, codec, limits, metrics, api.max_queued)
            app = create_app(api, engine, frontend, metrics, limits.max_context_tokens)
            asyncio.run(_run(_DrainingServer(app, engine, api.drain_s), listener, engine, on_ready))
        if engine.failure:
            raise EngineError(engine.failure)


async def _run(
    server: uvicorn.Server, listener: socket.socket, engine: RemoteEngine, on_ready: Callable[[], None]
) -> None:
    def stop(*_: object) -> None:
        server.should_exit = True

    # These apply once uvicorn has ended, so that no signal cuts the writing of spans short.
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    engine.attach(on_failure=stop)
    gc.collect()
    gc.freeze()  # A full collection of all that torch imported would stall every stream.
    listener.listen(server.config.backlog)
    on_ready()
    try:
        await server.serve([listener])
    finally:
        gc.unfreeze()
