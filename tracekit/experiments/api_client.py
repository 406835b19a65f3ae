"""Sends one request to an OpenAI-compatible API, and notes when each token arrives."""

import json
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from instrumented_engine.clock import now_ns
from instrumented_engine.errors import first_line
from instrumented_engine.records import Status
from tracekit.errors import TracekitError
from tracekit.experiments.calibration import words_for
from tracekit.formats.server_timings import server_timings
from tracekit.formats.workloads.request import Request, synthetic_prompt

# Every vocabulary has this many tokens, and no API says how many more.
_SAFE_VOCAB_SIZE = 256
# These can count tokens in every chunk, so that a chunk with several, or with no text, is timed rightly.
_COUNTING_SERVERS = {"tracekit", "vllm", "sglang"}
_MAX_EVENT_BYTES = 4 * 2**20
_MAX_TOKENS_PER_CHUNK = 100_000


@dataclass
class Exchange:
    response_id: str
    sent_ns: int
    end_ns: int = 0
    token_times_ns: list[int] = field(default_factory=list)
    status: Status = "aborted"
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    server_timings: dict[str, int] = field(default_factory=dict)
    """Attributes for its span."""
    error: str | None = None
    """Safe for a span."""
    error_detail: str = ""
    """The server's words, which may quote the prompt."""


@dataclass(frozen=True, kw_only=True)
class Api:
    session: aiohttp.ClientSession
    base_url: str
    model: str
    max_context_tokens: int | None
    counts_tokens: bool
    use_chat: bool
    send_text: bool
    may_ignore_eos: bool = True
    reuses_connections: bool = True

    @classmethod
    async def discover(
        cls, session: aiohttp.ClientSession, url: str, model: str | None, *, use_chat: bool, send_text: bool
    ) -> Self:
        base_url = _base_url(url)
        cards = await _model_cards(session, base_url, is_needed=model is None)
        card = next((card for card in cards if model in (None, card["id"])), {})
        if not card and any(str(other.get("owned_by")) in _COUNTING_SERVERS for other in cards):
            raise TracekitError(f"{base_url} has no model {model!r}; it has {', '.join(c['id'] for c in cards)}")
        context = card.get("max_model_len")
        return cls(
            session=session,
            base_url=base_url,
            model=model or card["id"],
            max_context_tokens=context if isinstance(context, int) else None,
            counts_tokens=str(card.get("owned_by")) in _COUNTING_SERVERS,
            use_chat=use_chat or urlsplit(url).path.rstrip("/").endswith("/chat/completions"),
            send_text=send_text,
            # llama.cpp closes a connection after a stream without saying so, which fails the next request on it.
            reuses_connections=all(other.get("owned_by") != "llamacpp" for other in cards),
        )

    def body_for(self, request: Request, row: int) -> tuple[str, bytes]:
        """The route, and what to post to it."""
        prompt: Any = request.prompt
        if prompt is None:
            prompt = synthetic_prompt(request, row, _SAFE_VOCAB_SIZE)
            prompt = words_for(prompt) if self.use_chat or self.send_text else prompt
        if self.use_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
        optional = {
            "ignore_eos": (request.ignore_eos and self.may_ignore_eos) or None,
            "top_p": request.top_p if request.top_p < 1 else None,
            "seed": request.seed,
            "cache_salt": request.cache_salt,
            "truncate_prompt_tokens": request.keep_last_tokens,
            "user": request.user,
        }
        body = {
            "model": self.model,
            "messages" if is_chat else "prompt": prompt,
            "max_tokens": request.output_tokens,
            "temperature": request.temperature,
            "stream": True,
            "stream_options": {"include_usage": True}
            | ({"continuous_usage_stats": True} if self.counts_tokens else {}),
            **{name: setting for name, setting in optional.items() if setting is not None},
        }
        return "/chat/completions" if is_chat else "/completions", json.dumps(body).encode()

    async def post(self, route: str, body: bytes, headers: dict[str, str], exchange: Exchange) -> None:
        """Fills in `exchange` as it goes, so that a cancelled call leaves what it saw."""
        headers = {"content-type": "application/json", "accept-encoding": "identity", **headers}
        if not self.reuses_connections:
            headers["connection"] = "close"
        try:
            url = self.base_url + route
            async with self.session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    exchange.status = "refused" if 400 <= response.status < 500 else "failed"
                    exchange.error = f"HTTP {response.status}"
                    exchange.error_detail = _error_message(await response.content.read(2000))
                else:
                    await self._read_events(response.content, exchange)
        except TimeoutError:
            exchange.error = "the client gave up waiting"
        except (aiohttp.ClientError, _BadStream) as error:
            exchange.status, exchange.error_detail = "failed", first_line(error)
            exchange.error = "the stream was broken" if isinstance(error, _BadStream) else "the connection failed"
        finally:
            exchange.end_ns = now_ns()

    async def _read_events(self, stream: aiohttp.StreamReader, exchange: Exchange) -> None:
        rest, is_done = b"", False
        async for data in stream.iter_any():
            arrived_ns = now_ns()
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > _MAX_EVENT_BYTES:
                raise _BadStream("an event was over 4 MiB")
            for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                is_done = is_done or payload == b"[DONE]"
                if payload and not is_done:
                    self._take_event(payload, arrived_ns, exchange)
        if not (is_done or exchange.finish_reason):
            raise _BadStream("it ended early" if exchange.token_times_ns else "the answer held no server-sent events")
        if not (exchange.token_times_ns or exchange.finish_reason):
            raise _BadStream("it held no token")
        exchange.status = "ok"

    def _take_event(self, payload: bytes, arrived_ns: int, exchange: Exchange) -> None:
        try:
            event = json.loads(payload)
            if event.get("error"):
                raise _BadStream(_error_message(payload))
            exchange.response_id = str(event.get("id") or exchange.response_id)
            exchange.usage = dict(event.get("usage") or exchange.usage)
            exchange.server_timings |= server_timings(event.get("timings")) | server_timings(event.get("metrics"))
            for choice in event.get("choices") or ():
                exchange.finish_reason = choice.get("finish_reason") or exchange.finish_reason
                delta = choice.get("delta") or {}
                parts = (delta.get(name) for name in ("content", "reasoning_content", "reasoning", "tool_calls"))
                num_new = int(bool(choice.get("text")) or any(parts))
                if self.counts_tokens and event.get("usage"):
                    num_new = event["usage"]["completion_tokens"] - len(exchange.token_times_ns)
                exchange.token_times_ns += [arrived_ns] * min(num_new, _MAX_TOKENS_PER_CHUNK)
        except (ValueError, AttributeError, TypeError, KeyError, RecursionError):
            raise _BadStream("an event was not in OpenAI's form") from None


