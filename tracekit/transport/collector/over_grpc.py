"""OTLP over gRPC, which is what vLLM and SGLang send by default."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tracekit.errors import TracekitError
from tracekit.transport.collector.receiver import Receiver
from tracekit.transport.listening import address, bind

_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


def start_server(receiver: Receiver, host: str, port: int) -> tuple[Any, int]:
    """The running server, and its port."""

    def export(body: bytes, context: Any) -> bytes:
        try:
            return receiver.accept(ExportTraceServiceRequest.FromString(body)).SerializeToString()
        except DecodeError:
            raise context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not an OTLP trace request") from None
        except OSError as error:
            raise context.abort(
                grpc.StatusCode.UNAVAILABLE, f"the spans could not be written: {error.strerror}"
            ) from None

    handler = grpc.method_handlers_generic_handler(_SERVICE, {"Export": grpc.unary_unary_rpc_method_handler(export)})
    options = [
        ("grpc.max_receive_message_length", receiver.max_request_bytes),  # gRPC applies it after decompression too.
        ("grpc.so_reuseport", 0),  # Or a second collector would silently take half of the spans.
    ]
    server = grpc.server(ThreadPoolExecutor(4), [handler], options=options)
    bind(host, port).close()  # gRPC would log its own lines, and not say why.
    try:
        port = server.add_insecure_port(address(host, port))
    except RuntimeError as error:
        raise TracekitError(f"cannot listen on {address(host, port)}") from error
    server.start()
    return server, port
