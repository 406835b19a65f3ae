"""Which of a store's runs are read together."""

from dataclasses import dataclass
from typing import Any

from tracekit.database import Connection, rows, value
from tracekit.errors import TracekitError

Run = dict[str, Any]

SEVERAL_RUNS_HINT = ". To read several as one service, repeat --run, or give --all-runs"
_MOST_NAMED = 3


@dataclass(frozen=True)
class RunChoice:
    names: tuple[str, ...] = ()
    takes_all: bool = False
    takes_fleet: bool = False
    """Also any runs that nobody named, from servers of the same model as these."""


def choose_runs(db: Connection, source: str, choice: RunChoice) -> list[str]:
    """`source` names the trace in errors."""
    runs = {found["run"]: found for found in rows(db, "FROM _runs ORDER BY run")}
    if not runs:
        raise _no_requests(db, source)
    listing = ", ".join(map(repr, runs))
    if unknown := [name for name in choice.names if name not in runs]:
        raise TracekitError(f"{source} has no run named {unknown[0]!r}; it has {listing}")
    if choice.takes_all:
        chosen = list(runs)
    elif choice.names:
        fleets = {runs[name]["fleet"] for name in choice.names} - {None} if choice.takes_fleet else set()
        chosen = [name for name, run in runs.items() if name in choice.names or run["fleet"] in fleets]
    else:
        chosen = [name for name, run in runs.items() if not run["is_warm_up"]] or list(runs)
        if len({runs[name]["fleet"] or name for name in chosen}) > 1:
            raise TracekitError(f"{source} holds {len(runs)} runs; choose one with --run: {listing}{SEVERAL_RUNS_HINT}")
    _require_alike(source, [runs[name] for name in chosen])
    return chosen


def title_of(names: list[str]) -> str:
    return " + ".join(names) if len(names) <= _MOST_NAMED else f"{names[0]} + {len(names) - 1} more"


def _require_alike(source: str, runs: list[Run]) -> None:
    def kind(run: Run) -> str:
        return "a prediction" if run["is_predicted"] else f"made of {run['dialect']} spans"

    if other := next((run for run in runs if kind(run) != kind(runs[0])), None):
        raise TracekitError(
            f"in {source}, {runs[0]['run']!r} is {kind(runs[0])} and {other['run']!r} is {kind(other)}, so they cannot "
            "be read as one; choose runs of one kind with --run"
        )


def _no_requests(db: Connection, source: str) -> TracekitError:
    held = rows(db, "SELECT name, count(*) AS n FROM store.spans GROUP BY name ORDER BY n DESC, name LIMIT 5")
    listing = ", ".join(f"{span['n']} named {span['name']!r}" for span in held)
    damage = value(db, "SELECT split_part(problem, chr(10), 1) FROM store.file_problems ORDER BY path")
    return TracekitError(
        f"{source} holds no LLM requests of tracekit, vLLM, SGLang or TensorRT-LLM; its spans include {listing}"
        + (f". Also, {damage}" if damage else "")
    )
