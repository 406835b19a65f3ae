"""Reads a workload file of either layout, telling them apart by content."""

import gzip
import zlib
from dataclasses import replace
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.formats.text import encoding_of
from tracekit.formats.workloads.csv_layout import parse_csv
from tracekit.formats.workloads.jsonl_layout import parse_jsonl
from tracekit.formats.workloads.request import Workload


def read_workload(path: Path) -> Workload:
    """In order of arrival, with the first at time 0."""
    text = _read_text(path)
    if not text.strip():
        raise TracekitError(f"{path} is empty")
    try:
        workload = parse_jsonl(text) if text.lstrip().startswith(("{", "[")) else parse_csv(text)
    except TracekitError as error:
        raise TracekitError(f"{path}, {error}") from None
    if not workload:
        raise TracekitError(f"{path} holds no requests")
    workload.sort(key=lambda request: request.arrival_ns)
    return [replace(request, arrival_ns=request.arrival_ns - workload[0].arrival_ns) for request in workload]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return data.decode(encoding_of(data))
    except FileNotFoundError:
        raise TracekitError(f"{path} does not exist") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TracekitError(f"{path} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise TracekitError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise TracekitError(f"{path} is not UTF-8 text; a workload is CSV or JSON lines") from None
