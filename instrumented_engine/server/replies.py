"""A generation as OpenAI's JSON, whole or as server-sent events."""

import json
from typing import Any

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from instrumented_engine.server.generation import Call, Frontend, Generation
from instrumented_engine.server.schema import ApiError

# The second stops nginx from holding the stream back.
_STREAM_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no", "cache-control": "no-cache"}


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> Response:
    extra = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(error.status, {})
    return Response(json.dumps(error.body), error.status, {**(headers or {}), **extra}, "application/json")


class Reply(Response):
    """Generates while it is being sent, so that it sees both the last byte and a client that has gone."""

    def __init__(self, frontend: Frontend, call: Call, model: str) -> None:
        super().__init__()
        self._frontend = frontend
        self._call = call
        self._model = model
        self._id_header = {"x-request-id": call.request_id}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._frontend.generating(self._call) as generation, anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                await (self._stream if self._call.body.stream else self._send_whole)(generation, scope, receive, send)
                tasks.cancel_scope.cancel()
        except ApiError as refusal:
            await error_response(refusal, self._id_header)(scope, receive, send)

    async def _send_whole(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            text = "".join([piece async for piece in generation])
        except ApiError as failure:
            await error_response(failure, self._id_header)(scope, receive, send)
            return
        content = {"message": {"role": "assistant", "content": text}} if self._call.is_chat else {"text": text}
        document = self._document([_choice(content, generation.finish_reason)], generation.usage)
        generation.status = "ok"
        await Response(json.dumps(document), 200, self._id_header, "application/json")(scope, receive, send)

    async def _stream(self, generation: Generation, _: Scope, __: Receive, send: Send) -> None:
        async def event(data: str, *, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last})

        options = self._call.body.stream_options
        headers = [(name.encode(), text.encode()) for name, text in {**_STREAM_HEADERS, **self._id_header}.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for text in generation:
                # The role comes with the first token: many load generators time the first chunk, whatever it holds.
                delta = {"role": "assistant", "content": text} if generation.output_tokens == 1 else {"content": text}
                choice = _choice({"delta": delta} if self._call.is_chat else {"text": text}, generation.finish_reason)
                usage = generation.usage if options.continuous_usage_stats else None
                await event(json.dumps(self._document([choice], usage)))
        except ApiError as failure:
            await event(json.dumps(failure.body), is_last=True)
            return
        if options.include_usage:
            await event(json.dumps(self._document([], generation.usage)))
        generation.status = "ok"
        await event("[DONE]", is_last=True)

    def _document(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> dict[str, Any]:
        chat_kind = "chat.completion.chunk" if self._call.body.stream else "chat.completion"
        return {
            "id": self._call.request_id,
            "object": chat_kind if self._call.is_chat else "text_completion",
            "created": self._call.arrival_ns // 10**9,
            "model": self._model,
            "choices": choices,
            "usage": usage,
        }


def _choice(content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
