"""What series cannot tell, and the one step that would tell more."""

from collections.abc import Iterator

from tracekit.diagnosis.facts import Fact
from tracekit.diagnosis.series.fleet import Fleet
from tracekit.model.series import Count, Gauge, Spread


def cannot_tell(fleet: Fleet, causes: set[str]) -> list[Fact]:
    behind = Fact("What made the load so heavy: work for clients that had gone, and retries, look like any other.")
    return [*_limits(fleet), *[behind] * ("queueing" in causes), _next_step(fleet)]


def get_times(fleet: Fleet) -> Fact:
    if fleet.origin == "log":
        return Fact("Save the log with --timestamps, or through journald.")
    return Fact("Use tracekit scrape, or name each page by its time, as in $(date +%s).prom.")


def _next_step(fleet: Fleet) -> Fact:
    """Readings under load come before spans, since they need no restart."""
    account = fleet.accounts[0]
    how = account.source.get_spans
    if not account.books.is_sampled or (fleet.origin == "log" and not account.series.has(Count.TTFT_S)):
        how = "Run tracekit diagnose http://HOST:PORT/metrics while the server is busy."
        how = f"{account.source.get_metrics} {how}" if fleet.origin == "log" else how
    return Fact("The one step that would tell more: {how}", how=how.strip())


def _limits(fleet: Fleet) -> Iterator[Fact]:
    series, what = [account.series for account in fleet.accounts], f"{fleet.origin}{'s' * (fleet.origin == 'log')}"
    yield Fact("Which requests suffered or are to blame, or what any step held: {what} have only totals.", what=what)
    if not fleet.buckets(Spread.TTFT).total:
        yield Fact("TTFT and the other latencies: none is recorded here.")
    elif fleet.origin == "metrics":
        yield Fact("Exact percentiles: each is only known to lie within a bucket of a histogram.")
    if any(Gauge.WAITING in one.estimated for one in series):
        yield Fact(
            "Exactly how long requests waited: the log has no arrivals, so a least wait is worked out from task ids."
        )
    if not all(account.books.is_sampled for account in fleet.accounts):
        yield Fact("How many ran and waited, and how full the KV pool was, between the few readings.")
    if any(one.is_since_start for one in series):
        yield Fact("What happened lately: one page has only the totals since the server started.")
    if any(one.end_ns is None for one in series):
        yield Fact("When anything happened, or any rate: there are no clock times. {how}", how=get_times(fleet))
    elif not all(one.has_zone for one in series):
        yield Fact("The time zone of the log: its times are shown as they are written.")
    if not all(one.has(Count.PREEMPTIONS) or one.has(Gauge.KV_SHARE) for one in series):
        yield Fact("Whether KV pressure played a part: neither its use nor preemptions are recorded.")
    yield Fact(
        "Whether prompts missed the cache that could have hit it, unless the rate fell or --baseline has a better one."
    )
    if not fleet.buckets(Spread.ITL).total:
        yield Fact("Whether streams stalled: single gaps between tokens are not recorded.")
    yield Fact("Whether the host, the frontend or anything outside the engine was slow.")
