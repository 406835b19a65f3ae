"""The instances of some series, which of their intervals are selected, and the waiting that no cause has claimed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracekit.diagnosis.targets import Targets
from tracekit.ledger.series import Books, Reason
from tracekit.model.series import Buckets, Count, Gauge, Mask, Series, Spread, ratio, total
from tracekit.model.step_cost import Floats
from tracekit.sources.series import series_source
from tracekit.sources.series.source import SeriesSource

# Pools further apart in size are on other hardware; loads further apart in shape are prefill and decode workers'.
_ALIKE_POOLS, _ALIKE_LOADS = 1.15, 4
_PEER_LABELS = ("model_name", "engine_type")


class Account:
    """One instance."""

    def __init__(self, series: Series, selected: Mask) -> None:
        self.series, self.selected = series, selected
        self.source: SeriesSource = series_source(series.engine)
        self.books = Books(series, self.source.waits_only_for_slots)
        self.unclaimed: dict[Reason, Floats] = {}

    def take_waits(self, share: Floats | Mask | float = 1, reasons: Iterable[Reason] = Reason) -> Floats:
        """That share of what is left in each interval."""
        taken = np.zeros(len(self.series))
        for reason in reasons:
            part = self.unclaimed[reason] * np.clip(np.nan_to_num(share), 0, 1)
            self.unclaimed[reason], taken = self.unclaimed[reason] - part, taken + part
        return taken

    def with_backlog(self, shares: Floats) -> Floats:
        """Each share holds on until the queue that built up meanwhile has cleared."""
        held, is_waiting = np.nan_to_num(shares), self.series[Gauge.WAITING] > 0
        for interval in np.flatnonzero(is_waiting[:-1] | is_waiting[1:]) + 1:
            held[interval] = max(held[interval], held[interval - 1])
        return held

    def at_times_of(self, other: "Account", values: Floats) -> Floats:
        """Own values, for each of the other's intervals. Pages without times must be equally many."""
        own_ns, wanted_ns = self.series.end_ns, other.series.end_ns
        if own_ns is None or wanted_ns is None or not (is_known := np.isfinite(values)).any():
            return values if len(values) == len(other.series) else np.full(len(other.series), np.nan)
        own_s, wanted_s = (own_ns[is_known] - own_ns[0]) / 1e9, (wanted_ns - own_ns[0]) / 1e9
        nearest = np.minimum(np.searchsorted(own_s, wanted_s), len(own_s) - 1)
        distance_s = np.minimum(abs(own_s[nearest] - wanted_s), abs(own_s[np.maximum(nearest - 1, 0)] - wanted_s))
        is_near = ~(distance_s > np.median(self.series.length_s))
        return np.where(is_near, np.interp(wanted_s, own_s, values[is_known]), np.nan)

    def is_like(self, other: "Account") -> bool:
        def differs(of: Callable[[Series], float | Floats], factor: float) -> bool:
            return bool(abs(np.log(ratio(of(self.series) or np.nan, of(other.series)))) > np.log(factor))

        return (
            self.series.engine == other.series.engine
            and all(self.series.labels.get(label) == other.series.labels.get(label) for label in _PEER_LABELS)
            and not differs(lambda series: series[Gauge.KV_TOKENS][-1], _ALIKE_POOLS)
            and not differs(
                lambda one: ratio(total(one[Count.OUTPUT_TOKENS]), total(one[Count.INPUT_TOKENS])), _ALIKE_LOADS
            )
        )


@dataclass(frozen=True)
class Fleet:
    everyone: Sequence[Account]
    """Those that are not selected still serve as peers."""
    targets: Targets
    baseline: "Fleet | None" = None

    @cached_property
    def accounts(self) -> list[Account]:
        return [account for account in self.everyone if account.selected.any()]

    @property
    def origin(self) -> str:
        return self.accounts[0].series.origin

    def peers(self, account: Account) -> list[Account]:
        return self._peers[account]

    def values(self, of: Gauge | Count | Callable[[Account], Floats]) -> Floats:
        """Of every selected interval."""
        return np.concatenate(
            [(one.series[of] if isinstance(of, str) else of(one))[one.selected] for one in self.accounts]
        )

    def total(self, of: Count | Callable[[Account], Floats]) -> float:
        return total(self.values(of))

    def buckets(self, spread: Spread) -> Buckets:
        return Buckets.pooled(one.series.buckets(spread).within(one.selected) for one in self.accounts)

    @cached_property
    def _peers(self) -> dict[Account, list[Account]]:
        return {one: [o for o in self.everyone if o is not one and one.is_like(o)] for one in self.everyone}
