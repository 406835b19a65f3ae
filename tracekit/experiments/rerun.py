"""Runs a trace's own load on the real engine, under the settings of a what-if."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import instrumented_engine as ie
from instrumented_engine.scheduling.limits import Limits
from tracekit.errors import TracekitError
from tracekit.experiments.replay import Outcome, Progress, replay
from tracekit.prediction.incident import Incident
from tracekit.prediction.loads import as_asked
from tracekit.prediction.settings import Changes

if TYPE_CHECKING:
    from instrumented_engine.model.loading import Model


def require_runnable(incident: Incident, settings: Mapping[str, Any]) -> None:
    if len(incident.deployments) > 1 or Changes(settings).replicas > 1:
        raise TracekitError(
            "a real run is of one engine, or one pair of workers: select an instance, and leave replicas out"
        )
    Changes(settings).applied_to(incident.deployments[0].limits)


def rerun(
    model: "Model",
    incident: Incident,
    settings: Mapping[str, Any],
    path: Path,
    *,
    workers: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {}),
    progress: Progress = lambda sent, ended: None,
) -> Outcome:
    """`workers` is what else the prefill and the decode worker get, such as a device or cores."""
    require_runnable(incident, settings)
    changes, (deployment,) = Changes(settings), incident.deployments
    workload = [recorded.request for recorded in as_asked(incident, changes)[0].requests]
    configs = list(map(_as_settings, changes.applied_to(deployment.limits)))
    pools = None
    if len(configs) == 2:
        prefill, decode = ({**config, **more} for config, more in zip(configs, workers, strict=True))
        pools = ie.Pools(prefill=prefill, decode=decode, link_gbit_per_s=settings.get("link_gbit_per_s"))
    trace = ie.TraceConfig(path, detail="steps")
    return replay(model, ie.EngineConfig(**configs[0]), workload, trace, pools=pools, progress=progress)


def _as_settings(limits: Limits) -> dict[str, Any]:
    return {field.name: getattr(limits, field.name) for field in fields(ie.EngineConfig)}
