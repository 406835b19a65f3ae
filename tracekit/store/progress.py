"""Says on standard error what a long piece of work is doing. Short ones say nothing."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

PROGRESS_VARIABLE = "TRACEKIT_PROGRESS"

_QUIET_S = 2.0
_REPEAT_S = 10.0


@dataclass
class Activity:
    text: str
    """It may be changed as the work goes on. It is printed as it is, so it must hold no text from a trace."""


_activities: ContextVar[list[Activity] | None] = ContextVar("activities", default=None)


@contextmanager
def working(text: str) -> Iterator[Activity]:
    """These nest, and the innermost is the one reported. Also a decorator."""
    with _reporting() as activities:
        activities.append(activity := Activity(text))
        try:
            yield activity
        finally:
            activities.pop()


@contextmanager
def quietly() -> Iterator[None]:
    """Work inside is not reported, so the activity around it is."""
    token = _activities.set([])
    try:
        yield
    finally:
        _activities.reset(token)


@contextmanager
def _reporting() -> Iterator[list[Activity]]:
    if (activities := _activities.get()) is not None or os.environ.get(PROGRESS_VARIABLE) == "0":
        yield [] if activities is None else activities
        return
    activities, done = [], threading.Event()
    token = _activities.set(activities)
    reporter = threading.Thread(target=_report, args=(activities, done), daemon=True)
    reporter.start()
    try:
        yield activities
    finally:
        done.set()
        reporter.join()
        _activities.reset(token)


def _report(activities: list[Activity], done: threading.Event) -> None:
    start_s, said, said_s = time.monotonic(), "", 0.0
    while not done.wait(_QUIET_S):
        elapsed_s = time.monotonic() - start_s
        for activity in activities[-1:]:
            if activity.text != said or elapsed_s - said_s >= _REPEAT_S:
                said, said_s = activity.text, elapsed_s
                print(f"[{elapsed_s:.0f} s] {said}", file=sys.stderr, flush=True)
