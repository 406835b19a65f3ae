"""One replay of an incident: its metrics straight from its token times, or its spans."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from instrumented_engine.config import TraceConfig
from instrumented_engine.telemetry.claim import claimed
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.span_file import write_records
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.prediction.incident import Incident
from tracekit.prediction.latencies import Latencies
from tracekit.prediction.loads import Load, as_asked, kept_up
from tracekit.prediction.settings import Changes, spelled
from tracekit.prediction.step_times import Lean
from tracekit.prediction.virtual import Replay
from tracekit.present.numbers import count, percent

DEFAULT_LINK_GBIT_PER_S = 100.0
_NOVEL_SHARE = 0.05
# An engine falls behind if each cycle leaves this share of its requests' worth of backlog more than the last.
_BACKLOG_SHARE, _PLAIN_OVERLOAD_SHARE = 0.02, 0.2
_LONGER_CYCLE = 4


class Outcome:
    def __init__(
        self,
        incident: Incident,
        changes: Changes,
        seed: int = 0,
        *,
        lean: Lean = 0,
        is_kept_up: bool = False,
        keeps_records: bool = False,
    ) -> None:
        self._incident, self._changes, self.seed = incident, changes, seed
        self._run(kept_up(incident, changes) if is_kept_up else as_asked(incident, changes), lean, keeps_records)
        # A batch that no limit holds may only be on its way to a size at which it settles.
        may_settle = is_kept_up and self.limited_shares.keys().isdisjoint({"max_seqs", "kv_blocks"})
        if may_settle and _BACKLOG_SHARE < self.backlog_growth < _PLAIN_OVERLOAD_SHARE:
            self._run(kept_up(incident, changes, _LONGER_CYCLE), lean, keeps_records)

    def _run(self, loads: list[Load], lean: Lean, keeps_records: bool) -> None:
        self._replays = [self._replay_of(load, lean, keeps_records) for load in loads]
        for replay in self._replays:
            replay.run()
        self._scored = [one for replay in self._replays for one in replay.requests if one.recorded.is_scored]

    @property
    def devices(self) -> int:
        return self._incident.devices_under(self._changes)

    @property
    def output_tokens(self) -> int:
        return sum(len(one.token_times_ns) for one in self._scored)

    @property
    def cached_tokens(self) -> int:
        return sum(one.cached_tokens for one in self._scored)

    @property
    def num_refused(self) -> int:
        return sum(not one.token_times_ns for one in self._scored)

    @cached_property
    def latencies(self) -> Latencies:
        return Latencies.of(self._scored)

    @property
    def limited_shares(self) -> dict[str, float]:
        """By wait reason, the share of step time in which that limit kept work out. Largest first."""
        limited_ns = sum((replay.limited_ns for replay in self._replays), Counter[str]())
        return {reason: ns / limited_ns.total() for reason, ns in limited_ns.most_common() if reason != "none"}

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """As `diagnose` would give them for its trace."""
        length_ns, idle_ns = _period_ns([(one.arrival_ns, one.end_ns) for one in self._scored])
        return {
            "source": "engine",
            "predicted": True,
            "statuses": dict(Counter("ok" if one.token_times_ns else "refused" for one in self._scored)),
            "requests": len(self._scored),
            "output_tokens_per_s": self.output_tokens * 1e9 / length_ns if self.output_tokens else None,
            **self.latencies.percentiles_ms(),
            "period_s": length_ns / 1e9 or None,
            "idle_s": idle_ns / 1e9,
        }

    def attainment(self, targets: Targets) -> float:
        return self.latencies.attainment(targets)

    @property
    def backlog_growth(self) -> float:
        """Of a load that is kept up: the share of a cycle's requests that is added to the backlog in each cycle."""
        return max((_backlog_growth(replay) for replay in self._replays if not replay.load.clients), default=0)

    @property
    def keeps_up(self) -> bool:
        return self.backlog_growth <= _BACKLOG_SHARE

    @property
    def most_running(self) -> int:
        return max(max(replay.ns_by_batch, default=1) for replay in self._replays)

    @property
    def usual_running(self) -> float:
        """The batch that a token was made in, on average."""
        batches = [(batch, batch * ns) for replay in self._replays for batch, ns in replay.ns_by_batch.items()]
        return sum(batch * weight for batch, weight in batches) / max(sum(weight for _, weight in batches), 1)

    @property
    def warnings(self) -> list[str]:
        warnings, given = list(self._incident.warnings), self._changes.given
        step_ns = sum((replay.step_ns for replay in self._replays), Counter[str | None]())
        for novelty, ns in step_ns.items():
            if novelty and ns >= _NOVEL_SHARE * step_ns.total():
                warnings.append(f"{percent(ns / step_ns.total())} of step time is extrapolated: it has {novelty}.")
        is_chunked = [
            limits[0].chunked_prefill for limits in (self._incident.deployments[0].limits, self._replays[0].limits)
        ]
        if is_chunked == [False, True] and not any(name.endswith("chunked_prefill") for name in given):
            warnings.append("The smaller budget needs chunked prefill, so that is turned on too.")
        if refused := self.metrics["statuses"].get("refused"):
            reason = next(replay.refusal for replay in self._replays if replay.refusal)
            warnings.insert(0, f"{count(refused, 'request')} would be refused, which flatters every latency: {reason}.")
        for replay in self._replays[:1]:
            if len(replay.limits) == 2 and "tracekit.model.kv_bytes_per_token" not in replay.load.deployment.facts:
                warnings.append("The trace does not record the size of a token's KV, so transfers take no time here.")
            elif len(replay.limits) == 2 and not (replay.load.deployment.link_gbit_per_s or "link_gbit_per_s" in given):
                warnings.append(f"The link is taken to carry {DEFAULT_LINK_GBIT_PER_S:g} Gbit/s; see link_gbit_per_s.")
        if any(not replay.load.may_share for replay in self._replays) and self.cached_tokens:
            warnings.append("Each request keeps its recorded cache hits, which needs a router that follows prefixes.")
        if self.devices > sum(len(deployment.limits) for deployment in self._incident.deployments):
            warnings.append(
                "Each added device is taken to be like the recorded ones, with its own copy of the weights."
            )
            if str(self._replays[0].load.deployment.facts.get("tracekit.device.name")).startswith("cpu"):
                warnings.append("Workers on the cores of one CPU can slow each other, which this does not count.")
        return warnings

    def write(self, path: Path) -> None:
        name = f"{self._incident.run} (predicted: {spelled(self._changes.given) or 'no change'})"
        trace = TraceConfig(path, name, "steps")
        with claimed(path):
            for replay in self._replays:
                facts = {**replay.load.deployment.facts, "tracekit.run.predicted": True}
                write_records(replay.records, trace, *(describe_run(trace, limits, facts) for limits in replay.limits))

    def _replay_of(self, load: Load, lean: Lean, keeps_records: bool) -> Replay:
        deployment, given = load.deployment, self._changes.given
        limits = self._changes.applied_to(deployment.limits)
        if not self._incident.knows_sharing and limits[0].prefix_caching and not deployment.limits[0].prefix_caching:
            raise TracekitError(
                "the trace does not record who shares a prefix, so it cannot say what a cache would hit"
            )
        link = given.get("link_gbit_per_s") or deployment.link_gbit_per_s or DEFAULT_LINK_GBIT_PER_S
        return Replay(
            load=load,
            limits=limits,
            origin_ns=self._incident.origin_ns,
            holds_hits=not (self._incident.knows_sharing and load.may_share),
            transfer_ns_per_byte=8 / link,
            seed=self.seed,
            lean=lean,
            keeps_records=keeps_records,
        )


