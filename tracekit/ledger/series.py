"""Books an instance's request time from its series: running, or waiting and why. docs/metrics.md gives the method."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracekit.model.series import Count, Gauge, Mask, Series, Spread, known, ratio, total
from tracekit.model.step_cost import Floats

FULL_POOL_SHARE, _TIGHT_POOL_SHARE = 0.9, 0.5
# Fewer readings than this say what was so at those moments, and nothing of the time between.
_LEAST_READINGS, _LONGEST_INTERVAL_S, _UNWATCHED_INTERVALS = 3, 300, 5
# A few slots are always between one request and the next, and more when many end at once.
_NEARLY_FULL_SHARE = 0.75
_OFTEN_SHARE, _PILED_SHARE = 0.25, 0.7
_PREEMPTED_SHARE = 0.01
# Readings that catch fewer than this waiting, in all, say nothing of how much waiting there was.
_LEAST_SEEN_WAITING = 5


class Reason(StrEnum):
    SLOTS = "slots"
    KV = "kv"
    HELD = "held"
    ROOM = "room"
    """Neither slots nor KV had run out, so most likely the prompts ahead of it."""
    UNTOLD = "untold"


class Pile(NamedTuple):
    """Most steps ran the same number of tokens, to within a bucket."""

    share: float
    least: float
    most: float


@dataclass(frozen=True, eq=False)
class Books:
    """Each array has an entry for each interval. Times are seconds of request time."""

    series: Series
    waits_only_for_slots: bool = False

    @cached_property
    def is_sampled(self) -> bool:
        """Whether its gauges were read often enough to stand for the time between."""
        is_frequent = not np.median(self.series.length_s) > _LONGEST_INTERVAL_S
        return bool(np.isfinite(self.series[Gauge.WAITING]).sum() >= _LEAST_READINGS and is_frequent)

    @cached_property
    def length_s(self) -> Floats:
        """For pages without times, by Little's law: the requests' time over how many were open."""
        series = self.series
        if np.isfinite(series.length_s).any():
            return series.length_s
        if self.is_sampled:
            counted_s, open_ = self._served_s, series[Gauge.RUNNING]
            if not np.isfinite(counted_s).any():
                counted_s, open_ = series[Count.E2E_S], open_ + series[Gauge.WAITING]
            return np.full(len(series), ratio(total(counted_s), total(open_)))
        return series[Count.STEPS] * ratio(series[Count.GAP_S], series[Count.GAPS])

    @cached_property
    def is_unwatched(self) -> Mask:
        """As between two scrapes of a few minutes each. The reading at its end says nothing of it."""
        return np.asarray(self.length_s > _UNWATCHED_INTERVALS * np.median(self.length_s))

    @cached_property
    def running_s(self) -> Floats:
        counted_s = np.nan_to_num(np.where(np.isnan(self._served_s), self.series[Count.E2E_S], self._served_s))
        by_gauge = np.nan_to_num(self.series[Gauge.RUNNING] * self.length_s) * ~self.is_unwatched
        if not (self.is_sampled and by_gauge.any()):
            return counted_s
        missed = max(np.nansum(self._served_s[~self.is_unwatched]) / by_gauge.sum(), 1)
        return np.where(self.is_unwatched, counted_s, by_gauge * missed)

    @cached_property
    def waiting_s(self) -> Floats:
        """The counter has the total, but only once a wait is over. The gauge says when it was."""
        counted_s = np.nan_to_num(self.series[Count.QUEUE_S])
        if not self.is_sampled:
            return counted_s
        waiting = np.nan_to_num(self.series[Gauge.WAITING]) * ~self.is_unwatched
        by_gauge, watched_s = np.nan_to_num(waiting * self.length_s), counted_s[~self.is_unwatched].sum()
        if by_gauge.sum() <= watched_s / 2 or waiting.sum() < _LEAST_SEEN_WAITING:
            return counted_s
        # The counter lacks the waits that are not over, and those of preempted requests.
        is_whole = watched_s and not waiting[-1] and not total(self.series[Count.PREEMPTIONS]) > 0
        return np.where(self.is_unwatched, counted_s, by_gauge * (watched_s / by_gauge.sum() if is_whole else 1))

    @cached_property
    def backlog_s(self) -> Floats:
        """With few readings: how long those seen waiting still had to, if requests kept their usual length."""
        series = self.series
        if self.is_sampled:
            return np.zeros(len(series))
        each_s = ratio(total(self.running_s), total(series[Count.REQUESTS]))
        if np.isnan(each_s):
            each_s = np.asarray(np.nan_to_num(np.median(self.length_s), nan=1))
        waiting = series[Gauge.WAITING]
        return np.nan_to_num(waiting * ratio(waiting + 1, 2 * np.maximum(series[Gauge.RUNNING], 1)) * each_s)

    @property
    def request_s(self) -> Floats:
        return self.running_s + self.waiting_s + self.backlog_s

    @cached_property
    def gap_s(self) -> Floats:
        """The mean gap between tokens."""
        series = self.series
        if series.has(Count.GAP_S):
            return ratio(series[Count.GAP_S], series[Count.GAPS])
        running = series[Gauge.RUNNING]
        return ratio((running + np.append(running[:1], running[:-1])) / 2 * self.length_s, series[Count.OUTPUT_TOKENS])

    @cached_property
    def step_s(self) -> float:
        """A typical step, or rather more. NaN if no gap is known."""
        mean_s = float(ratio(total(self.series[Count.GAP_S]), total(self.series[Count.GAPS])))
        if (gaps := self.series.buckets(Spread.ITL)).total:
            return float(np.fmin(gaps.quantile(0.5).high, mean_s))
        busy_s = self.gap_s[self.gap_s > 0]
        return float(np.median(busy_s)) if np.isnan(mean_s) and busy_s.size else mean_s

    @cached_property
    def waits(self) -> dict[Reason, Floats]:
        """Less the step that was running, which every request waits for."""
        ordinary_s = np.nan_to_num(self.series[Count.REQUESTS] * self.step_s) * (not self.waits_only_for_slots)
        excess_s = np.maximum(self.waiting_s - ordinary_s, 0)
        seen, is_watched = self._reasons_seen, self.is_sampled & ~self.is_unwatched
        worked_out = np.where(is_watched, seen, self._reasons_worked_out)
        held = np.clip(np.nan_to_num(ratio(self.series[Gauge.HELD], self.series[Gauge.WAITING])), 0, 1)
        held_counted = held * is_watched
        waits = {
            reason: excess_s * (worked_out == reason) * (1 - held_counted)
            + self.backlog_s * (seen == reason) * (1 - held)
            for reason in Reason
        }
        return waits | {Reason.HELD: excess_s * held_counted + self.backlog_s * held}

    @cached_property
    def slots(self) -> Floats:
        """The limit on running requests: the setting, or else a number at which they kept stopping."""
        series = self.series
        running, waiting = series[Gauge.RUNNING], series[Gauge.WAITING]
        stopped_at = running[(waiting > np.nan_to_num(series[Gauge.HELD])) & ~self.is_pool_full]
        most = np.nanmax(running, initial=0)
        times = (stopped_at == most).sum()
        is_a_limit = times >= (1 if self.waits_only_for_slots else max(2, _OFTEN_SHARE * len(stopped_at)))
        return np.where(
            np.isnan(series[Gauge.MAX_SEQS]), most if is_a_limit and most else np.nan, series[Gauge.MAX_SEQS]
        )

    @cached_property
    def is_pool_full(self) -> Mask:
        is_full = self.series[Gauge.KV_SHARE] >= FULL_POOL_SHARE
        return is_full | self._has_preempted if self.is_sampled else is_full

    @cached_property
    def pile(self) -> Pile | None:
        """A limit on slots fills every step to it. A limit on tokens would put prompts in most steps."""
        series = self.series
        steps = series.buckets(Spread.STEP_TOKENS)
        if not steps.total or total(series[Count.DRAFTED_TOKENS]) > 0:
            return None
        least, _, most = steps.quantile(0.5)
        share = steps.number[steps.high == most].sum() / steps.total
        is_of_streams = share * least <= total(series[Count.OUTPUT_TOKENS]) / steps.total <= most
        return Pile(share, least + 1, most) if share >= _PILED_SHARE and is_of_streams else None

    @cached_property
    def mean_kv_share(self) -> float | None:
        """By estimate: the mean number running, times the tokens that each holds half-way through."""
        series = self.series
        tokens = total(series.computed_tokens) + total(series[Count.OUTPUT_TOKENS]) / 2
        running = ratio(total(self.running_s), total(self.length_s))
        return known(ratio(running * ratio(tokens, total(series[Count.REQUESTS])), series[Gauge.KV_TOKENS][-1]))

    @cached_property
    def _served_s(self) -> Floats:
        series = self.series
        in_stages_s = series[Count.PREFILL_S] + series[Count.DECODE_S]
        return np.where(np.isnan(in_stages_s), np.maximum(series[Count.E2E_S] - series[Count.QUEUE_S], 0), in_stages_s)

    @cached_property
    def _has_preempted(self) -> Mask:
        preemptions = self.series[Count.PREEMPTIONS]
        return (preemptions > 0) & ~(preemptions < _PREEMPTED_SHARE * self.series[Count.REQUESTS])

    @cached_property
    def _reasons_seen(self) -> np.ndarray:
        """By the gauges. A wait that fell between two readings has no reason, unless a limit was near."""
        series = self.series
        if self.waits_only_for_slots:
            return np.full(len(series), Reason.SLOTS)
        running, kv_share = series[Gauge.RUNNING], series[Gauge.KV_SHARE]
        has_room = (series[Gauge.WAITING] > 0) & (running < np.fmax(self.slots, np.nanmax(running, initial=0)))
        prompt_rates = ratio(series.computed_tokens, self.length_s)
        # With slots free and few prompts running, only the request at the head of the queue can be in the way.
        does_not_fit = prompt_rates < np.nanmax(prompt_rates, initial=0) / 2
        # A pool that is full at one reading has just freed some blocks at the next.
        for spell in series.spells(series[Gauge.WAITING] > 0):
            does_not_fit[spell] |= self.is_pool_full[spell].mean() >= _OFTEN_SHARE
        return np.select(
            [
                self.is_pool_full & ~(running >= series[Gauge.MAX_SEQS]),
                running >= np.maximum(np.minimum(_NEARLY_FULL_SHARE * self.slots, self.slots - 1), 1),
                has_room & does_not_fit & (kv_share >= _TIGHT_POOL_SHARE),
                has_room & np.isfinite(kv_share),
            ],
            [Reason.KV, Reason.SLOTS, Reason.KV, Reason.ROOM],
            Reason.UNTOLD,
        )

    @cached_property
    def _reasons_worked_out(self) -> np.ndarray:
        """By the counters alone."""
        is_full = self._has_preempted | ((self.mean_kv_share or 0) >= FULL_POOL_SHARE)
        # Prompts that wait only for each other soon run side by side, so they run for longer than they waited.
        is_at_limit = self.waits_only_for_slots or (bool(self.pile) and self.waiting_s.sum() >= self.running_s.sum())
        return np.where(is_full, Reason.KV, Reason.SLOTS if is_at_limit else Reason.UNTOLD)
