"""Up to when each replica's spans can be taken to have arrived."""

import math
from collections.abc import Collection

from tracekit.transport.watch.state import SECOND_NS

# A writer's spans come nearly, but not quite, in the order of their ends.
_SETTLE_NS = SECOND_NS
_LONG_AGO_NS, _FOREVER_NS = 600 * SECOND_NS, 2**62


class Watermarks:
    """The fleet moves together, so that peers are compared over the same time.

    It leaves behind a replica that lags by more than `max_lag_s`, which then goes at its own pace. So neither a silent
    replica nor a wrong clock holds up the rest.
    """

    def __init__(self, max_lag_s: float) -> None:
        self._max_lag_s, self._max_lag_ns = max_lag_s, round(max_lag_s * SECOND_NS)
        self.newest_ns: dict[str, int] = {}
        """The end of each replica's latest span."""
        self._front_ns, self._now_s = 0, 0.0
        self._heard: dict[str, tuple[float, int]] = {}
        """When that arrived: by this machine's clock, and by the latest span of all."""

    def note(self, newest_ns: dict[str, int], now_s: float) -> None:
        self._front_ns, self._now_s = max(newest_ns.values(), default=0), now_s
        for key, ns in newest_ns.items():
            if key not in self.newest_ns and ns < self._front_ns - self._max_lag_ns:
                self._heard[key] = (-math.inf, 0)  # A replica of the past.
            elif ns > self.newest_ns.get(key, -1):
                self._heard[key] = (now_s, self._front_ns)
        self.newest_ns, self._heard = newest_ns, {key: self._heard[key] for key in newest_ns}

    def finished(self, unread_from_ns: int | None = None, *, is_final: bool = False) -> set[str]:
        """Those from which no more is expected. When all are silent, only this machine's clock can tell."""
        if unread_from_ns is not None:
            return {key for key, ns in self.newest_ns.items() if ns < unread_from_ns - _LONG_AGO_NS}
        return {
            key
            for key, (at_s, front_ns) in self._heard.items()
            if is_final or self._now_s - at_s > self._max_lag_s or self._front_ns - front_ns > self._max_lag_ns
        }

    def limits_ns(self, finished: Collection[str]) -> dict[str, int]:
        settled_ns = {key: _FOREVER_NS if key in finished else ns - _SETTLE_NS for key, ns in self.newest_ns.items()}
        awaited = (settled_ns[key] for key, ns in self.newest_ns.items() if ns >= self._front_ns - self._max_lag_ns)
        fleet_ns = min(awaited, default=0)
        return {key: min(own_ns, fleet_ns) for key, own_ns in settled_ns.items()}
