"""The checks of a diagnosis, as far as series can answer them."""

import numpy as np

from tracekit.diagnosis.facts import Answer, CheckId, Fact, paragraph
from tracekit.diagnosis.series.cause import is_complete
from tracekit.diagnosis.series.fleet import Fleet
from tracekit.diagnosis.series.stalls import long_gaps
from tracekit.model.series import Count, Gauge, Spread, ratio

_NEEDS_SPANS = Answer("cannot_tell", Fact("That needs spans."))
_UNDER_LOAD = {"queueing", "uneven_routing", "held_back", "slow_instance", "slow_period"}
_IN_STREAMS = {"prefill_interference", "slow_decode", "unknown"}
_WIDE_TAIL = 3
_IN_THE_POOL = {"kv_pressure", "prefix_cache_miss"}


def checks(fleet: Fleet, causes: set[str], problems: list[Fact]) -> dict[CheckId, Answer]:
    return dict.fromkeys(CheckId, _NEEDS_SPANS) | {
        CheckId.WHOLE_TRACE: _whole(fleet, problems),
        CheckId.INSIDE_ENGINE: Answer("cannot_tell", Fact("That needs a client's spans.")),
        CheckId.LOAD: _load(fleet, causes),
        CheckId.STREAMS: _streams(fleet, causes),
        CheckId.KV: kv_check(fleet, causes),
    }


def caching_off(fleet: Fleet) -> Fact | None:
    """It is no finding, since nothing says that the prompts have anything in common."""
    if not (fleet.values(Gauge.PREFIX_CACHING) == 0).any():
        return None
    share = float(ratio(fleet.total(Count.PREFILL_S), fleet.total(Count.TTFT_S)))
    return paragraph(
        Fact("Prefix caching is off, so prompts that share their start reuse nothing on the device."),
        Fact("Prefill is {share} of all time to first token.", share=min(share, 1)) if np.isfinite(share) else None,
    )


def kv_check(fleet: Fleet, causes: set[str]) -> Answer:
    is_sampled = all(one.books.is_sampled for one in fleet.accounts)
    peak = float(np.fmax.reduce(fleet.values(Gauge.KV_SHARE))) if is_sampled else np.nan
    preemptions = fleet.total(Count.PREEMPTIONS)
    hit_share = float(ratio(fleet.total(Count.CACHED_TOKENS), fleet.total(Count.INPUT_TOKENS)))
    is_off = caching_off(fleet)
    seen = _known(
        Fact("Use peaked at {share} of the pool.", share=peak),
        Fact("Preemptions: {preemptions:,.0f}.", preemptions=preemptions),
        is_off or Fact("The cache supplied {share} of prompt tokens.", share=hit_share),
    )
    if causes & _IN_THE_POOL:
        return Answer("found", paragraph(*seen))
    if np.isnan(peak) and (np.isnan(preemptions) or "queueing" in causes):
        return Answer("cannot_tell", paragraph(*seen, Fact("KV use under load was not read.")))
    return Answer(
        "cannot_tell", paragraph(*seen, Fact("No KV pressure shows, but misses that could have been hits would not."))
    )


def _whole(fleet: Fleet, problems: list[Fact]) -> Answer:
    if problems:
        return Answer("found", Fact("{number:problem}, listed above.", number=len(problems)))
    intervals = sum(int(one.selected.sum()) for one in fleet.accounts)
    return Answer(
        "clear",
        Fact("{intervals:interval} of {instances:instance}.", intervals=intervals, instances=len(fleet.accounts)),
    )


def _load(fleet: Fleet, causes: set[str]) -> Answer:
    if not any(one.books.is_sampled or one.series.has(Count.QUEUE_S) for one in fleet.accounts):
        return Answer(
            "found" if causes & _UNDER_LOAD else "cannot_tell",
            Fact("The queue was read too seldom to say how long requests waited."),
        )
    share = ratio(fleet.total(lambda one: one.books.waiting_s), fleet.total(lambda one: one.books.request_s))
    seen = Fact("By estimate, waiting is {share} of request time.", share=float(np.nan_to_num(share)))
    return Answer("found" if causes & _UNDER_LOAD else "cannot_tell" if "kv_pressure" in causes else "clear", seen)


def _streams(fleet: Fleet, causes: set[str]) -> Answer:
    gaps = fleet.buckets(Spread.ITL).total
    long = sum(long_gaps(one).within(one.selected).total for one in fleet.accounts)
    accepted = float(ratio(fleet.total(Count.ACCEPTED_TOKENS), fleet.total(Count.DRAFTED_TOKENS)))
    seen = _known(
        Fact("Of the gaps, {share} took over five typical steps.", share=long / gaps)
        if gaps
        else Fact("Single gaps are not recorded."),
        Fact("Of drafted tokens, {share} were accepted; whether that pays takes spans.", share=accepted),
    )
    if causes & _IN_STREAMS or not gaps:
        return Answer("found" if causes & _IN_STREAMS else "cannot_tell", paragraph(*seen))
    itl = fleet.buckets(Spread.ITL)
    if (tail := itl.quantile(0.9).low) >= _WIDE_TAIL * (usual := itl.quantile(0.5).high):
        wide = Fact(
            "But a tenth took over {tail_ns}, where half took under {usual_ns}.",
            tail_ns=1e9 * tail,
            usual_ns=1e9 * usual,
        )
        return Answer("cannot_tell", paragraph(*seen, wide))
    return Answer("clear", paragraph(*seen))


def _known(*facts: Fact) -> list[Fact]:
    return list(filter(is_complete, facts))
