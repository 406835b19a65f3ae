"""JSON, as lines or one array: Mooncake's layout, extended with real prompts and sampling settings."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.formats.workloads.dates import parse_times_ns
from tracekit.formats.workloads.label_fields import LabelReader
from tracekit.formats.workloads.request import MAX_TOKENS, Part, Request, Workload

_MOONCAKE_BLOCK_TOKENS = 512
_DEFAULT_OUTPUT_TOKENS = 64


def _is_count(item: Any) -> bool:
    return type(item) is int and 0 <= item < MAX_TOKENS


def _is_number(item: Any) -> bool:
    return type(item) in (int, float) and 0 <= item < 1e15


def _is_list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda items: isinstance(items, list) and all(is_valid(item) for item in items)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)


def _is_part(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and _is_count(item[1])


_COUNT = (_is_count, f"a whole number of tokens under {MAX_TOKENS:,}")
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "timestamp": (
        lambda item: isinstance(item, str) or (type(item) in (int, float) and 0 <= item < 1e19),
        "a number, 0 or more, or a date and time",
    ),
    "input_length": _COUNT,
    "output_length": _COUNT,
    "max_tokens": _COUNT,
    "keep_last_tokens": _COUNT,
    "hash_ids": (_is_list_of(lambda item: type(item) in (int, str)), "a list of block ids"),
    "parts": (_is_list_of(_is_part), "a list of [name, tokens] pairs"),
    "prompt": (lambda item: isinstance(item, str) or _is_list_of(_is_count)(item), "text or a list of token ids"),
    "messages": (_is_list_of(_is_message), "a list of objects with text for role and content"),
    "request_id": (lambda item: isinstance(item, str), "text"),
    "cache_salt": (lambda item: isinstance(item, str), "text"),
    "ignore_eos": (lambda item: isinstance(item, bool), "true or false"),
    "temperature": (_is_number, "a number, 0 or more"),
    "top_p": (lambda item: _is_number(item) and 0 < item <= 1, "above 0 and at most 1"),
    "seed": (lambda item: type(item) is int, "a whole number"),
}
_FIELD_OF_LETTERS = {name.replace("_", ""): name for name in _FIELDS}
_FIELD_OF_LETTERS |= {"contexttokens": "input_length", "generatedtokens": "output_length"}  # As in the CSV layout.
_LIKE_A_TIME = re.compile(r"time|arriv|^ts$", re.IGNORECASE)
_VERBATIM = ("request_id", "cache_salt", "temperature", "top_p", "seed", "keep_last_tokens")

_logger = logging.getLogger(__name__)


def parse_jsonl(text: str) -> Workload:
    workload: Workload = []
    times: list[tuple[str, str]] = []
    label_reader = LabelReader()
    for where, item in _items(text):
        try:
            row = _checked_row(item)
            labels = label_reader.read({_letters(name): cell for name, cell in row.items()}, where)
            workload.append(_request(row, labels))
            if "timestamp" in row:
                stamp = row["timestamp"]
                times.append((where, stamp.strip() if isinstance(stamp, str) else f"{Decimal(repr(stamp)):f}"))
            if len(times) not in (0, len(workload)):
                raise TracekitError("give a timestamp in every row or in none")
        except TracekitError as error:
            raise TracekitError(f"{where}: {error}") from None
        if len(workload) == 1 and not times and (unread := [name for name in row if _LIKE_A_TIME.search(name)]):
            _logger.warning("%s is not read, so all requests are sent at once; call it timestamp", unread[0])
    if not times:
        return workload
    return [
        replace(r, arrival_ns=ns) for r, ns in zip(workload, parse_times_ns(times, plain_unit_ns=10**6), strict=True)
    ]


def write_workload(workload: Workload, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(_row(request)) + "\n" for request in workload), encoding="utf-8")
    except OSError as error:
        raise TracekitError(f"cannot write the workload {path}: {error.strerror}") from error


def _items(text: str) -> Iterator[tuple[str, Any]]:
    is_array = text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_array else text.split("\n"), start=1):
        try:
            if is_array:
                yield from ((f"item {index}", item) for index, item in enumerate(json.loads(line), start=1))
            elif line.strip():
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            number += getattr(error, "lineno", 1) - 1
            raise TracekitError(f"line {number}: not valid JSON; expected one request a line, or one array") from None


def _checked_row(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise TracekitError("expected a JSON object for each request")
    if "resourceSpans" in given:
        raise TracekitError("this is a span file, not a workload")
    row: dict[str, Any] = {}
    for spelling, item in given.items():
        name = _FIELD_OF_LETTERS.get(_letters(spelling)) or spelling
        if item is None:
            continue
        if name in _FIELDS and name in row and row[name] != item:
            raise TracekitError(f"{name} is given twice, in different spellings")
        row.setdefault(name, _whole(item))
    for name, (is_valid, expected) in _FIELDS.items():
        if name in row and not is_valid(row[name]):
            raise TracekitError(f"{name} must be {expected}, not {json.dumps(row[name])[:40]}")
    return row


@lru_cache(maxsize=256)
def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _whole(item: Any) -> Any:
    """pandas writes 5 as 5.0 in a column that has gaps."""
    return int(item) if isinstance(item, float) and math.isfinite(item) and item.is_integer() else item


def _request(row: dict[str, Any], labels: dict[str, Any]) -> Request:
    if "prompt" in row and "messages" in row:
        raise TracekitError("give prompt or messages, not both")
    prompt = row.get("prompt", row.get("messages"))
    if prompt is None and "input_length" not in row:
        raise TracekitError("a request needs prompt, messages or input_length")
    if prompt is None and not {"output_length", "max_tokens"} & row.keys():
        raise TracekitError("a request with input_length needs output_length")
    is_token_ids = isinstance(row.get("prompt"), list)
    return Request(
        arrival_ns=0,
        input_tokens=len(row["prompt"]) if is_token_ids else row.get("input_length"),
        output_tokens=row.get("output_length", row.get("max_tokens", _DEFAULT_OUTPUT_TOKENS)),
        ignore_eos=row.get("ignore_eos", "output_length" in row or prompt is None),
        parts=_parts(row) if prompt is None else (),
        prompt=prompt,
        **{name: row[name] for name in _VERBATIM if name in row},
        **labels,
    )


def _parts(row: dict[str, Any]) -> tuple[Part, ...]:
    blocks = row.get("parts") or [(str(block), _MOONCAKE_BLOCK_TOKENS) for block in row.get("hash_ids", [])]
    parts = []
    tokens_left = row["input_length"]
    for name, tokens in blocks:
        if tokens and not tokens_left:
            raise TracekitError(
                f"its blocks cover more than input_length; each of hash_ids stands for {_MOONCAKE_BLOCK_TOKENS} tokens"
            )
        parts.append(Part(name, min(tokens, tokens_left)))
        tokens_left -= parts[-1].tokens
    return tuple(parts)


def _row(request: Request) -> dict[str, Any]:
    row: dict[str, Any] = {"timestamp": request.arrival_ns / 10**6}
    if request.prompt is None:
        row["input_length"] = request.input_tokens
    else:
        is_chat = isinstance(request.prompt, list) and any(isinstance(item, dict) for item in request.prompt)
        row["messages" if is_chat else "prompt"] = request.prompt
    row["output_length"] = request.output_tokens
    for field in fields(request):
        is_optional = field.default is not MISSING and field.name not in ("prompt", "input_tokens")
        if is_optional and getattr(request, field.name) != field.default:
            row[field.name] = getattr(request, field.name)
    return row
