"""The process that builds spans from the records on its input, and hands them to their destinations."""

import gc
import logging
import os
import pickle
import sys
from collections.abc import Iterator
from typing import BinaryIO

from opentelemetry.sdk.trace import TracerProvider

from instrumented_engine.errors import EngineError, first_line
from instrumented_engine.processes import become_child
from instrumented_engine.records import Record
from instrumented_engine.telemetry.destinations import Destinations
from instrumented_engine.telemetry.rotating_files import RotatingFiles
from instrumented_engine.telemetry.spans import SpanBuilder


def main() -> None:
    become_child()
    path, rotation, backend, detail, resources, hasher = pickle.load(sys.stdin.buffer)
    destinations = Destinations(RotatingFiles(path, rotation) if path and rotation else path, None, *resources)
    sampler, problems = None, []
    if backend:
        try:
            sampler = TracerProvider().sampler
            destinations.add_backend(backend)
        except Exception as error:  # The SDK and gRPC read variables and files of their own. The file goes on.
            problems.append(f"none go to {backend.name}: {first_line(error)}")
            logging.warning("of the spans, %s", problems[0])
    builder = SpanBuilder(resources, detail, sampler, hasher)
    if hasattr(os, "nice"):
        os.nice(10)  # Where cores are few, the engine goes first.
    gc.freeze()
    gc.set_threshold(100_000)  # Spans hold no cycles, and looking for some would double the work.
    print("ready", flush=True)
    for records in _messages(sys.stdin.buffer):
        for worker, spans in builder.batches(records):
            destinations.put(spans, worker)
    try:
        destinations.close()
    except EngineError as error:
        problems.append(str(error))
    if problems:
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
