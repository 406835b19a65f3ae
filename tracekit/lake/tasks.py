"""Runs tasks in this process, or on a Dask cluster. A task may run twice, so none may mind that."""

import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from instrumented_engine.errors import install_hint
from tracekit.errors import TracekitError
from tracekit.store.progress import quietly, working

if TYPE_CHECKING:
    from distributed import Client, Future

Item = TypeVar("Item")
Result = TypeVar("Result")
Answer = TypeVar("Answer")

_CONNECT_S, _POLL_S = 10, 2
# Long enough for a worker that was killed to be started again.
_NO_WORKER_S = 60


def runner_for(cluster: str | None) -> "Runner":
    return Runner() if cluster is None else ClusterRunner(cluster)


def packed(items: Iterable[Item], size: Callable[[Item], float], most: float) -> list[list[Item]]:
    """Small items share a task, since each task has a fixed cost. Their order is kept."""
    packs: list[list[Item]] = []
    room = 0.0
    for item in items:
        if not packs or size(item) > room:
            packs.append([])
            room = most
        packs[-1].append(item)
        room -= size(item)
    return packs


class Runner:
    """One task after another, here."""

    is_remote = False

    def map(self, doing: str, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        for number, item in enumerate(items, 1):
            with working(f"{doing}: task {number:,} of {len(items):,}"), quietly():
                result = task(item)
            yield result

    def reduce(
        self,
        doing: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        finish: Callable[[Iterable[Result]], Answer],
    ) -> Answer:
        """Only the answer comes back from a cluster."""
        return finish(self.map(doing, task, items))

    def can_read(self, files: Sequence[Path]) -> bool:
        return True


class ClusterRunner(Runner):
    is_remote = True

    def __init__(self, address: str) -> None:
        if find_spec("distributed") is None:
            raise TracekitError(f"--cluster needs Dask: {install_hint('cluster')}")
        self._address = address
        with self._connected():
            pass  # A wrong address is told at once, and not after an hour's work here.

    def map(self, doing: str, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        if not items:
            return
        with self._connected() as client:
            futures = _submit(client, task, list(map(pickle.dumps, items)))
            for number, future in enumerate(futures, 1):
                with working(f"{doing}: task {number:,} of {len(items):,}, on the cluster"):
                    result = self._result(client, future)
                future.release()
                yield result

    def reduce(
        self,
        doing: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        finish: Callable[[Iterable[Result]], Answer],
    ) -> Answer:
        with self._connected() as client, working(f"{doing}, on the cluster"):
            (last,) = _submit(client, finish, [_submit(client, task, list(map(pickle.dumps, items)))])
            answer: Answer = self._result(client, last)
            return answer

    def can_read(self, files: Sequence[Path]) -> bool:
        paths = list(map(str, files))
        with self._connected() as client:
            return all(client.run(lambda: all(os.access(path, os.R_OK) for path in paths)).values())

    @contextmanager
    def _connected(self) -> Iterator["Client"]:
        from distributed import Client  # It is slow to import, and optional.

        try:
            client = Client(self._address, timeout=_CONNECT_S, set_as_default=False, name="tracekit")
        except (OSError, ValueError, TypeError) as error:
            raise TracekitError(f"cannot reach a Dask scheduler at {self._address}: {error}") from error
        with client:
            yield client

    def _result(self, client: "Client", future: "Future[bytes]") -> Any:
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        had_worker_s = time.monotonic()
        try:
            while time.monotonic() - had_worker_s < _NO_WORKER_S:
                with suppress(TimeoutError):
                    return pickle.loads(future.result(timeout=_POLL_S))
                if client.nthreads():
                    had_worker_s = time.monotonic()
        except KilledWorker as error:
            hint = "give each thread 2 GB, or lower TRACEKIT_MEMORY_GB there"
            raise TracekitError(f"one task kept killing its workers, most likely for memory: {hint}") from error
        except ImportError as error:
            raise TracekitError(f"the cluster's workers need this version of tracekit: {error}") from error
        except (FutureCancelledError, OSError) as error:
            raise TracekitError(f"the cluster at {self._address} failed: {error}") from error
        raise TracekitError(f"the cluster at {self._address} has had no worker for {_NO_WORKER_S} s")


def _submit(client: "Client", task: Callable[[Any], Any], items: Sequence[Any]) -> list["Future[bytes]"]:
    """Each item is pickled, or is a list of futures.

    All travels as bytes, so the scheduler needs no tracekit, and Dask turns no named tuple into a plain one.
    """

    def run(packed_task: bytes, item: bytes | list[bytes]) -> bytes:
        unpacked = pickle.loads(item) if isinstance(item, bytes) else map(pickle.loads, item)
        return pickle.dumps(pickle.loads(packed_task)(unpacked))

    name = f"tracekit-{getattr(task, 'func', task).__name__.strip('_')}"
    return list(client.map(run, [pickle.dumps(task)] * len(items), items, key=name, pure=False))
