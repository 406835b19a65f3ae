"""Pulls spans: the window's requests, all else that ran while they did, and a note of where the file was cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from instrumented_engine.telemetry.appending import packed_for
from tracekit.errors import TracekitError
from tracekit.formats.flat_spans import attributes_of
from tracekit.formats.unpacking import BrokenCompression, Unpacker
from tracekit.present.clock import clock_range
from tracekit.present.numbers import count
from tracekit.store.files import is_trace
from tracekit.store.progress import Activity, working
from tracekit.transport.export.files import replacing
from tracekit.transport.pull.backend import Pulled, Wanted
from tracekit.transport.pull.client import Client
from tracekit.transport.pull.searching import Searcher
from tracekit.transport.pull.traces import SGLANG_ROOT, Trace, Unreadable, line_of, lines_of, text_of
from tracekit.transport.pull.window import EARLIEST_NS, SECOND_NS, Window

LOOK_BACK_NS = 3600 * SECOND_NS
"""A request that has been open for longer is not looked for."""

# What led up to the window's first requests; and at detail `changes`, a full list of members.
_LEAD_IN_NS = 10 * SECOND_NS
# For the step that follows the last request's, and for clocks that differ a little.
_LEAD_OUT_NS = SECOND_NS
_FIRST_LINE = b'{"resourceSpans":[],"writer":"tracekit pull"}\n'


class SpanStore(ABC):
    """A backend that holds spans."""

    def __init__(self, client: Client, searcher: Searcher) -> None:
        self.client = client
        self.searcher = searcher
        self.partial_ids: set[str] = set()
        """Traces of which the backend gave only some spans, or none."""

    @abstractmethod
    def trace(self, trace_id: str) -> Trace:
        """Empty if it has none of that id."""

    @abstractmethod
    def traces(self, window: Window, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        """At least those in which a wanted span starts in the window. The known ones may be left out."""

    def open_at(self, at_ns: int, wanted: Wanted, known_ids: Container[str]) -> Iterator[Trace]:
        """At least those in which a wanted span began earlier and was still open, unless `traces` finds them too."""
        return iter(())


def pull_spans(make_store: Callable[[Client, Wanted], SpanStore], client: Client, wanted: Wanted, out: Path) -> Pulled:
    if out.is_dir():
        raise TracekitError(f"--out must be a file, and {out} is a folder")
    if out.is_file() and is_trace(out) and not _was_pulled(out):
        raise TracekitError(f"{out} holds spans that were not pulled, and would be overwritten")
    with working("Pulling spans") as activity, replacing(out) as draft, draft.open("wb") as file:
        try:
            return _Pull(make_store(client, wanted), file, out.name.lower(), activity).run(wanted)
        except (Unreadable, KeyError, TypeError, ValueError, AttributeError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise TracekitError(f"cannot read an answer from {client.name}: {client.quoted(fault)}") from None


def _was_pulled(path: Path) -> bool:
    with suppress(OSError, EOFError, BrokenCompression), Unpacker(path).open() as stream:
        return stream.read(len(_FIRST_LINE)) == _FIRST_LINE
    return False


class _Pull:
    def __init__(self, store: SpanStore, file: IO[bytes], file_name: str, activity: Activity) -> None:
        self._store = store
        self._file, self._file_name = file, file_name
        self._activity = activity
        self._ids: set[str] = set()
        self._num_spans = 0
        self._extent_ns: tuple[int, ...] = ()
        self._last_end_ns = 0
        """Of the requests that arrived in the window."""

    def run(self, wanted: Wanted) -> Pulled:
        self._write([_FIRST_LINE])
        if wanted.trace_id is not None:
            wanted = self._around_trace(wanted, wanted.trace_id)
        assert wanted.window
        window, store = wanted.window, self._store
        read = Window(max(window.since_ns - _LEAD_IN_NS, EARLIEST_NS), window.until_ns + _LEAD_OUT_NS)
        self._keep(store.traces(read, wanted, self._ids), read, wanted)
        if not self._last_end_ns:
            raise _no_requests(store, wanted, window, list(self._shortfalls()))
        self._keep(store.open_at(read.since_ns, wanted, self._ids), read, wanted)
        if (rest := Window(read.until_ns, self._last_end_ns + _LEAD_OUT_NS)).until_ns > rest.since_ns:
            read = Window(read.since_ns, rest.until_ns)
            self._keep(store.traces(rest, wanted, self._ids), read, wanted)
        self._write([self._note(wanted, window, read)])
        return Pulled(noun="span", number=self._num_spans, window=window, shortfalls=tuple(self._shortfalls()))

    def _around_trace(self, wanted: Wanted, trace_id: str) -> Wanted:
        """Its requests' time, on the instances that served them."""
        trace = self._store.trace(trace_id)
        if not (requests := [span for span in trace if span.is_request]):
            held = f"has {count(len(trace), 'span')} of that id, but no LLM request" if trace else "has no such trace"
            raise TracekitError(f"{self._store.client.name} {held}: {trace_id}")
        if not any(_is_from(span.resource, wanted) for span in requests):
            raise TracekitError(
                f"trace {trace_id} has no request{_filters(wanted)}, so its steps would be left out: drop that filter"
            )
        self._add(trace)
        self._last_end_ns = max(span.end_ns for span in trace)
        window = Window(min(span.start_ns for span in requests), self._last_end_ns + 1)
        services, instances = _servers_of(trace)
        own = {"service.instance.id": instances} if instances else {}
        return replace(wanted, window=window, services=wanted.services or services, resource={**own, **wanted.resource})

    def _keep(self, traces: Iterable[Trace], read: Window, wanted: Wanted) -> None:
        assert wanted.window
        for trace in traces:
            if not trace or trace[0].fields["traceId"] in self._ids:
                continue
            met = [span for span in trace if span.is_wanted and _is_from(span.resource, wanted)]
            if not any(span.start_ns < read.until_ns and span.end_ns >= read.since_ns for span in met):
                continue
            self._add(trace)
            since_ns, until_ns = wanted.window
            if wanted.trace_id is None and any(one.is_request and since_ns <= one.start_ns < until_ns for one in met):
                last_ns = max(span.end_ns for span in trace)
                self._last_end_ns = max(self._last_end_ns, min(last_ns, until_ns + LOOK_BACK_NS))

    def _add(self, trace: Trace) -> None:
        # A sender's retry stores a span twice.
        trace = list({span.fields.get("spanId"): span for span in trace}.values())
        self._write(lines_of(trace))
        self._ids.add(trace[0].fields["traceId"])
        self._num_spans += len(trace)
        times_ns = [*self._extent_ns, *(span.start_ns for span in trace), *(span.end_ns for span in trace)]
        self._extent_ns = min(times_ns), max(times_ns)
        self._activity.text = f"Pulling spans: {self._num_spans:,} so far"

    def _write(self, lines: Iterable[bytes]) -> None:
        self._file.write(packed_for(self._file_name, b"".join(lines)))

    def _note(self, wanted: Wanted, window: Window, read: Window) -> bytes:
        """A resource with no span, which other readers pass over. model/pulls.sql reads it."""
        facts = {
            **window._asdict(),
            **{f"read_{name}": at_ns for name, at_ns in read._asdict().items()},
            **dict(zip(("first_ns", "last_ns"), self._extent_ns, strict=True)),
            "spans": self._num_spans,
            "trace_id": wanted.trace_id,
            "is_filtered": bool(wanted.services or wanted.resource),
            "cut_searches": len(self._store.searcher.cut),
            "partial_traces": len(self._store.partial_ids),
        }
        resource = {f"tracekit.pull.{name}": fact for name, fact in facts.items() if fact is not None}
        return line_of(attributes_of(resource), {"name": "tracekit"}, [])

    def _shortfalls(self) -> Iterator[str]:
        if cut := self._store.searcher.cut:
            period = clock_range(min(part.since_ns for part in cut), max(part.until_ns for part in cut))
            yield (
                f"The backend capped {count(len(cut), 'search')} that could be split no further, from {period}. "
                "Raise its limit on results, or pull less at once with --service or --resource."
            )
        if partial_ids := self._store.partial_ids:
            traces = count(len(partial_ids), "trace")
            yield f"The backend gave only part or none of {traces}, such as {min(partial_ids)}."


