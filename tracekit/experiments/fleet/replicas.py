"""Starts `tracekit serve` processes on loopback, and sees that they end."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tracekit.errors import TracekitError
from tracekit.transport.listening import LOOPBACK

_COMMAND = (sys.executable, "-P", "-m", "tracekit.experiments.fleet.tether", "serve", "--host", LOOPBACK, "--port", "0")
_ANNOUNCEMENT = re.compile(r"^Serving .* at (http://[\d.]+:\d+)/v1", re.MULTILINE)
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 60
_POLL_S = 0.1


class Replica(NamedTuple):
    name: str
    flags: Sequence[str]
    variables: Mapping[str, str]


class _Started(NamedTuple):
    name: str
    process: "subprocess.Popen[bytes]"
    log: Path

    def obituary(self) -> TracekitError:
        last_line = (self.log.read_text(errors="replace").strip().splitlines() or ["it said nothing"])[-1]
        return TracekitError(
            f"{self.name} ended with status {self.process.returncode}: {last_line.removeprefix('error: ')}"
        )


@contextmanager
def serving(replicas: Sequence[Replica]) -> Iterator[list[str]]:
    """Yields their URLs once all are ready. When the block ends, so have they, and their spans are written."""
    started: list[_Started] = []
    with ExitStack() as stack:
        logs = Path(stack.enter_context(TemporaryDirectory(prefix="tracekit-")))
        stack.callback(_stop, started)
        for replica in replicas:
            started.append(_start(replica, logs / f"{replica.name}.log"))
        yield _urls_once_ready(started)
        _stop(started)
        if failed := [replica for replica in started if replica.process.returncode]:
            raise failed[0].obituary()


def _start(replica: Replica, log: Path) -> _Started:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **replica.variables}
    environment.pop("TRACEKIT_API_KEY", None)
    with log.open("wb") as file:
        # In a session of its own, so that a Ctrl-C stops the load before it stops the replicas.
        process = subprocess.Popen(
            [*_COMMAND, *replica.flags],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        )
    return _Started(replica.name, process, log)


def _urls_once_ready(started: list[_Started]) -> list[str]:
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        if ended := [replica for replica in started if replica.process.poll() is not None]:
            raise ended[0].obituary()
        found = (_ANNOUNCEMENT.search(replica.log.read_text(errors="replace")) for replica in started)
        if len(urls := [announcement[1] for announcement in found if announcement]) == len(started):
            return urls
        time.sleep(_POLL_S)
    raise TracekitError(f"the replicas were not ready after {_START_TIMEOUT_S} s")


def _stop(started: list[_Started]) -> None:
    """All are told before any is waited for, so a second Ctrl-C leaves none running."""
    for replica in started:
        assert replica.process.stdin
        replica.process.stdin.close()
    for replica in started:
        try:
            replica.process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            replica.process.kill()  # Its own children end when their input does.
            replica.process.wait()
