"""A request's own work breaks a target: its prefill that on TTFT, or a typical step that on streams."""

import numpy as np

from tracekit.diagnosis.case import WORSE_ANSWERS
from tracekit.diagnosis.facts import Advice, Explanation, Fact
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.significance import MISSED_SHARE
from tracekit.model.series import Buckets, Count, Gauge, Spread
from tracekit.model.step_cost import Floats


def _too_long(account: Account, fleet: Fleet) -> Buckets:
    return account.series.buckets(Spread.PREFILL).above((fleet.targets.ttft_ms or np.inf) / 1000)


def _claim_prompts(account: Account, fleet: Fleet) -> Floats:
    long = _too_long(account, fleet)
    over_s = long.number * (long.middles - (fleet.targets.ttft_ms or 0) / 1000)
    return np.bincount(long.interval, over_s, len(account.series)).astype(float)


def _share_too_long(case: SeriesCase) -> float:
    too_long = sum(_too_long(one, case.fleet).within(one.selected).total for one in case.fleet.accounts)
    return too_long / case.fleet.buckets(Spread.PREFILL).total


def _explain_prompts(case: SeriesCase) -> Explanation:
    summary = Fact(
        "For {share} of requests, the prefill alone took longer than the TTFT target, by {cost_ns} in all.",
        share=_share_too_long(case),
        cost_ns=case.cost_ns,
    )
    seen = Fact(
        "The longest took over {longest_ns}. That time includes whatever shared their steps.",
        longest_ns=1e9 * _too_long(case.worst, case.fleet).low.max(),
    )
    move = Fact(
        "Shorten those prompts or reuse their prefixes, use a faster device, or give them a target of their own."
    )
    return Explanation(summary, case.seen(seen), [], Advice(move, WORSE_ANSWERS))


def _least_step_s(account: Account) -> float:
    """That a typical step surely took."""
    gaps = account.series.buckets(Spread.ITL if account.series.buckets(Spread.ITL).total else Spread.TPOT)
    return gaps.quantile(0.5).low if gaps.total else account.books.step_s


def _claim_decode(account: Account, fleet: Fleet) -> Floats:
    target_s = (fleet.targets.stream_ns or np.inf) / 1e9
    over_s = np.minimum(account.books.gap_s, account.books.step_s) - target_s
    lost_s = np.nan_to_num(np.maximum(over_s, 0) * account.series[Count.OUTPUT_TOKENS])
    return lost_s * (_least_step_s(account) >= target_s)


def _explain_decode(case: SeriesCase) -> Explanation:
    summary = Fact(
        "A typical gap between tokens took {step_ns} or more, which is past the target and cost {cost_ns}.",
        step_ns=1e9 * _least_step_s(case.worst),
        cost_ns=case.cost_ns,
    )
    seen = Fact("About {running:,.0f} requests ran at a time.", running=case.typical(Gauge.RUNNING))
    move = Fact(
        "If that holds with few running too, use a faster device or a smaller model. Otherwise lower {slots}, and add "
        "replicas.",
        slots=case.flag("max_seqs"),
    )
    return Explanation(summary, case.seen(seen) if case.worst.books.is_sampled else [], [], Advice(move, WORSE_ANSWERS))


LONG_PROMPTS = SeriesCause(
    name="long_prompts",
    claim=_claim_prompts,
    explain=_explain_prompts,
    is_plain=lambda case: _share_too_long(case) > MISSED_SHARE,
)
SLOW_DECODE = SeriesCause(name="slow_decode", claim=_claim_decode, explain=_explain_decode, is_plain=lambda _: True)
