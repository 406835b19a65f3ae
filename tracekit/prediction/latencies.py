"""The latencies of a replay's requests, and the figures that follow from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tracekit.diagnosis.targets import Targets
from tracekit.model.step_cost import Floats
from tracekit.prediction.worker import Replayed

Percentiles = dict[str, float] | None

_NAMES = ("ttft", "itl", "tpot", "worst_gap", "e2e")
# A target is for the user, so the client's view of TTFT counts.
_JUDGED = {"ttft": "seen_ttft", "tpot": "tpot", "itl": "worst_gap"}
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Latencies:
    ns: Mapping[str, Floats]
    """An entry for each request, which is NaN if it has no such time. `itl` has one for each gap."""

    @classmethod
    def of(cls, requests: Iterable[Replayed]) -> Self:
        table, all_gaps_ns = [], [np.empty(0, dtype=np.int64)]
        for one in requests:
            times_ns, row = one.token_times_ns, [np.nan] * 5
            if times_ns:
                ttft_ns = times_ns[0] - one.arrival_ns
                row[:3] = ttft_ns, ttft_ns + one.recorded.outside_ns, one.end_ns - one.arrival_ns
            if len(times_ns) > 1:
                stamps = np.frombuffer(times_ns, dtype=np.int64)
                all_gaps_ns.append(gaps_ns := stamps[1:] - stamps[:-1])
                row[3:] = (times_ns[-1] - times_ns[0]) / len(gaps_ns), gaps_ns.max()
            table.append(row)
        columns = zip(("ttft", "seen_ttft", "e2e", "tpot", "worst_gap"), np.array(table).reshape(-1, 5).T, strict=True)
        return cls({**dict(columns), "itl": np.concatenate(all_gaps_ns, dtype=np.float64)})

    def percentiles_ms(self) -> dict[str, Percentiles]:
        known = {name: self.ns[name][~np.isnan(self.ns[name])] for name in _NAMES}
        if not known["itl"].all():  # Accepted drafts.
            known["burst_gap"] = known["itl"][known["itl"] > 0]
        return {
            f"{name}_ms": _named(np.percentile(ns, _PERCENTILES)) if len(ns) else None for name, ns in known.items()
        }

    def mean_ns(self, name: str) -> float:
        """1 if no request has such a time, so that a ratio shows no change."""
        known_ns = self.ns[name][~np.isnan(self.ns[name])]
        return float(known_ns.mean()) if len(known_ns) else 1

    def misses(self, targets: Targets) -> dict[str, NDArray[np.bool_]]:
        """By target, who is past it."""
        return {name: self.ns[_JUDGED[name]] > target_ms * 1e6 for name, target_ms in targets.given.items()}

    def overshoot(self, targets: Targets) -> float:
        """How far past its targets a request is on average, in multiples of them."""
        pasts = (self.ns[_JUDGED[name]] / (target_ms * 1e6) - 1 for name, target_ms in targets.given.items())
        return sum(float(np.fmax(past, 0).mean()) for past in pasts)

    def attainment(self, targets: Targets) -> float:
        """The share of requests that were served within every target."""
        return 1 - float(np.any([np.isnan(self.ns["ttft"]), *self.misses(targets).values()], axis=0).mean())


def mixed_percentiles_ms(parts: list[tuple[Latencies, float]]) -> dict[str, Percentiles]:
    """Of a load in which each part has the share of requests given with it."""
    if len(parts) == 1:
        return parts[0][0].percentiles_ms()
    mixed = {}
    for name in _NAMES:
        ns = np.concatenate([part.ns[name] for part, _ in parts])
        weights = np.concatenate([np.full(len(part.ns[name]), share / len(part.ns["ttft"])) for part, share in parts])
        is_known = ~np.isnan(ns) & (weights > 0)
        mixed[f"{name}_ms"] = (
            _named(np.percentile(ns[is_known], _PERCENTILES, weights=weights[is_known], method="inverted_cdf"))
            if is_known.any()
            else None
        )
    return mixed


def _named(percentiles_ns: Floats) -> dict[str, float]:
    return {f"p{p}": ns / 1e6 for p, ns in zip(_PERCENTILES, percentiles_ns.tolist(), strict=True)}
