"""The time to pull. No trace is at hand yet, so a user's times are read against the present."""

import time
from contextlib import suppress
from typing import NamedTuple

from tracekit.analysis.moments import Extent, moment_ns
from tracekit.errors import TracekitError
from tracekit.present.clock import clock_time

SECOND_NS = 10**9
# Backends read a start of 0 as none.
EARLIEST_NS = SECOND_NS

_DAY_NS = 86_400 * SECOND_NS
_FORMS = "a length of time before now (15m), a time of day (14:02:10), ISO 8601 (2026-09-21T14:02:10Z) or epoch seconds"


class Window(NamedTuple):
    since_ns: int
    until_ns: int
    """Not included."""


def window_of(since: str, until: str | None) -> Window:
    now_ns = time.time_ns()
    window = Window(_moment_ns("--since", since, now_ns), _moment_ns("--until", until, now_ns) if until else now_ns)
    if window.since_ns >= window.until_ns:
        end = f"--until is {clock_time(window.until_ns)}" if until else "that is in the future"
        raise TracekitError(f"the window is empty: --since is {clock_time(window.since_ns)}, and {end}")
    return window


def _moment_ns(flag: str, text: str, now_ns: int) -> int:
    """A time of day is the last one that has passed."""
    with suppress(ValueError):
        if float(text) == 0:
            return EARLIEST_NS
        if float(text) < 10**9:  # Elsewhere, this means seconds into the run.
            raise TracekitError(f"{flag} {text} has no unit: give {_FORMS}")
    try:
        return max(moment_ns(text, Extent(now_ns - _DAY_NS + SECOND_NS, now_ns)), EARLIEST_NS)
    except TracekitError as error:
        if not str(error).startswith("cannot read"):
            raise
        raise TracekitError(f"cannot read {flag} {text!r} as a time: give {_FORMS}") from None
