"""The process that builds spans from the records on its input, and hands them to their destinations."""

import gc
import logging
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from instrumented_engine.records import Record
from instrumented_engine.telemetry.outbox import Outbox
from instrumented_engine.telemetry.span_file import SpanFile
from instrumented_engine.telemetry.spans import SpanBuilder


def main() -> None:
    # The end of the input is the only signal to stop, so that an interrupted engine keeps its spans.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="warning: %(message)s")
    trace, resource = pickle.load(sys.stdin.buffer)
    builder = SpanBuilder(resource, trace.detail)
    outboxes = [Outbox(SpanFile(Path(trace.path), resource), resource)]
    if hasattr(os, "nice"):
        os.nice(10)  # Where cores are few, the engine goes first.
    gc.freeze()
    gc.set_threshold(100_000)  # Spans hold no cycles, and looking for some would double the work.
    print("ready", flush=True)
    for records in _messages(sys.stdin.buffer):
        for spans in builder.batches(records):
            for outbox in outboxes:
                outbox.put(spans)
    if problems := [problem for outbox in outboxes if (problem := outbox.close())]:
        _report("; ".join(problems))
        sys.exit(1)


def _messages(pipe: BinaryIO) -> Iterator[Iterator[Record]]:
    while True:
        try:
            yield map(pickle.loads, pickle.load(pipe))
        except (EOFError, pickle.UnpicklingError):  # The engine closed the pipe, or died mid-message.
            return


def _report(problem: str) -> None:
    """To the engine, which raises it; or if the engine is gone, to its terminal."""
    try:
        os.write(sys.stdout.fileno(), problem.encode(errors="replace"))
    except OSError:
        logging.warning("spans are missing: %s", problem)


if __name__ == "__main__":
    main()
