"""What was wrong with a file that could still be read."""

from pathlib import Path

from tracekit.errors import TracekitError

_MOST_LISTED = 10


class Damage:
    def __init__(self, path: Path) -> None:
        self.unit = "line"
        self.num_faults = 0
        self._path = path
        self._faults: list[tuple[int, str, str]] = []
        self._cut_off: str | None = None

    def note(self, number: int, fault: str, outcome: str = "That was left out, and the rest was read") -> None:
        self.num_faults += 1
        if len(self._faults) < _MOST_LISTED:
            self._faults.append((number, fault, outcome))

    def note_cut_off(self, how: str) -> None:
        self._cut_off = f"{self._path.name} {how}"

    def error_at(self, number: int, fault: str) -> TracekitError:
        return TracekitError(f"{self._path}, {self.unit} {number}: {fault}")

    def as_error(self) -> TracekitError:
        """For a file that turned out to hold nothing else."""
        if self._faults:
            return self.error_at(*min(self._faults, key=lambda fault: fault[0])[:2])
        return TracekitError(f"{self._path} holds no spans" + (f": {self._cut_off}" if self._cut_off else ""))

    def problems(self) -> list[str]:
        name = self._path.name
        found = [
            f"{name}, {self.unit} {number}: {fault}. {outcome}." for number, fault, outcome in sorted(self._faults)
        ]
        if unlisted := self.num_faults - len(found):
            found.append(f"{name} has {unlisted:,} more {'fault' if unlisted == 1 else 'faults'}.")
        if self._cut_off:
            found.append(f"{self._cut_off}; the spans before that were read, and any after it are lost.")
        return found
