"""The resource attributes that say which engine, model and settings a span came from."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from instrumented_engine.config import TraceConfig
from instrumented_engine.scheduling.limits import Limits

SCHEMA_VERSION = 1


def describe_run(trace: TraceConfig, limits: Limits, facts: Mapping[str, Any]) -> dict[str, Any]:
    settings = {f"tracekit.engine.{name}": value for name, value in asdict(limits).items()}
    return describe_process("instrumented_engine", trace, {**settings, **facts})


def describe_process(service: str, trace: TraceConfig, facts: Mapping[str, Any]) -> dict[str, Any]:
    """`OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES` add to these, but cannot falsify a fact."""
    run_name = time.strftime("%Y-%m-%d-%H%M%S")
    if trace.path:
        run_name = Path(trace.path).name.removesuffix(".gz").removesuffix(".jsonl").removesuffix(".otlp")
    defaults = Resource.create({"service.name": service, "tracekit.run.name": run_name})
    fixed = Resource(
        {
            # Keys and step ids restart with each engine, so two engines must never share this.
            "service.instance.id": uuid.uuid4().hex[:16],
            "tracekit.schema.version": SCHEMA_VERSION,
            **({"tracekit.run.name": trace.run_name} if trace.run_name else {}),
            **facts,
        }
    )
    return dict(defaults.merge(OTELResourceDetector().detect()).merge(fixed).attributes)
