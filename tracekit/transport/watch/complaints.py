"""Warnings from a loop that would otherwise repeat them every few seconds."""

import logging
import time

_REPEAT_S = 600
_MOST_IN_THAT_TIME = 100

_logger = logging.getLogger(__name__)


class Complaints:
    def __init__(self) -> None:
        self.number = 0
        self._said_s: dict[str, float] = {}

    def __call__(self, text: str) -> None:
        now_s = time.monotonic()
        self._said_s = {said: at_s for said, at_s in self._said_s.items() if now_s - at_s < _REPEAT_S}
        if text not in self._said_s:
            self.number += 1
            if len(self._said_s) < _MOST_IN_THAT_TIME:
                self._said_s[text] = now_s
                _logger.warning("%s", text)
