"""Loading a model and replaying a workload, with progress on standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

import instrumented_engine as ie
from tracekit.cli.terminal import warn
from tracekit.experiments.calibration import Calibration, calibrate
from tracekit.experiments.replay import Progress
from tracekit.present.numbers import duration

if TYPE_CHECKING:
    from instrumented_engine.model.loading import Model

_LOG_INTERVAL_S = 10


def load_quietly(name: str, **options: Any) -> "Model":
    quieten_libraries(name)
    return ie.load_model(name, **options)


def quieten_libraries(name: str) -> None:
    """So that a failure to load is one line. Downloads still show on a terminal."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if sys.stderr.isatty():
        warn(f"Loading {name}")
    else:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def calibrate_aloud(model: "Model") -> Calibration:
    return describe_pace(f"On {model.device}", calibrate(model))


def describe_pace(where: str, calibration: Calibration) -> Calibration:
    warn(
        f"{where}, a decode step takes {duration(calibration.step_ns)}, "
        f"as long as {calibration.tokens_worth(1):,} prompt tokens. The load is set from that."
    )
    return calibration


@contextmanager
def showing_progress(num_requests: int) -> Iterator[Progress]:
    """A bar on a terminal; otherwise a line now and then. Drawing is rare, since it competes for the GIL."""
    if not sys.stderr.isatty():
        logged_at = time.monotonic()

        def log(sent: int, ended: int) -> None:
            nonlocal logged_at
            if time.monotonic() - logged_at >= _LOG_INTERVAL_S:
                logged_at = time.monotonic()
                warn(f"{sent:,} of {num_requests:,} requests sent, {ended:,} ended")

        yield log
        return
    columns = (
        BarColumn(),
        TextColumn("{task.completed} of {task.total} ended, {task.fields[open]} open"),
        TimeElapsedColumn(),
    )
    with ProgressBar(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=num_requests, open=0)
        yield lambda sent, ended: bar.update(task, completed=ended, open=sent - ended)
