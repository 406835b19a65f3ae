"""The fields that each tool's records must have. Only a record that could not be converted is held to them."""

from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, create_model


def _record(required: dict[str, Any], **optional: Any) -> Any:
    fields: dict[str, Any] = {name: (kind, ...) for name, kind in required.items()}
    fields |= {name: (kind | None, None) for name, kind in optional.items()}
    return create_model("Record", __config__=ConfigDict(strict=True, allow_inf_nan=False), **fields)


def _list_of(kind: Any) -> Any:
    return list[kind]


_TAGS = _list_of(_record({"key": str, "value": Any}))
_PROCESS = _record({"serviceName": str}, tags=_TAGS)
_JAEGER_SPAN = _record(
    {"traceID": str, "spanID": str, "operationName": str, "startTime": float, "duration": float},
    tags=_TAGS,
    references=_list_of(_record({"refType": str, "traceID": str, "spanID": str})),
    logs=_list_of(_record({"timestamp": float}, fields=_TAGS)),
    process=_PROCESS,
)
_CONTEXT = _record({"trace_id": str, "span_id": str})
_TIME_METRIC, _TIMES_METRIC = (_record({"value": kind, "unit": str}) for kind in (float, list[float]))
_GUIDELLM_TIMES = _record(
    {},
    **dict.fromkeys(("request_start", "request_end", "targeted_start", "targeted_start_time", "resolve_end"), float),
    **dict.fromkeys(("first_token_iteration", "last_token_iteration"), float),
)
_GUIDELLM_REQUEST = _record(
    {"request_id": str},
    info=_record({"timings": _GUIDELLM_TIMES}),
    scheduler_info=_GUIDELLM_TIMES,
    first_token_time=float,
    last_token_time=float,
)
_GUIDELLM_OUTCOMES = _record({}, **dict.fromkeys(("successful", "incomplete", "errored"), list))

_RECORDS: dict[str, Any] = {
    "Jaeger trace": _record({"spans": list, "processes": dict}),
    "Jaeger span": _JAEGER_SPAN,
    "GuideLLM request": _GUIDELLM_REQUEST,
    "Zipkin span": _record(
        {"traceId": str, "id": str},
        **dict.fromkeys(("parentId", "name", "kind"), str),
        **dict.fromkeys(("timestamp", "duration"), float),
        **dict.fromkeys(("tags", "localEndpoint"), dict),
        annotations=_list_of(_record({"timestamp": float, "value": str})),
    ),
    "console exporter's span": _record(
        {"name": str, "context": _CONTEXT, "start_time": str, "end_time": str},
        **dict.fromkeys(("parent_id", "kind"), str),
        **dict.fromkeys(("attributes", "status", "resource"), dict),
        events=_list_of(_record({"name": str, "timestamp": str}, attributes=dict)),
        links=_list_of(_record({"context": _CONTEXT})),
    ),
    "span": _record({"start_unix_ns": float, "end_unix_ns": float}, attributes=dict),
    "vllm bench serve result": _record(
        {
            **dict.fromkeys(("start_times", "ttfts"), list[float]),
            **dict.fromkeys(("errors", "input_lens", "output_lens"), list),
            "itls": list[list[float]],
        },
        **dict.fromkeys(("queue_times", "latencies"), list[float]),
        date=str,
    ),
    "SGLang bench_serving result": _record(
        {
            **dict.fromkeys(("errors", "input_lens", "output_lens"), list),
            **{"ttfts": list[float], "itls": list[list[float]], "duration": float},
        },
        max_concurrency=int,
        cached_tokens=list,
    ),
    "AIPerf record": _record(
        {"metadata": _record({"request_start_ns": int, "request_end_ns": int}, credit_issued_ns=int)},
        metrics=_record(
            {},
            **dict.fromkeys(("time_to_first_token", "ttft", "request_latency"), _TIME_METRIC),
            **dict.fromkeys(("input_sequence_length", "output_sequence_length"), _record({"value": float})),
            inter_chunk_latency=_TIMES_METRIC,
        ),
    ),
    "GuideLLM report": _record(
        {"benchmarks": _list_of(_record({"requests": _GUIDELLM_OUTCOMES}, config=dict, args=dict))}
    ),
}
_KINDS = {"model": "an object", "dict": "an object", "list": "a list", "string": "text", "int": "a whole number"}


def first_fault(kind: str, record: Any, where: str) -> str | None:
    """Such as: benchmarks[0].requests.successful[3] has no 'request_id'."""
    try:
        TypeAdapter(_RECORDS[kind]).validate_python(record)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "missing":
            return f"{_spelled(where, fault['loc'][:-1]) or 'it'} has no {fault['loc'][-1]!r}"
        expected = _KINDS.get(fault["type"].removesuffix("_type"), "a number")
        return f"{_spelled(where, fault['loc'])} is of the wrong kind: it should be {expected}"
    return None


def _spelled(where: str, path: tuple[int | str, ...]) -> str:
    return (where + "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in path)).lstrip(".")
