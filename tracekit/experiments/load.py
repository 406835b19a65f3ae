"""Sends a workload to an API, and records a `client_request` span for each request."""

import asyncio
import secrets
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from instrumented_engine.clock import now_ns
from instrumented_engine.labels import MAX_VALUE_CHARACTERS, checked_labels
from instrumented_engine.telemetry.destinations import Destinations
from instrumented_engine.telemetry.spans import Span, SpanId
from tracekit.experiments.api_client import Api, Exchange
from tracekit.experiments.replay import Progress
from tracekit.formats.workloads.request import Request, Workload

CONVERSATION_HEADER = "x-conversation-id"

_LEAD_NS = 20_000_000  # Time to make up the first prompt.
_FLUSH_INTERVAL_S = 0.5
_HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F)))


@dataclass
class LoadOutcome:
    statuses: Counter[str] = field(default_factory=Counter)
    first_error: str | None = None
    num_sent: int = 0


class LoadRun:
    """Open-loop: each request is due at its time, however the server is doing."""

    def __init__(self, api: Api, destinations: Destinations, progress: Progress) -> None:
        self.outcome = LoadOutcome()
        self._api = api
        self._destinations = destinations
        self._progress = progress
        self._spans: list[Span] = []

    async def run(self, workload: Workload, *, concurrency: int | None, max_in_flight: int | None) -> None:
        """With `concurrency`, the loop is closed instead: a request is due when one of that many ends."""
        slots = asyncio.Semaphore(limit) if (limit := concurrency or max_in_flight) else None
        flusher = asyncio.create_task(self._flush_now_and_then())
        try:
            async with asyncio.TaskGroup() as tasks:
                origin_ns = now_ns() + _LEAD_NS
                for row, request in enumerate(workload):
                    route, body = self._api.body_for(request, row)
                    due_ns = origin_ns + request.arrival_ns
                    if slots and concurrency:
                        await slots.acquire()
                        due_ns = now_ns()
                    while (early_ns := due_ns - now_ns()) > 0:
                        await asyncio.sleep(early_ns / 1e9)
                    task = tasks.create_task(
                        self._send(request, row, route, body, due_ns, None if concurrency else slots)
                    )
                    if slots and concurrency:
                        task.add_done_callback(lambda _: slots.release())
                    await asyncio.sleep(0)  # In a burst, this one goes out before the next is made up.
        finally:
            flusher.cancel()
            self._flush()

    async def _send(
        self, request: Request, row: int, route: str, body: bytes, due_ns: int, slots: asyncio.Semaphore | None
    ) -> None:
        span_id = SpanId(secrets.randbits(128) or 1, secrets.randbits(64) or 1)
        request_id = quote(request.request_id or f"req-{row}", safe=_HEADER_SAFE, errors="replace")[:256]
        headers = {"traceparent": f"00-{span_id.trace_id:032x}-{span_id.span_id:016x}-01", "x-request-id": request_id}
        if request.conversation_id:
            headers[CONVERSATION_HEADER] = _header_value(request.conversation_id)
        exchange = Exchange(request_id, sent_ns=0)
        try:
            async with slots or nullcontext():
                exchange.sent_ns = now_ns()
                self.outcome.num_sent += 1
                await self._api.post(route, body, headers, exchange)
        finally:
            end_ns = exchange.end_ns or now_ns()
            attributes = _attributes(request, exchange, due_ns, end_ns)
            self._spans.append(Span("client_request", span_id, None, due_ns, end_ns, attributes, error=exchange.error))
            self.outcome.statuses[exchange.status] += 1
            if exchange.error and not self.outcome.first_error:
                self.outcome.first_error = ": ".join(filter(None, (exchange.error, exchange.error_detail)))

    async def _flush_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_S)
            self._flush()
            self._progress(self.outcome.num_sent, self.outcome.statuses.total())

    def _flush(self) -> None:
        spans, self._spans = self._spans, []
        self._destinations.put(spans)


def _header_value(text: str) -> str:
    """As it is wherever HTTP allows, so that the server's label equals the client's."""
    return (text if text.isprintable() else quote(text, safe=_HEADER_SAFE, errors="replace"))[:MAX_VALUE_CHARACTERS]


def _attributes(request: Request, exchange: Exchange, due_ns: int, end_ns: int) -> dict[str, Any]:
    details = exchange.usage.get("prompt_tokens_details")
    counts = {
        "input_tokens": exchange.usage.get("prompt_tokens", request.input_tokens),
        "output_tokens": exchange.usage.get("completion_tokens"),
        "cache_read.input_tokens": details.get("cached_tokens") if isinstance(details, dict) else None,
    }
    return {
        **dict(checked_labels(request.labels)),
        **exchange.server_timings,
        "gen_ai.response.id": exchange.response_id,
        "gen_ai.response.finish_reasons": [str(exchange.finish_reason or exchange.status)],
        "tracekit.request.status": exchange.status,
        "tracekit.client.send_delay_ns": (exchange.sent_ns or end_ns) - due_ns,
        "tracekit.client.token_offsets_ns": [time_ns - due_ns for time_ns in exchange.token_times_ns],
        **{f"gen_ai.usage.{name}": n for name, n in counts.items() if type(n) is int and 0 <= n < 2**40},
    }
