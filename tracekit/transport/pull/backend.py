"""What a backend declares, what it is asked for, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tracekit.transport.pull.client import Client
from tracekit.transport.pull.window import Window


@dataclass(frozen=True, kw_only=True)
class Wanted:
    window: Window | None
    """None only beside a trace id."""
    trace_id: str | None = None
    """32 hex digits."""
    services: tuple[str, ...] = ()
    """Any of these, or all if there are none."""
    resource: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each of these attributes must have one of its values."""
    table: str | None = None


@dataclass(frozen=True, kw_only=True)
class Pulled:
    noun: str
    """What the file holds: span or sample."""
    number: int
    window: Window
    shortfalls: tuple[str, ...] = ()
    """A sentence for each way in which the file is known to lack some of the window."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """As `--backend` takes it."""
    title: str
    recognizes: Callable[[Client], bool]
    pull: Callable[[Client, Wanted, Path], Pulled]
    """Writes the file, through `replacing`, so that a failure leaves none."""