def _backlog_growth(replay: Replay) -> float:
    """The two cycles have the same arrivals, so an engine that keeps up ends each request as soon in both."""
    num_each, cycle_ns = len(replay.requests) // 2, replay.load.cycle_ns
    assert cycle_ns is not None
    starts_ns = np.array([one.arrival_ns - replay.origin_ns for one in replay.requests[num_each // 2 : num_each]])
    ends_ns = np.sort([one.end_ns - replay.origin_ns for one in replay.requests])
    ended = np.searchsorted(ends_ns, starts_ns + cycle_ns) - np.searchsorted(ends_ns, starts_ns)
    return float(num_each - 1 - ended.mean()) / num_each if num_each else 0


def _period_ns(extents: list[tuple[int, int]]) -> tuple[int, int]:
    """The time that a rate covers, and the idle time left out of it, by the rule in ledger/periods.sql."""
    starts_ns, ends_ns = np.array(sorted(extents)).T
    gaps_ns, arrival_gaps_ns = starts_ns[1:] - np.maximum.accumulate(ends_ns)[:-1], np.diff(np.unique(starts_ns))
    usual_ns = np.quantile(arrival_gaps_ns, 0.5, method="lower") if len(arrival_gaps_ns) else 0
    idle_ns = int(gaps_ns[gaps_ns > np.clip(30.0 * usual_ns, 10e9, 60e9)].sum())
    return int(ends_ns.max() - starts_ns[0]) - idle_ns, idle_ns
