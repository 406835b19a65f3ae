"""A finished trace, written again as its spans would have arrived, and a watcher to feed it to."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracekit.transport.watch.events import event_of
from tracekit.transport.watch.state import Event
from tracekit.transport.watch.watcher import Brief, Hooks, Watcher, watching

_SPANS_A_LINE = 256


class Arrivals:
    """From a file of OTLP JSON lines. Each resource is a writer, which has its own place in the trace."""

    def __init__(self, path: Path) -> None:
        self._spans: dict[str, list[tuple[int, str]]] = defaultdict(list)
        with path.open() as file:
            for entry in (entry for line in file for entry in json.loads(line)["resourceSpans"]):
                spans = (span for scoped in entry["scopeSpans"] for span in scoped["spans"])
                self._spans[_text(entry["resource"])] += ((int(one["endTimeUnixNano"]), _text(one)) for one in spans)
        for own in self._spans.values():
            own.sort()
        self.writers = list(self._spans)
        self.first_ns = min(own[0][0] for own in self._spans.values())
        self.last_ns = max(own[-1][0] for own in self._spans.values())
        self.rewind()

    def rewind(self) -> None:
        self._taken = dict.fromkeys(self.writers, 0)

    def take(self, until_ns: float, writer: int | None = None) -> bytes:
        """The lines of the spans that have ended by then, and were not taken before."""
        lines = []
        for resource in self.writers if writer is None else [self.writers[writer]]:
            own, first = self._spans[resource], self._taken[resource]
            self._taken[resource] = max(bisect_right(own, until_ns, key=lambda span: span[0]), first)
            due = [text for _, text in own[first : self._taken[resource]]]
            for index in range(0, len(due), _SPANS_A_LINE):
                scopes = '[{"spans":[' + ",".join(due[index : index + _SPANS_A_LINE]) + "]}]"
                lines.append('{"resourceSpans":[{"resource":' + resource + ',"scopeSpans":' + scopes + "}]}\n")
        return "".join(lines).encode()


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


@contextmanager
def watcher_of(trace: Path, state: Path, events: list[Event], **brief: Any) -> Iterator[Watcher]:
    """Its events go to the list. Its clock stands still, so nothing rests on this machine's pace."""
    hooks = Hooks(describe=lambda change: event_of(change, ""), tell=events.append, monotonic_s=lambda: 0)
    with watching(Brief(trace=str(trace), state_folder=state, **brief), hooks) as watcher:
        yield watcher


def _text(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))
