"""A small router in front of the replicas. It passes each stream on as it comes."""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from tracekit.experiments.load import CONVERSATION_HEADER
from tracekit.transport import listening

_FORWARDED_HEADERS = ("content-type", "traceparent", "x-request-id", CONVERSATION_HEADER)


class Router:
    """Replicas take turns. If `is_sticky`, a conversation stays on the one that had its first request."""

    def __init__(self, urls: Sequence[str], *, is_sticky: bool) -> None:
        self._turns = itertools.cycle(urls)
        self._is_sticky = is_sticky
        self._homes: dict[str, str] = {}

    def choose(self, conversation: str | None) -> str:
        if not (self._is_sticky and conversation):
            return next(self._turns)
        if conversation not in self._homes:
            self._homes[conversation] = next(self._turns)
        return self._homes[conversation]

    @asynccontextmanager
    async def listening(self, session: aiohttp.ClientSession) -> AsyncIterator[str]:
        """Yields its URL, on loopback."""

        async def forward(request: web.Request) -> web.StreamResponse:
            return await _forward(request, self.choose(request.headers.get(CONVERSATION_HEADER)), session)

        app = web.Application()
        app.router.add_get("/v1/models", forward)
        app.router.add_post("/v1/completions", forward)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            with listening.bind(listening.LOOPBACK, 0) as listener:
                await web.SockSite(runner, listener.dup()).start()
                yield listening.url_of(listener)
        finally:
            await runner.cleanup()


async def _forward(request: web.Request, url: str, session: aiohttp.ClientSession) -> web.StreamResponse:
    headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
    try:
        upstream = await session.request(request.method, url + request.path, data=await request.read(), headers=headers)
    except aiohttp.ClientError:
        return web.Response(status=502, text="the replica did not answer")
    async with upstream:
        response = web.StreamResponse(status=upstream.status, headers={"content-type": upstream.content_type})
        with suppress(aiohttp.ClientError, ConnectionError):  # The client sees for itself that the stream was cut.
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                await response.write(data)
        return response
