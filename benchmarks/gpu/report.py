"""A stage's results, written as they come."""

import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from instrumented_engine.errors import first_line


class Report:
    def __init__(self, path: Path, title: str) -> None:
        self.folder = path.parent
        self.has_failed = False
        self._path = path
        self.add(f"# {title}")

    def add(self, text: str) -> None:
        with self._path.open("a") as file:
            file.write(f"{text}\n\n")

    @contextmanager
    def part(self, title: str) -> Iterator[None]:
        """A failure is noted, and the stage goes on to its next part."""
        self.add(f"## {title}")
        start_s = time.monotonic()
        try:
            yield
        except Exception as error:
            self.has_failed = True
            traceback.print_exc()
            self.add(f"**Failed:** {type(error).__name__}: {first_line(error)}")
        print(f"{title}: {time.monotonic() - start_s:.0f} s", file=sys.stderr)