class _BadStream(Exception):
    pass


def _base_url(url: str) -> str:
    """From a host, a base ending in /v1, or a whole route."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.username or parts.query:
        raise TracekitError("--url looks like http://127.0.0.1:8000, with no password or query; see also --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return parts._replace(path=path or "/v1", fragment="").geturl()


async def _model_cards(session: aiohttp.ClientSession, base_url: str, *, is_needed: bool) -> list[dict[str, Any]]:
    url = f"{base_url}/models"
    try:
        async with session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(total=30)) as response:
            status, body = response.status, await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TracekitError(f"cannot reach {url}: {first_line(error)}") from error
    if status == 401:
        raise TracekitError(f"{url} wants another API key (--api-key): {_error_message(body)}")
    try:
        cards = [{**card, "id": str(card["id"])} for card in json.loads(body)["data"]]
    except (ValueError, TypeError, KeyError):
        cards = []  # A gateway may not list its models.
    if is_needed and not cards:
        raise TracekitError(f"{url} lists no model (HTTP {status}); name one with --model")
    return cards


def _error_message(body: bytes) -> str:
    try:
        document = json.loads(body)
        return str(document.get("error", document)["message"])[:300]
    except (ValueError, AttributeError, TypeError, KeyError):
        return " ".join(body[:300].decode(errors="replace").split())
