"""Tells which tool wrote a JSON document, and has it put into OTLP's own form."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tracekit.formats import flat_spans, load_tests
from tracekit.formats.flat_spans import FlatSpan
from tracekit.formats.records import Note, leaving_out

MAX_DEPTH = 64
TOO_DEEP = f"nested past the limit of {MAX_DEPTH} levels"
SPAN_LEVEL = 6  # In a request: resourceSpans, an entry, scopeSpans, an entry, spans, and then the span.

_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles"}
_RENAMED = {
    "batches": "resourceSpans",  # Tempo
    "instrumentationLibrarySpans": "scopeSpans",  # Before OTLP 1.0
    "instrumentationLibrary": "scope",
}


class _Tool(NamedTuple):
    keys: set[str]
    """Those that tell a parsed record, in camel case."""
    sign: str
    """A pattern that tells a file from its start, which may be too little to parse."""
    convert: Callable[[Any, Note], Iterable[FlatSpan]]


# By the name of each tool's kind of record.
_TOOLS = {
    "Jaeger trace": _Tool({"spans", "processes"}, '"traceID"', flat_spans.from_jaeger),
    "Zipkin span": _Tool(
        {"traceId", "id"}, r'"localEndpoint"|"traceId"\s*:[^{]*"id"', lambda span, _: [flat_spans.from_zipkin(span)]
    ),
    "console exporter's span": _Tool(
        {"name", "context"}, r'"context"\s*:\s*\{\s*"trace_id"', lambda span, _: [flat_spans.from_console(span)]
    ),
    "span": _Tool({"name", "startUnixNs"}, '"start_unix_ns"', lambda span, _: [flat_spans.from_bare(span)]),
    "SGLang bench_serving result": _Tool(
        {"completed", "totalOutputTokensRetokenized"},
        '"total_output_tokens_retokenized"',
        lambda result, _: load_tests.from_sglang_bench(result),
    ),
    "vllm bench serve result": _Tool(
        {"completed", "totalOutputTokens"},
        r'"total_output_tokens"\s*:\s*\d',
        lambda result, _: load_tests.from_vllm_bench(result),
    ),
    "AIPerf record": _Tool(
        {"metadata", "metrics"}, '"request_start_ns"', lambda record, _: [load_tests.from_aiperf(record)]
    ),
    "GuideLLM report": _Tool({"benchmarks"}, r'"guidellm_version"|^\W*"benchmarks"', load_tests.from_guidellm),
}
_OTLP_SIGN = r'"(resource_?[sS]pans|batches)"|^\{"resource(Metrics|Logs)"'
SIGNS_OF_SPANS = re.compile("|".join([_OTLP_SIGN, *(tool.sign for tool in _TOOLS.values())]), re.ASCII)


class Malformed(Exception):
    """A record cannot be read. The reader adds where."""


def as_otlp(document: Any, note: Note) -> Iterator[dict[str, Any]]:
    """Each record that cannot be read is left out, and `note` is told why."""
    try:
        yield from _convert(document, note, depth=0)
    except Malformed as error:
        note(str(error))


def _is_too_deep(item: Any, level: int = 0) -> bool:
    """`level` is how deep `item` itself lies."""
    items = [item]
    for _ in range(MAX_DEPTH - level):
        containers = (one.values() if isinstance(one, dict) else one for one in items if isinstance(one, (dict, list)))
        if not (items := [inner for container in containers for inner in container]):
            return False
    return True


def _convert(document: Any, note: Note, depth: int) -> Iterator[dict[str, Any]]:
    if depth > MAX_DEPTH:
        raise Malformed(TOO_DEEP)
    if isinstance(document, list):
        for number, item in enumerate(document, start=1):
            try:
                yield from _convert(item, note, depth + 1)
            except Malformed as error:
                note(f"{error} (item {number:,} of a list)")
        return
    keys = set(map(_camel_case, document)) if isinstance(document, dict) else {"not an object"}
    if "resourceSpans" in keys:
        yield _otlp_request(document, note)
    elif keys <= _OTHER_SIGNALS:
        return
    elif "aiperfVersion" in keys:
        raise Malformed("a summary from AIPerf, with no single requests: give its profile_export.jsonl, or its folder")
    elif kind := next((kind for kind, tool in _TOOLS.items() if tool.keys <= keys), None):
        yield from _tool_request(kind, document, note)
    elif wrapper := next((key for key in ("result", "trace", "data") if key in keys and document.get(key)), None):
        if document.get("status") == "PARTIAL":
            raise Malformed("Tempo returned only part of this trace, which is over its size limit")
        yield from _convert(document[wrapper], note, depth + 1)
    else:
        raise Malformed(
            "JSON, but not spans: expected OTLP, Jaeger, Tempo, Zipkin v2, the console exporter's, or the results of "
            "vllm bench serve, SGLang's bench_serving, AIPerf or GuideLLM"
        )


def _otlp_request(document: dict[str, Any], note: Note) -> dict[str, Any]:
    if _is_too_deep(document):
        for scoped in (one for entry in _objects(document, "resourceSpans") for one in _objects(entry, "scopeSpans")):
            for span in [span for span in _objects(scoped, "spans") if _is_too_deep(span, SPAN_LEVEL)]:
                note(f"the span {str(span.get('name'))[:80]!r} is {TOO_DEEP}")
                span.clear()
            scoped["spans"] = list(filter(None, _objects(scoped, "spans")))
        if _is_too_deep(document):
            raise Malformed(TOO_DEEP)
    request: dict[str, Any] = _respelled(document)
    if not isinstance(request["resourceSpans"], list):
        raise Malformed("JSON, but not an OTLP export request: it has no resourceSpans list")
    return request


def _tool_request(kind: str, document: dict[str, Any], note: Note) -> Iterator[dict[str, Any]]:
    if _is_too_deep(document):
        raise Malformed(TOO_DEEP)
    with leaving_out(kind, document, note):
        yield flat_spans.request_of(_TOOLS[kind].convert(document, note))


def _objects(parent: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """Those in a list of OTLP's, however its name is spelled."""
    lists = (items for key, items in parent.items() if _camel_case(key) == name and isinstance(items, list))
    return [item for items in lists for item in items if isinstance(item, dict)]


def _respelled(item: Any) -> Any:
    """Attribute names are values in OTLP, so every key is the protocol's own."""
    if isinstance(item, dict):
        return {_camel_case(key): _respelled(value) for key, value in item.items()}
    return list(map(_respelled, item)) if isinstance(item, list) else item


def _camel_case(key: str) -> str:
    key = re.sub("_([a-z])", lambda found: found[1].upper(), key) if "_" in key else key
    return _RENAMED.get(key, key)
