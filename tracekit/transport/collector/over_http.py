"""OTLP over HTTP: protobuf or JSON, compressed or not."""

import asyncio
import zlib

from fastapi import FastAPI, Request, Response
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import ClientDisconnect

from tracekit.formats.otlp import request_from_json
from tracekit.transport.collector.receiver import Receiver

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def create_app(receiver: Receiver) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.post("/v1/traces")
    async def export(request: Request) -> Response:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            if kind not in (_PROTOBUF, _JSON):
                raise _Refusal(415, f"the content type must be {_PROTOBUF} or {_JSON}")
            body = await _read(request, receiver)
            encoding = request.headers.get("content-encoding", "identity").lower()
            return _respond(await asyncio.to_thread(_accept, receiver, body, kind, encoding), 200, kind)
        except _Refusal as refusal:
            return _respond(Status(message=str(refusal)), refusal.status, kind)

    return app


async def _read(request: Request, receiver: Receiver) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > receiver.max_request_bytes:
                raise _Refusal(413, receiver.too_large)
    except ClientDisconnect:
        raise _Refusal(400, "the body was cut off") from None
    return bytes(body)


def _accept(receiver: Receiver, body: bytes, kind: str, encoding: str) -> Message:
    if encoding not in ("identity", "gzip", "deflate"):
        raise _Refusal(415, "the content encoding must be gzip, deflate or none")
    try:
        body = body if encoding == "identity" else _decompress(body, receiver)
        request = request_from_json(body or b"{}") if kind == _JSON else ExportTraceServiceRequest.FromString(body)
    except (ValueError, DecodeError, zlib.error) as error:
        raise _Refusal(400, f"not an OTLP trace request: {str(error)[:300]!a}") from error
    try:
        return receiver.accept(request)
    except OSError as error:
        raise _Refusal(503, f"the spans could not be written: {error.strerror}") from error


def _decompress(body: bytes, receiver: Receiver) -> bytes:
    """Never further than the limit, however well it compresses."""
    plain = bytearray()
    while body:
        member = zlib.decompressobj(_GZIP_OR_ZLIB)
        plain += member.decompress(body, receiver.max_request_bytes + 1 - len(plain))
        if len(plain) > receiver.max_request_bytes:
            raise _Refusal(413, receiver.too_large)
        if not member.eof:
            raise ValueError("the compressed data is cut off")
        body = member.unused_data
    return bytes(plain)


def _respond(message: Message, status: int, kind: str) -> Response:
    if kind == _PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=_PROTOBUF)
    return Response(MessageToJson(message, indent=None), status, media_type=_JSON)
