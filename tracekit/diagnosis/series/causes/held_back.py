"""Waiting that the engine itself says was not for room."""

from tracekit.diagnosis.facts import Advice, Explanation, Fact
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.ledger.series import Reason
from tracekit.model.series import Gauge


def _explain(case: SeriesCase) -> Explanation:
    summary = Fact(
        "Requests waited {cost_ns} in all though there was room: for a LoRA adapter, a grammar or KV from elsewhere.",
        cost_ns=case.cost_ns,
    )
    seen = Fact(
        "Typically {held:,.0f} of the {waiting:,.0f} waiting were deferred, while {running:,.0f} ran.",
        held=case.typical(Gauge.HELD),
        waiting=case.typical(Gauge.WAITING),
        running=case.typical(Gauge.RUNNING),
    )
    move = Fact(
        "If it serves adapters, raise {adapters}. Otherwise look at how long grammars compile or KV takes to arrive.",
        adapters=case.flag("max_adapters"),
    )
    return Explanation(summary, case.seen(seen), [], Advice(move, Fact("Each adapter in a batch takes device memory.")))


CAUSE = SeriesCause(
    name="held_back",
    claim=lambda account, _: account.take_waits(reasons=[Reason.HELD]),
    explain=_explain,
    is_a_wait=True,
)
