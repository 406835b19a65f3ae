"""One module per engine or tool: how its spans fill the model, and what they can show. See docs/development.md."""

from tracekit.sources import client, request_traces, sglang, span_schema, trtllm, vllm
from tracekit.sources.source import Engine, Source

# The fullest first. A span belongs to the first that recognizes it, and an instance to the first that recorded it.
SOURCES = (
    span_schema.SOURCE,
    request_traces.SOURCE,
    sglang.SOURCE,
    trtllm.SOURCE,
    vllm.SOURCE,
    client.SOURCE,
)


def source_named(name: str) -> Source:
    return next(source for source in SOURCES if source.name == name)


def engine_named(name: str | None) -> Engine:
    """An engine that is not known gets our own names for its settings."""
    return next((one.engine for one in SOURCES if one.engine and one.engine.name == name), span_schema.ENGINE)
