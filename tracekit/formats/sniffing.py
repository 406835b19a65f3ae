"""What a file's start says of it: whether it holds spans, and how its records are framed."""

import codecs
import re
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.formats.unpacking import BrokenCompression, Unpacker

PLAIN_OPENING = b'{"resourceSpans"'
_SIGNS_OF_SPANS = re.compile(
    rb'"(resource_?[sS]pans|batches|traceID|localEndpoint|start_unix_ns|request_start_ns|guidellm_version)"'
    rb'|"traceId"\s*:[^{]*"id"|"context"\s*:\s*\{\s*"trace_id"|"total_output_tokens"\s*:\s*\d|^\W*"benchmarks"'
)
_SNIFF_BYTES = 2**20


def holds_spans(path: Path) -> bool:
    """A guess from its start. If it is damaged, yes: reading it for real will say how."""
    try:
        with Unpacker(path).open() as stream:
            start = stream.peek(4096)[:4096]
            if framing_of(start) != "text":
                return True
            if start.startswith(b"\0") and ".jsonl" in path.name:  # Its first block was lost.
                return True
            if start.strip() and PLAIN_OPENING.startswith(start):
                return True
            start = stream.read(_SNIFF_BYTES)
    except (OSError, EOFError, BrokenCompression, TracekitError):
        return True
    if b"\n" + PLAIN_OPENING in start or b"\0" + PLAIN_OPENING in start:  # Its first line is damaged.
        return True
    is_json = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    return is_json and bool(
        _SIGNS_OF_SPANS.search(start) or start.startswith((b'{"resourceMetrics"', b'{"resourceLogs"'))
    )


def framing_of(start: bytes) -> str:
    """A protobuf request starts with the byte of a newline, and soon has bytes that no text does."""
    if len(start) > 4 and start[0] < 9 and (start[4:5] in (b"\n", b"{") or start[4:6] in (b"\x28\xb5", b"\x1f\x8b")):
        return "prefixed"
    return "protobuf" if start.startswith(b"\n") and b"\x12" in start else "text"
