"""Runs both protocols until a signal."""

import signal
import socket
from collections.abc import Callable

import uvicorn

from tracekit.transport.collector.over_grpc import start_server
from tracekit.transport.collector.over_http import create_app
from tracekit.transport.collector.receiver import Receiver

_DRAIN_S = 5


def serve(receiver: Receiver, http_listener: socket.socket, grpc_port: int, on_ready: Callable[[int], None]) -> None:
    """`on_ready` is told the gRPC port."""
    settings = uvicorn.Config(create_app(receiver), log_config=None, lifespan="off", timeout_graceful_shutdown=_DRAIN_S)
    http_server = uvicorn.Server(settings)
    # uvicorn raises the signal again once it has drained, which would cut gRPC's calls short.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: setattr(http_server, "should_exit", True))
    grpc_server, grpc_port = start_server(receiver, http_listener.getsockname()[0], grpc_port)
    try:
        http_listener.listen()
        on_ready(grpc_port)
        http_server.run([http_listener])
    finally:
        grpc_server.stop(_DRAIN_S).wait()
