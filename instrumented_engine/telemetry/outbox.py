"""Delivers spans to one destination on a thread of its own, so that a slow one holds up nothing else."""

import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from instrumented_engine.telemetry.backlog import Backlog
from instrumented_engine.telemetry.retries import with_retries
from instrumented_engine.telemetry.span_file import SpanFile
from instrumented_engine.telemetry.spans import Span, loss_span

_logger = logging.getLogger(__name__)


class Undelivered(Exception):
    """Sending these spans again would not help."""

    def __init__(self, reason: str, num_spans: int) -> None:
        super().__init__(reason)
        self.num_spans = num_spans


class Destination(Protocol):
    name: str
    patience_s: float
    """At the end, how long to wait for it while it takes nothing."""

    def send(self, spans: list[Span]) -> None:
        """Raises `OSError` if it is worth trying again, and otherwise `Undelivered`."""


class Outbox:
    def __init__(self, destination: Destination, resource: Mapping[str, Any]) -> None:
        self._destination = destination
        self._resource = resource
        self._backlog = Backlog()
        self._changed = threading.Condition()
        self._sending: list[Span] = []
        self._trouble: str | None = None
        self._loss_reason: str | None = None
        self._num_lost = self._num_lost_and_counted = 0
        self._last_end_ns = 0
        self._progress_s = time.monotonic()
        threading.Thread(target=self._deliver_forever, daemon=True).start()

    def put(self, spans: list[Span]) -> None:
        if not spans:
            return
        with self._changed:
            self._last_end_ns = max(self._last_end_ns, spans[-1].end_ns)
            if not self._backlog.try_append(self._with_count_of_lost(spans)):
                self._lose(len(spans), "it fell too far behind, with no room left on disk")
            else:
                self._num_lost_and_counted = self._num_lost
            self._changed.notify_all()

    def close(self) -> str | None:
        """Waits for as long as the destination keeps taking spans. Returns what went missing, if anything."""
        name, problems = self._destination.name, []
        with self._changed:
            self._progress_s = time.monotonic()
            if self._drain() and (count := self._with_count_of_lost([])):
                self._backlog.try_append(count)
                self._changed.notify_all()
                self._drain()
            if self._loss_reason:
                problems.append(f"{self._num_lost:,} did not reach {name}, because {self._loss_reason}")
            if self._sending or self._backlog:
                problems.append(f"{name} {self._trouble or 'is not taking any'}; {self._rescue()}")
        return "; ".join(problems) or None

    def _drain(self) -> bool:
        while self._sending or self._backlog:
            if time.monotonic() - self._progress_s > self._destination.patience_s:
                return False
            self._changed.wait(0.1)
        return True

    def _rescue(self) -> str:
        try:
            handle, name = tempfile.mkstemp(prefix="tracekit-undelivered-", suffix=".jsonl.gz")
            os.close(handle)
            file = SpanFile(Path(name), self._resource)
            file.send(self._with_count_of_lost(self._sending))
            while self._backlog:
                file.send(self._backlog.pop())
        except OSError as error:
            return f"the rest could not be saved either: {error}"
        return f"the rest are saved in {name}"

    def _with_count_of_lost(self, spans: list[Span]) -> list[Span]:
        uncounted = self._num_lost - self._num_lost_and_counted
        return [loss_span(self._last_end_ns, spans=uncounted), *spans] if uncounted else spans

    def _lose(self, num_spans: int, reason: str) -> None:
        if self._loss_reason is None:
            _logger.warning("spans for %s are being lost, because %s", self._destination.name, reason)
        self._num_lost += num_spans
        self._loss_reason = reason

    def _deliver_forever(self) -> None:
        while True:
            with self._changed:
                self._sending, self._progress_s = [], time.monotonic()
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._backlog)
                self._sending = self._backlog.pop()
            self._deliver(self._sending)

    def _deliver(self, spans: list[Span]) -> None:
        try:
            with_retries(lambda: self._send(spans), patience_s=math.inf, retry_on=OSError)
        except Undelivered as refusal:
            with self._changed:
                self._lose(refusal.num_spans, str(refusal))
        self._trouble = None

    def _send(self, spans: list[Span]) -> None:
        try:
            self._destination.send(spans)
        except OSError as error:
            if self._trouble is None:
                _logger.warning("%s is failing, so its spans are kept for later: %s", self._destination.name, error)
            self._trouble = f"is failing with {error}"
            raise
