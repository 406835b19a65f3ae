"""The resource attributes that say which engine, model and settings a span came from."""

import socket
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from instrumented_engine.config import ServerTrace, TraceConfig
from instrumented_engine.scheduling.limits import Limits

# Each detail claims the oldest version that can hold it, so that older readers go on reading what they could.
_SCHEMA_VERSIONS = {"full": 1, "steps": 1, "changes": 2}


def describe_run(trace: TraceConfig, limits: Limits, facts: Mapping[str, Any]) -> dict[str, Any]:
    settings = {f"tracekit.engine.{name}": value for name, value in asdict(limits).items()}
    resource = describe_process("instrumented_engine", trace, {**settings, **facts})
    if limits.role != "colocated" and resource["service.instance.id"] != resource["tracekit.instance.life"]:
        resource["service.instance.id"] += f"-{limits.role}"  # Both workers read the same variable.
    return resource


def describe_process(
    service: str, trace: TraceConfig, facts: Mapping[str, Any], version: str | None = None
) -> dict[str, Any]:
    """`OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES` add to these, but cannot falsify a fact."""
    run_name = time.strftime("%Y-%m-%d-%H%M%S")
    if trace.path:
        run_name = Path(trace.path).name.removesuffix(".gz").removesuffix(".jsonl").removesuffix(".otlp")
    # Keys and step ids restart with each engine. This tells engines apart even if the operator gives them one id.
    life = uuid.uuid4().hex[:16]
    given = {name: text for name, text in OTELResourceDetector().detect().attributes.items() if text != ""}
    is_unnamed = isinstance(trace, ServerTrace) and not (trace.run_name or "tracekit.run.name" in given)
    defaults = Resource.create({"service.name": service, "service.instance.id": life, "tracekit.run.name": run_name})
    named = {**defaults.attributes, "host.name": socket.gethostname()}
    named |= ({"service.version": version} if version else {}) | given
    if facts.get("tracekit.run.predicted"):  # It ran nowhere, and the variables name some real process.
        named = {name: text for name, text in named.items() if name not in ("host.name", "k8s.pod.name")}
        named["service.instance.id"] = life
    return {
        **named,
        "tracekit.instance.life": life,
        "tracekit.schema.version": _SCHEMA_VERSIONS[trace.detail],
        **({"tracekit.run.name": trace.run_name} if trace.run_name else {}),
        **({"tracekit.run.unnamed": True} if is_unnamed else {}),
        **facts,
    }