def _servers_of(trace: Trace) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The services and the instance ids that served it. Either is empty if it cannot be used to narrow a search."""
    served = [span for span in trace if span.is_request and span.name != "client_request"]

    def of_all(key: str) -> list[str]:
        found = [text_of(span.resource, key) or "" for span in served]
        return sorted(set(found)) if all(found) else []

    # SGLang's roots are its tokenizer workers', and several of those may share a scheduler.
    instances = [] if any(SGLANG_ROOT in span.name for span in served) else of_all("service.instance.id")
    receivers = (text_of(span.fields.get("attributes") or (), "tracekit.transfer.to_instance") for span in trace)
    return tuple(of_all("service.name")), (*instances, *filter(None, receivers)) if instances else ()


def _is_from(resource: list[dict[str, object]], wanted: Wanted) -> bool:
    """Backends match more loosely: Jaeger takes a span's attribute for its resource's."""
    asked = {**wanted.resource, **({"service.name": wanted.services} if wanted.services else {})}
    return all(text_of(resource, name) in values for name, values in asked.items())


def _no_requests(store: SpanStore, wanted: Wanted, window: Window, shortfalls: list[str]) -> TracekitError:
    asked = f"no LLM request{_filters(wanted)} that arrived from {clock_range(*window, with_date=True)}"
    if shortfalls:
        return TracekitError(f"{store.client.name} gave {asked}, but may have some. {' '.join(shortfalls)}")
    return TracekitError(f"{store.client.name} has {asked}")


def _filters(wanted: Wanted) -> str:
    filters = [f" in the service {' or '.join(wanted.services)}"] * bool(wanted.services)
    return "".join(filters + [f" with {name}={' or '.join(values)}" for name, values in wanted.resource.items()])
