"""Posts events in order, from files that outlast an outage or a restart. The URL is a secret, and never shown."""

import json
import logging
import threading
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self
from urllib.parse import urlsplit

import requests

from tracekit.errors import TracekitError
from tracekit.transport.watch.complaints import Complaints
from tracekit.transport.watch.state import Event, replacing

_TIMEOUT_S = 10
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 60
_MOST_WAITING = 1000
# These say that the event itself is at fault. Any other answer may be put right, as a wrong token can.
_HOPELESS = (400, 413, 415, 422)


def checked_url(url: str) -> str:
    with suppress(ValueError, requests.RequestException):
        requests.Request("POST", url).prepare()
        if urlsplit(url).scheme in ("http", "https"):
            return url
    raise TracekitError("the webhook must be a URL that starts with http:// or https://")


class Webhook:
    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = url, folder
        self.name = f"the webhook on {urlsplit(url).hostname}"
        self.num_failures = self.num_dropped = 0
        self._complain = Complaints()
        self._changed, self._is_stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._post_all, daemon=True)
        folder.mkdir(exist_ok=True)
        logging.getLogger("urllib3").setLevel(logging.CRITICAL)  # Its warnings quote the URL.

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        """A post that is under way is finished, or a restart would repeat it."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
        self._thread.join(2 * _TIMEOUT_S)

    def waiting(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"))

    def add(self, event: Event) -> None:
        with self._changed:
            waiting = self.waiting()
            with replacing(self._folder / f"{int(waiting[-1].stem) + 1 if waiting else 0:012}.json") as draft:
                draft.write_text(json.dumps(event))
            if len(waiting) >= _MOST_WAITING:
                self._drop(waiting[0], f"has {_MOST_WAITING:,} events waiting, so the oldest was dropped")
            self._changed.notify_all()

    def flush(self, patience_s: float) -> bool:
        """Whether none is waiting any more."""
        with self._changed:
            return self._changed.wait_for(lambda: not self.waiting(), patience_s)

    def _post_all(self) -> None:
        wait_s = _FIRST_WAIT_S
        while path := self._next():
            asked_s = self._post(path)
            with self._changed:
                self._changed.notify_all()
                if asked_s is not None:
                    self._changed.wait_for(lambda: self._is_stopping, min(max(asked_s, wait_s), _LONGEST_WAIT_S))
            wait_s = _FIRST_WAIT_S if asked_s is None else min(2 * wait_s, _LONGEST_WAIT_S)

    def _next(self) -> Path | None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopping or self.waiting())
            return None if self._is_stopping else self.waiting()[0]

    def _post(self, path: Path) -> float | None:
        """None if it is done with. Otherwise the seconds that the receiver asked us to wait."""
        try:
            with requests.post(
                self._url,
                data=path.read_bytes(),
                headers={"content-type": "application/json"},
                timeout=_TIMEOUT_S,
                allow_redirects=False,  # It would turn the post into a get, and look like success.
                stream=True,
            ) as reply:
                status, asked = reply.status_code, reply.headers.get("retry-after", "")
        except (OSError, ValueError) as error:
            self._fail(f"cannot be reached ({type(error).__name__})")  # Its message has the URL.
            return 0
        if 200 <= status < 300:
            path.unlink(missing_ok=True)
        elif status in _HOPELESS:
            self._drop(path, f"refused an event with HTTP {status}, so it was dropped")
        else:
            self._fail(f"answered HTTP {status}")
            return float(asked) if asked.isascii() and asked.isdigit() else 0
        return None

    def _fail(self, how: str) -> None:
        self.num_failures += 1
        self._complain(f"{self.name} {how}; events are kept, and it is tried again")

    def _drop(self, path: Path, why: str) -> None:
        self.num_dropped += 1
        self._complain(f"{self.name} {why}")
        path.unlink(missing_ok=True)
