"""The routes, the API key, and the limit on a body's size."""

import hmac
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from instrumented_engine.clock import now_ns
from instrumented_engine.server.generation import Call, Frontend
from instrumented_engine.server.label_headers import LabelHeaders
from instrumented_engine.server.remote_engine import RemoteEngine
from instrumented_engine.server.replies import Reply, error_response
from instrumented_engine.server.schema import ApiError, ChatRequest, CompletionRequest
from instrumented_engine.telemetry.metrics import ServerMetrics

_MAX_ID_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class ApiConfig:
    model_name: str
    api_key: str | None = field(repr=False)
    max_body_bytes: int
    max_queued: int
    drain_s: int
    label_headers: LabelHeaders


def create_app(
    config: ApiConfig, engine: RemoteEngine, frontend: Frontend, metrics: ServerMetrics, max_context_tokens: int
) -> FastAPI:
    async def require_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), (config.api_key or "").encode())
        if config.api_key and not is_right:
            raise ApiError(401, "invalid_api_key", "Send the server's API key as: Authorization: Bearer KEY")

    def require_model(name: str | None) -> None:
        if name not in (None, config.model_name):
            raise ApiError(404, "model_not_found", f"This server has only the model {config.model_name}.", "model")

    async def reply(request: Request, kind: type[CompletionRequest | ChatRequest], id_prefix: str) -> Response:
        arrival_ns = now_ns()
        request_id = request.headers.get("x-request-id") or f"{id_prefix}-{uuid.uuid4().hex[:24]}"
        if len(request_id) > _MAX_ID_CHARACTERS or not (request_id.isascii() and request_id.isprintable()):
            limit = f"at most {_MAX_ID_CHARACTERS} characters of printable ASCII"
            raise ApiError(400, "invalid_value", f"X-Request-Id must be {limit}.")
        body = kind.parse(await _read_body(request, config.max_body_bytes))
        require_model(body.model)
        labels = config.label_headers.labels(request.headers.raw, body.user)
        call = Call(body, request_id, arrival_ns, request.headers.get("traceparent"), labels)
        return Reply(frontend, call, config.model_name)

    card = {"id": config.model_name, "object": "model", "created": int(time.time()), "owned_by": "tracekit"}
    card["max_model_len"] = max_context_tokens
    # The interactive docs would load from a CDN.
    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(require_key)])

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await reply(request, CompletionRequest, "cmpl")

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await reply(request, ChatRequest, "chatcmpl")

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        require_model(name)
        return card

    @guarded.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.for_prometheus(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if engine.failure:
            raise ApiError(503, "engine_failed", "The engine has stopped.")
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def explain(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def explain_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path[:200]}"
        return error_response(ApiError(error.status_code, "unknown_url", message), dict(error.headers or {}))

    app.include_router(guarded)
    return app


async def _read_body(request: Request, limit_bytes: int) -> bytes:
    too_large = ApiError(413, "request_too_large", f"The body is over the limit of {limit_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit_bytes:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "invalid_json", "The body was cut off.") from None
    return bytes(body)
