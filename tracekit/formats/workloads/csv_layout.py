"""The layout of the Azure LLM inference traces: TIMESTAMP, ContextTokens, GeneratedTokens."""

import csv
import re
from typing import Any

from tracekit.errors import TracekitError
from tracekit.formats.workloads.dates import parse_times_ns
from tracekit.formats.workloads.label_fields import LABEL_SPELLINGS, LabelReader
from tracekit.formats.workloads.request import MAX_TOKENS, Request, Workload

_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_MAX_TITLE_LINES = 20
_WHOLE_NUMBER = re.compile(r"\d{1,9}(\.0{1,2})?")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,'\u00a0\u202f ]\d{3}){1,2}")


def parse_csv(text: str) -> Workload:
    lines = text.splitlines(keepends=True)
    header_index, delimiter, names = _find_header(lines)
    positions = [names.index(column) for column in _COLUMNS]
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True)
    table: list[tuple[int, str, str, str]] = []
    labels: dict[int, dict[str, Any]] = {}
    label_reader = LabelReader()
    try:
        for cells in reader:
            number = header_index + 1 + reader.line_num
            if not "".join(cells).strip():
                continue
            if len(cells) <= max(positions) or "".join(cells[len(names) :]).strip():
                raise TracekitError(f"line {number}: has {len(cells)} fields, and the header has {len(names)}")
            timestamp, prompt, output = (cells[position].strip() for position in positions)
            table.append((number, timestamp, prompt, output))
            named = {name: _id(cell) for name, cell in zip(names, cells, strict=False) if name in LABEL_SPELLINGS}
            labels[number] = label_reader.read(named, f"line {number}")
    except csv.Error as error:
        raise TracekitError(f"line {header_index + 1 + reader.line_num}: {error}") from None
    times_ns = parse_times_ns([(f"line {number}", timestamp) for number, timestamp, _, _ in table], plain_unit_ns=10**9)
    return [
        Request(
            arrival_ns=time_ns,
            input_tokens=_count(prompt, "ContextTokens", number),
            output_tokens=_count(output, "GeneratedTokens", number),
            **labels[number],
        )
        for time_ns, (number, _, prompt, output) in zip(times_ns, table, strict=True)
    ]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in line.split(delimiter)]
            if all(column in names for column in _COLUMNS):
                return index, delimiter, names
    raise TracekitError(
        "line 1: expected JSON lines, or a CSV header with TIMESTAMP, ContextTokens and GeneratedTokens"
    )


def _id(cell: str) -> str:
    """pandas writes 5 as 5.0 in a column that has gaps."""
    return cell.removesuffix(".0") if re.fullmatch(r"\d+\.0", cell) else cell


def _count(cell: str, column: str, number: int) -> int:
    digits = re.sub(r"\D", "", cell) if _GROUPED_NUMBER.fullmatch(cell) else cell
    if not _WHOLE_NUMBER.fullmatch(digits) or float(digits) >= MAX_TOKENS:
        raise TracekitError(
            f"line {number}: {column} must be a whole number of tokens under {MAX_TOKENS:,}, not {cell[:40]!r}"
        )
    return int(float(digits))
