"""Tells which tool wrote a JSON document, and has it put into OTLP's own form."""

import re
from collections.abc import Iterator
from typing import Any

from tracekit.formats import flat_spans, load_tests

_MAX_DEPTH = 64
TOO_DEEP = f"nested past the limit of {_MAX_DEPTH} levels"

_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles"}
_RENAMED = {
    "batches": "resourceSpans",  # Tempo
    "instrumentationLibrarySpans": "scopeSpans",  # Before OTLP 1.0
    "instrumentationLibrary": "scope",
}


class Malformed(Exception):
    """The reader adds where."""


def as_otlp(document: Any) -> Iterator[dict[str, Any]]:
    _check_depth(document)
    try:
        yield from _convert(document)
    except load_tests.Incomplete as error:
        raise Malformed(str(error)) from None
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"has no {error}" if isinstance(error, KeyError) else f"has a field of the wrong kind ({error})"
        raise Malformed(f"a span {fault[:200]}") from None


def _convert(document: Any) -> Iterator[dict[str, Any]]:
    if isinstance(document, list):
        for item in document:
            yield from _convert(item)
        return
    keys = set(map(_camel_case, document)) if isinstance(document, dict) else {"not an object"}
    if "resourceSpans" in keys:
        request = _respelled(document)
        if not isinstance(request["resourceSpans"], list):
            raise Malformed("JSON, but not an OTLP export request: it has no resourceSpans list")
        yield request
    elif keys <= _OTHER_SIGNALS:
        return
    elif {"spans", "processes"} <= keys:
        yield flat_spans.request_of(flat_spans.from_jaeger(document))
    elif {"traceId", "id"} <= keys:
        yield flat_spans.request_of([flat_spans.from_zipkin(document)])
    elif {"name", "context"} <= keys:
        yield flat_spans.request_of([flat_spans.from_console(document)])
    elif {"name", "startUnixNs"} <= keys:
        yield flat_spans.request_of([flat_spans.from_bare(document)])
    elif {"completed", "totalOutputTokens"} <= keys:
        yield flat_spans.request_of(load_tests.from_vllm_bench(document))
    elif {"metadata", "metrics"} <= keys:
        yield flat_spans.request_of([load_tests.from_aiperf(document)])
    elif "benchmarks" in keys:
        yield flat_spans.request_of(load_tests.from_guidellm(document))
    elif wrapper := next((key for key in ("result", "trace", "data") if key in keys and document.get(key)), None):
        if document.get("status") == "PARTIAL":
            raise Malformed("Tempo returned only part of this trace, which is over its size limit")
        yield from _convert(document[wrapper])
    else:
        raise Malformed(
            "JSON, but not spans: expected OTLP, Jaeger, Tempo, Zipkin v2, the console exporter's, or the results of "
            "vllm bench serve, AIPerf or GuideLLM"
        )


def _respelled(item: Any) -> Any:
    """Attribute names are values in OTLP, so every key is the protocol's own."""
    if isinstance(item, dict):
        return {_camel_case(key): _respelled(value) for key, value in item.items()}
    return list(map(_respelled, item)) if isinstance(item, list) else item


def _camel_case(key: str) -> str:
    key = re.sub("_([a-z])", lambda found: found[1].upper(), key) if "_" in key else key
    return _RENAMED.get(key, key)


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(_MAX_DEPTH):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))
        )
        if not (level := [inner for container in containers for inner in container]):
            return
    raise Malformed(TOO_DEEP)
