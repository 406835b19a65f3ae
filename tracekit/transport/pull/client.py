"""HTTP to one backend. Its credentials come from the environment, go to no other address, and are in no message."""

import base64
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import requests

from instrumented_engine.errors import EngineError
from instrumented_engine.telemetry.otlp_settings import parse_headers
from instrumented_engine.telemetry.retries import Unavailable, root_cause, seconds_to_wait, with_retries
from tracekit.errors import TracekitError

TOKEN, USER, PASSWORD, HEADERS = (f"TRACEKIT_PULL_{name}" for name in ("TOKEN", "USER", "PASSWORD", "HEADERS"))

Parameters = Mapping[str, str | int]

_RETRYABLE = (429, 502, 503, 504)
_DENIED = (401, 403, 407, 516)  # The last is older ClickHouse's.
_TIMEOUTS_S = (10, 300)  # To connect, and for a search of cold storage.
_MOST_QUOTED = 300
_CREDENTIALS = f"{TOKEN}, or {USER} and {PASSWORD}, or {HEADERS}"


class Refusal(TracekitError):
    """The server answered, but not with what was asked for."""

    def __init__(self, message: str, status: int, content: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.content = content
        """For a backend to examine. It may hold credentials, so show it only through `Client.quoted`."""

    @property
    def is_about_access(self) -> bool:
        return self.status in _DENIED or 300 <= self.status < 400


class Client:
    def __init__(self, url: str, retry_s: float = 30, given_headers: Mapping[str, str] | None = None) -> None:
        self.name = _base_url(url)
        self._retry_s = retry_s
        self._has_answered = False
        headers, self._secrets = _credentials(given_headers or {})
        self._session = requests.Session()
        self._session.headers.update({"accept": "application/json", **headers})
        if "authorization" in headers:  # Or requests would put an entry of ~/.netrc in its place.
            self._session.auth = lambda request: request

    def close(self) -> None:
        self._session.close()

    def read(self, path: str, parameters: Parameters | None = None, body: str | None = None) -> bytes:
        """With a body, it is a POST."""
        try:
            return with_retries(partial(self._attempt, path, parameters, body), self._retry_s)
        except Unavailable as error:
            raise TracekitError(f"{self.name} failed with {error}") from None

    def json(self, path: str, parameters: Parameters | None = None) -> dict[str, Any]:
        content = self.read(path, parameters)
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(content), dict):
                return document
        raise Refusal(f"{self.name}{path} did not answer with a JSON object, but with: {self.quoted(content)}", 200)

    def json_if_served(self, path: str, parameters: Parameters | None = None) -> dict[str, Any]:
        """Empty if the server has no such API. Some answer any path with their home page."""
        try:
            return self.json(path, parameters)
        except Refusal as refusal:
            if refusal.status not in (200, 400, 404, 405, 410, 501):
                raise
            return {}

    def quoted(self, said: bytes | str) -> str:
        """Some of a server's words, which may repeat what it was sent."""
        text = said.decode(errors="replace") if isinstance(said, bytes) else said
        if text.lstrip().lower().startswith(("<!doctype", "<html")):
            return "a web page"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text[: 10 * _MOST_QUOTED].split())[:_MOST_QUOTED] or "nothing"

    def _attempt(self, path: str, parameters: Parameters | None, body: str | None) -> bytes:
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                self.name + path,
                params=parameters,
                data=body and body.encode(),
                timeout=_TIMEOUTS_S,
                allow_redirects=False,
            )
        except (OSError, ValueError) as error:
            cause = self.quoted(root_cause(error))
            if self._has_answered and isinstance(error, OSError):
                raise Unavailable(cause) from None
            raise TracekitError(f"cannot reach {self.name}: {cause}") from None
        self._has_answered = True
        if (status := response.status_code) == 200:
            return response.content
        if 300 <= status < 400:
            target = self.quoted(_address(urljoin(response.url, response.headers.get("location", ""))))
            advice = f"give the address that it leads to, or if that is a login page, set {_CREDENTIALS}"
            raise Refusal(f"{self.name}{path} redirects to {target}, and a pull follows no redirect: {advice}", status)
        reason = f"HTTP {status}: {self.quoted(response.content)}"
        if status in _RETRYABLE:
            raise Unavailable(reason, seconds_to_wait(response.headers.get("retry-after", "0")))
        if status in _DENIED:
            advice = "check" if self._secrets else "set"
            raise Refusal(f"{self.name} denied access ({reason}): {advice} {_CREDENTIALS}", status)
        raise Refusal(f"{self.name}{path} answered {reason}", status, response.content)


def _base_url(url: str) -> str:
    """Errors do not quote it, since it may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if "@" in url or parts.query:
            raise TracekitError(f"the URL may hold no user, password or query. Credentials go in {_CREDENTIALS}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return _without_secrets(parts).rstrip("/")
    raise TracekitError("a backend's URL looks like http://127.0.0.1:16686")


def _address(url: str) -> str:
    return _without_secrets(urlsplit(url))


def _without_secrets(parts: SplitResult) -> str:
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _credentials(given_headers: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The headers, and every text to keep out of messages, longest first."""
    token, user, password = os.environ.get(TOKEN, "").strip(), os.environ.get(USER, ""), os.environ.get(PASSWORD, "")
    if token and (user or password):
        raise TracekitError(f"set either {TOKEN} or {USER} and {PASSWORD}, not both")
    if not (token.isascii() and token.isprintable()):
        raise TracekitError(f"{TOKEN} is not printable ASCII")
    try:
        listed = parse_headers([unquote(pair) for pair in os.environ.get(HEADERS, "").split(",") if pair.strip()])
    except EngineError as error:
        raise TracekitError(f"in {HEADERS}, {error}") from None
    if token:
        listed["authorization"] = f"Bearer {token}"
    elif user or password:
        listed["authorization"] = f"Basic {base64.b64encode(os.fsencode(f'{user}:{password}')).decode()}"
    listed |= {name.lower(): text for name, text in given_headers.items()}
    # A tenant's number is no secret, and hiding each 1 would garble a message.
    secrets = {password, *(part for text in listed.values() for part in _parts_of(text) if len(part) > 2)} - {""}
    secrets |= {form for one in secrets for form in (json.dumps(one)[1:-1], quote(os.fsencode(one), safe=""))}
    return listed, sorted(secrets, key=len, reverse=True)


def _parts_of(header_value: str) -> list[str]:
    """A server may repeat only what follows a scheme such as ApiKey, or one cookie, or the password that it decoded."""
    scheme, _, rest = header_value.partition(" ")
    parts = [header_value, rest.strip(), *re.findall(r'=\s*"?([^\s;,"=][^\s;,"]*)', header_value)]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            parts.append(os.fsdecode(base64.b64decode(rest)).partition(":")[2])
    return parts
