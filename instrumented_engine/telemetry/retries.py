"""The two ways in which a destination can fail, and how long to wait before trying again."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from instrumented_engine.errors import first_line

T = TypeVar("T")

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.1, 2.0


class Unavailable(OSError):
    """Trying again may help."""

    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


class Refused(Exception):
    """Sending the same again would not help."""


def _seconds_before_retry(error: OSError, num_failures: int) -> float:
    """What the destination asked for, or else an exponential backoff with jitter."""
    backoff_s = min(_FIRST_WAIT_S * 2.0 ** min(num_failures - 1, 16), _LONGEST_WAIT_S) * random.uniform(0.5, 1)
    return max(error.retry_after_s if isinstance(error, Unavailable) else 0, backoff_s)


def with_retries(attempt: Callable[[], T], patience_s: float, retry_on: type[OSError] = Unavailable) -> T:
    """Raises the last failure once another try would start too late."""
    deadline_s, num_failures = time.monotonic() + patience_s, 0
    while True:
        try:
            return attempt()
        except retry_on as error:
            num_failures += 1
            wait_s = _seconds_before_retry(error, num_failures)
            if time.monotonic() + wait_s > deadline_s:
                raise
            time.sleep(wait_s)


def seconds_to_wait(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return int(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return 0


def root_cause(error: BaseException) -> str:
    """requests wraps a plain "Connection refused" in three layers, and quotes the URL."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return first_line(error)
