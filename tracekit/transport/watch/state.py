"""What a watcher remembers between runs, and the folder that it is kept in."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import filelock
import platformdirs
from pydantic import BaseModel, ValidationError

from tracekit.errors import TracekitError

STATE_FORMAT = 1
SECOND_NS = 10**9
TICK_NS = 5 * SECOND_NS
SPOOL = "spool"

Event = dict[str, Any]

_STATE, _LOCK = "state.json", "watcher.lock"


class Cursor(BaseModel):
    """How far a file has been read."""

    offset: int = 0
    lines: int = 0
    mark: int = 0
    """A checksum of its first bytes, and of those before `offset`."""
    version: tuple[int, int] = (0, 0)
    """Its size and time of change, when nothing was left to read."""


class Replica(BaseModel):
    """What is diagnosed as one: an engine with its restarts, or all the workers of separate pools."""

    id: str
    name: str
    places: list[str]
    """Its ids, pods and hosts."""
    run: str
    fleet: str
    """The same for runs that nobody named, from servers of one model."""
    kind: str
    """The same for replicas that may be each other's peers."""
    source: str
    resource_ids: list[int] = []

    judged_ns: int = 0
    """The last tick that was screened."""
    first_ns: int = 0
    requested_ns: int = 0
    """The last tick in which a request of its showed."""
    quiet_ticks: int = 0
    """For how many ticks others have had spans since."""
    vitals: list[dict[str, float]] = []
    """Of its latest ticks, oldest first."""
    off_since_ns: int = 0
    off_ns: int = 0
    """The first and last tick of the latest stretch in which it looked off."""
    off_vitals: list[str] = []
    """Those that did, in that stretch."""
    examined_ns: int = 0
    references: dict[str, str] = {}
    """Calm stretches to compare it with, as files of the spool: its `first`, and the one `before` its incidents."""


class Trouble(BaseModel):
    """An incident as one diagnosis saw it."""

    cause: str
    replicas: list[str]
    instances: list[str]
    instance_names: list[str]
    start_ns: int
    end_ns: int
    first_arrival_ns: int
    cost_ns: int
    requests: int
    missed: int
    unanswered: int
    weight: float
    """From 1 it is bad enough to alert on."""
    summary: str = ""
    advice: str = ""

    @property
    def intensity(self) -> float:
        return self.cost_ns / max(self.end_ns - self.start_ns, TICK_NS)


class Incident(BaseModel):
    status: Literal["suspected", "open", "closed"] = "suspected"
    id: str = ""
    first_cause: str
    worst: Trouble
    """The diagnosis in which it had cost most."""
    replicas: list[str]
    instance_names: dict[str, str]
    """By id, wherever it has been seen."""
    start_ns: int
    end_ns: int
    first_arrival_ns: int
    intensity: float
    """At its worst."""
    noticed_ns: int
    changed_ns: int
    """When its status last changed."""
    uncleared: list[str]
    """The replicas that have not yet been seen calm for long enough, worst first."""

    @property
    def is_bad_enough(self) -> bool:
        return self.worst.weight >= 1


class State(BaseModel):
    format: int = STATE_FORMAT
    subject: str
    """The trace and the selection."""
    since_ns: int | None = None
    """Nothing earlier is judged."""
    fleet: str | None = None
    """The one that is followed, if no run was named."""
    cursors: dict[int, Cursor] = {}
    """By inode, so that a file may be renamed."""
    lake_parts: dict[str, int] = {}
    """Those that were read, each with its last time."""
    replicas: dict[str, Replica] = {}
    departed: dict[str, int] = {}
    """Replicas that are long gone, each with its `judged_ns`, in case their files turn up again."""
    incidents: list[Incident] = []
    has_selected: bool = False
    """Whether any diagnosis has had a selected request to judge by."""
    has_told: bool = False
    untold: list[Event] = []
    """Decided, and not yet printed."""

    @property
    def judged_ns(self) -> int:
        """Of the replica that is furthest on; 0 before the first tick."""
        return max([0, *self.departed.values(), *(one.judged_ns for one in self.replicas.values())])


class Keeper:
    def __init__(self, folder: Path, state: State) -> None:
        self.folder, self.state = folder, state
        self._is_new, self._saved = state == State(subject=state.subject), ""

    def save(self) -> None:
        if (text := self.state.model_dump_json()) != self._saved:
            with replacing(self.folder / _STATE) as draft:
                draft.write_text(text, encoding="utf-8")
            self._saved = text

    def discard_if_unused(self) -> None:
        """A first start that failed, as for want of a flag, leaves nothing in the way of the next."""
        if self._is_new and not self.state.has_told:
            (self.folder / _STATE).unlink(missing_ok=True)
            shutil.rmtree(self.folder / SPOOL, ignore_errors=True)


def bare_id(instance: str) -> str:
    """Which of an id's processes is `id#2` depends on how far back a diagnosis reads."""
    return re.sub(r"#\d+$", "", instance)


def default_folder(subject: str) -> Path:
    return platformdirs.user_state_path("tracekit") / "watch" / hashlib.sha256(subject.encode()).hexdigest()[:16]


@contextmanager
def claimed(folder: Path, subject: str) -> Iterator[Keeper]:
    """For as long as no other watcher may use the folder."""
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any((folder / name).exists() for name in (_STATE, _LOCK)) and any(folder.iterdir()):
            raise TracekitError(f"{folder} holds other files: give --state a folder that is new or empty")
        lock.acquire()
    except filelock.Timeout:
        raise TracekitError(f"another watcher is using {folder}: stop it, or give this one its own --state") from None
    except OSError as error:
        raise TracekitError(f"cannot keep the state in {folder}: {error.strerror}; give another --state") from error
    try:
        keeper = Keeper(folder, _load(folder, subject))
        keeper.save()
        try:
            yield keeper
        except TracekitError:
            keeper.discard_if_unused()
            raise
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """What is written to the draft takes the path's place whole or not at all, even in a power cut."""
    draft = path.with_suffix(".draft")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise TracekitError(f"cannot write {path}: {error.strerror}") from error


class _Header(BaseModel):
    format: int


def _load(folder: Path, subject: str) -> State:
    try:
        text = (folder / _STATE).read_bytes()
        if (found := _Header.model_validate_json(text).format) > STATE_FORMAT:
            raise TracekitError(f"{folder} has format {found}, and this tracekit reads {STATE_FORMAT}: upgrade it")
        state = State.model_validate_json(text)
    except FileNotFoundError:
        return State(subject=subject)
    except (OSError, ValidationError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise TracekitError(f"cannot read {folder / _STATE}: {why}. To start again, remove {folder}") from error
    if state.subject != subject:
        raise TracekitError(f"{folder} is the state of a watcher of {state.subject}: give this one its own --state")
    return state
