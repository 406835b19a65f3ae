"""One replay of an incident: its metrics straight from its token times, or its spans."""

from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from instrumented_engine.config import TraceConfig
from instrumented_engine.records import Pause
from instrumented_engine.telemetry.claim import claimed
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.span_file import write_records
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.prediction.incident import Deployment, Incident
from tracekit.prediction.settings import Changes, spelled
from tracekit.prediction.virtual import Life, Replay
from tracekit.present.numbers import count, percent

DEFAULT_LINK_GBIT_PER_S = 100.0
_NOVEL_SHARE = 0.05
_MAX_TOKENS = 2 * 10**8


class Outcome:
    def __init__(self, incident: Incident, changes: Changes, seed: int, *, keeps_records: bool = False) -> None:
        self._incident, self._changes, self.seed = incident, changes, seed
        if sum((r.input_tokens or 0) + r.output_tokens for r in incident.requests) * changes.repeat > _MAX_TOKENS:
            raise TracekitError(
                f"a replay holds at most {_MAX_TOKENS:,} tokens; select a window with --since-s and --until-s"
            )
        self._replays = [
            replay for deployment in incident.deployments for replay in self._replays_of(deployment, keeps_records)
        ]
        for replay in self._replays:
            replay.run()
        self._lives = [life for replay in self._replays for life in replay.lives]

    @property
    def devices(self) -> int:
        return sum(len(replay.limits) for replay in self._replays)

    @property
    def output_tokens(self) -> int:
        return sum(len(life.token_times_ns) for life in self._lives)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """As `diagnose` would give them for its trace."""
        served = [life for life in self._lives if life.token_times_ns]
        gaps = [np.diff(life.token_times_ns) for life in served if len(life.token_times_ns) > 1]
        ends_ns = [life.token_times_ns[-1] + life.recorded.delivery_ns for life in served]
        refused = [(life.arrival_ns, life.arrival_ns) for life in self._lives if not life.token_times_ns]
        length_ns, idle_ns = _period_ns([*zip((life.arrival_ns for life in served), ends_ns, strict=True), *refused])
        return {
            "source": "engine",
            "predicted": True,
            "statuses": dict(Counter("ok" if life.token_times_ns else "refused" for life in self._lives)),
            "requests": len(self._lives),
            "output_tokens_per_s": self.output_tokens * 1e9 / length_ns if served else None,
            "ttft_ms": _percentiles_ms([life.token_times_ns[0] - life.arrival_ns for life in served]),
            "itl_ms": _percentiles_ms(np.concatenate(gaps) if gaps else []),
            "tpot_ms": _percentiles_ms([own.mean() for own in gaps]),
            "worst_gap_ms": _percentiles_ms([own.max() for own in gaps]),
            "e2e_ms": _percentiles_ms([end_ns - life.arrival_ns for life, end_ns in zip(served, ends_ns, strict=True)]),
            "period_s": length_ns / 1e9 or None,
            "idle_s": idle_ns / 1e9,
        }

    def attainment(self, targets: Targets) -> float:
        """The share of requests within every target."""

        def meets(life: Life) -> bool:
            gaps_ns = np.diff(life.token_times_ns or [0])
            seen_ns = {"ttft": life.token_times_ns[0] - life.arrival_ns, "tpot": 0, "itl": 0}
            if len(gaps_ns):
                seen_ns |= {"tpot": gaps_ns.mean(), "itl": gaps_ns.max()}
            return all(seen_ns[name] <= target_ms * 1e6 for name, target_ms in targets.given.items())

        return sum(meets(life) for life in self._lives if life.token_times_ns) / len(self._lives)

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
            if len(replay.limits) == 2 and "tracekit.model.kv_bytes_per_token" not in replay.deployment.facts:
                warnings.append("The trace does not record the size of a token's KV, so transfers take no time here.")
            elif len(replay.limits) == 2 and not (replay.deployment.link_gbit_per_s or "link_gbit_per_s" in given):
                warnings.append(f"The link is taken to carry {DEFAULT_LINK_GBIT_PER_S:g} Gbit/s; see link_gbit_per_s.")
        if self.devices > (recorded := sum(len(deployment.limits) for deployment in self._incident.deployments)):
            warnings.append(
                f"This takes {self.devices} devices, each like the {recorded} recorded, with its own weights."
            )
            if str(self._replays[0].deployment.facts.get("tracekit.device.name")).startswith("cpu"):
                warnings.append("Workers on the cores of one CPU can slow each other, which this does not count.")
        return warnings

    def write(self, path: Path) -> None:
        name = f"{self._incident.run} (predicted: {spelled(self._changes.given) or 'no change'})"
        trace = TraceConfig(path, name, "steps")
        with claimed(path):
            for replay in self._replays:
                facts = {**replay.deployment.facts, "tracekit.run.predicted": True}
                write_records(replay.records, trace, *(describe_run(trace, limits, facts) for limits in replay.limits))

    def _replays_of(self, deployment: Deployment, keeps_records: bool) -> list[Replay]:
        changes, origin_ns = self._changes, self._incident.origin_ns
        limits, holds_hits = changes.applied_to(deployment.limits), not self._incident.knows_sharing
        if holds_hits and limits[0].prefix_caching and not deployment.limits[0].prefix_caching:
            raise TracekitError(
                "the trace does not record who shares a prefix, so it cannot say what a cache would hit"
            )
        period_ns = self._incident.period_ns
        token_of: dict[str, int] = {}
        lives = []
        for recorded in self._incident.paced(deployment.requests, changes.rate, changes.repeat):
            prompt: list[int] = []
            for part in recorded.request.parts:
                prompt += [token_of.setdefault(part.name, len(token_of))] * part.tokens
            own_token = token_of.setdefault(recorded.own_part, len(token_of))
            lives.append(Life(recorded, origin_ns + recorded.request.arrival_ns, prompt, own_token))
        pauses = [
            Pause(start_ns := origin_ns + round((at_ns + lap * period_ns) / changes.rate), start_ns + length_ns, reason)
            for lap in range(changes.repeat)
            for at_ns, length_ns, reason in deployment.pauses
        ]
        link = changes.given.get("link_gbit_per_s") or deployment.link_gbit_per_s or DEFAULT_LINK_GBIT_PER_S
        return [
            Replay(
                deployment=deployment,
                limits=limits,
                lives=lives[turn :: changes.replicas],
                pauses=sorted(pauses),
                recorded_ns=partial(self._incident.recorded_ns, rate=changes.rate, repeat=changes.repeat),
                holds_hits=holds_hits,
                transfer_ns_per_byte=8 / link,
                seed=self.seed,
                keeps_records=keeps_records,
            )
            for turn in range(changes.replicas)
        ]


def _period_ns(extents: list[tuple[int, int]]) -> tuple[int, int]:
    """The time that a rate covers, and the idle time left out of it, by the rule in sql/periods.sql."""
    starts_ns, ends_ns = np.array(sorted(extents)).T
    gaps_ns, arrival_gaps_ns = starts_ns[1:] - np.maximum.accumulate(ends_ns)[:-1], np.diff(np.unique(starts_ns))
    usual_ns = np.quantile(arrival_gaps_ns, 0.5, method="lower") if len(arrival_gaps_ns) else 0
    idle_ns = int(gaps_ns[gaps_ns > np.clip(30.0 * usual_ns, 10e9, 60e9)].sum())
    return int(ends_ns.max() - starts_ns[0]) - idle_ns, idle_ns


def _percentiles_ms(values_ns: Any) -> dict[str, float] | None:
    if not len(values_ns):
        return None
    return {f"p{p}": float(np.percentile(values_ns, p)) / 1e6 for p in (50, 90, 99)}
