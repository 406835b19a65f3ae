"""What the lake keeps about a partition, so that no search has to read its spans again.

It is only a cache. One that is missing, damaged or of other parts is worked out afresh.
"""

import json
from dataclasses import asdict, dataclass, field

from tracekit.lake.layout import Partition
from tracekit.lake.place import Lake
from tracekit.lake.survey import Survey

# Raise the number whenever a rollup would come out otherwise, as when a cause changes.
KIND = "rollups-2"

QUANTILES = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.995, 1)


@dataclass(frozen=True, kw_only=True)
class Piece:
    """The part of an incident that fell on the requests which arrived in one partition."""

    cause: str
    start_ns: int
    end_ns: int
    hurt_since_ns: int
    hurt_until_ns: int
    ttft_ms: list[float] | None
    tpot_ms: list[float] | None
    """At `QUANTILES`. These and the fields above are of all that one task saw of the incident."""
    shows_in: list[str]
    """How most of those requests were hurt: in `ttft`, in the `stream`, or `anyway`, whatever the targets."""

    costs_ns: dict[str, int]
    """By the instance where the time was lost."""
    requests: int
    first_arrival_ns: int
    missed: int
    unanswered: int


@dataclass(frozen=True, kw_only=True)
class Examined:
    requests: int = 0
    pieces: list[Piece] = field(default_factory=list)
    highs_ms: dict[str, float | None] = field(default_factory=dict)
    """For ttft, tpot and itl: a target above this is missed by too few requests to make an incident."""
    places: dict[str, str | None] = field(default_factory=dict)
    """The pod or host of each of its instances."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rollup:
    survey: Survey
    examined: Examined | None = None
    """None for a client whose requests an engine recorded."""
    spans_around: list[int] = field(default_factory=list)
    """How many the instance had in the hour before, and in the next window, when it was examined."""


def write_rollup(lake: Lake, partition: Partition, rollup: Rollup) -> None:
    lake.write(partition.cached(KIND, "json"), json.dumps(asdict(rollup), separators=(",", ":")).encode())


def read_rollups(lake: Lake, partitions: list[Partition]) -> list[Rollup | None]:
    """A task."""

    def read(partition: Partition) -> Rollup | None:
        try:
            kept = json.loads(lake.read(partition.cached(KIND, "json")))
            if found := kept["examined"]:
                found = Examined(**found | {"pieces": [Piece(**piece) for piece in found["pieces"]]})
            return Rollup(Survey(**kept["survey"]), found, kept["spans_around"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    return lake.each(read, partitions)
