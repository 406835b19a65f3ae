"""The views by name, and one run as they see it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

from altair.utils.schemapi import debug_mode
from markupsafe import Markup

from tracekit.analysis.comparison import Comparison, compare
from tracekit.diagnosis.facts import PREDICTED, CheckId, Report
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.ledger.scope import Scope as TraceScope
from tracekit.present.diagnosis import worded, worded_check
from tracekit.present.results import Check, Diagnosis
from tracekit.present.sentences import word
from tracekit.present.views import baseline, kv, latency, pools, request, sizing, streams
from tracekit.present.views.markup import badge, element, in_words
from tracekit.present.views.page import Context, Page
from tracekit.present.views.selection import Scope, Selection
from tracekit.store.database import Connection


class View(NamedTuple):
    title: str
    how_to_read: str
    build: Callable[[Context], None]
    check: CheckId | None = None


VIEWS = {
    "request": View(
        "1. One request",
        "A long bar outside decoding and its own prompt is time that it lost to something else.",
        request.queries,
        CheckId.ONE_REQUEST,
    ),
    "cohorts": View(
        "2. Cohorts",
        "A dark cell is a band of lengths that the average hides; click it to list its requests.",
        latency.cohorts,
        CheckId.COHORTS,
    ),
    "load": View(
        "3. Quiet against loaded",
        "If only the waits grow under load, the trouble is admission; if decode and prefill grow, it is the steps.",
        latency.quiet_and_loaded,
        CheckId.LOAD,
    ),
    "streams": View(
        "4. Uneven streams",
        "A wide, tall prefill bar is a step that every stream had to wait out.",
        streams.streams,
        CheckId.STREAMS,
    ),
    "kv": View(
        "5. KV pressure",
        "When use touches the pool's size, requests are refused blocks or preempted, and must compute again.",
        kv.kv_cache,
        CheckId.KV,
    ),
    "pools": View(
        "6. Separate pools?",
        "If some budget puts both curves under their targets, chunking is enough and pools are not needed.",
        pools.pools,
        CheckId.POOLS,
    ),
    "time": View(
        "Where the time goes",
        "Each bar is the request at that percentile; click it to open it.",
        latency.percentiles,
    ),
    "capacity": View(
        "Capacity",
        "Prefill and decode share one engine, so the queue grows as their shares near 100% together.",
        sizing.capacity,
    ),
    "roofline": View(
        "Roofline",
        "Near the slope a step is bound by bandwidth, near the flat by compute, and far below both by overhead.",
        sizing.roofline,
    ),
    "compare": View(
        "Against the baseline",
        "Left of the line is less than in the baseline; a change counts only if it is clear of the line.",
        baseline.comparison,
    ),
}
VIEWS_OF_A_LIFE = ("streams", "kv")
"""A picked request narrows these to its own life. The others are of many requests, and stay as they are."""


def require_view(name: str) -> None:
    if name not in VIEWS:
        raise TracekitError(f"there is no view {name!r}; there are {', '.join(VIEWS)}")


class Source(Protocol):
    """The trace behind a run."""

    @property
    def scope(self) -> TraceScope: ...

    def report(self, targets: Targets) -> Report: ...

    def heading(self, diagnosis: Diagnosis, targets: Targets, *, is_live: bool) -> Markup: ...

    def within(self, scope: TraceScope, targets: Targets) -> "DiagnosedRun": ...

    def refreshed(self, targets: Targets) -> "DiagnosedRun": ...


class DiagnosedRun:
    """A run, its targets and its diagnosis. Selections come and go against it."""

    def __init__(self, db: Connection, baseline: Connection | None, targets: Targets, source: Source) -> None:
        self.db, self.baseline, self.source, self.scope = db, baseline, source, source.scope
        self.cohort_metric = next(iter(latency.COHORT_METRICS))
        self.aim_at(targets)

    def refreshed(self) -> "DiagnosedRun":
        return self.source.refreshed(self.targets)

    def within(self, scope: TraceScope) -> "DiagnosedRun":
        return self.source.within(scope, self.targets)

    def aim_at(self, targets: Targets) -> None:
        self.targets = targets
        self._report = self.source.report(targets)
        self.diagnosis = worded(self._report)

    @cached_property
    def comparison(self) -> Comparison | None:
        """With the baseline. It resamples both runs, and depends on no target or selection."""
        return compare(self.baseline, self.db) if self.baseline else None

    @property
    def view_names(self) -> list[str]:
        return [name for name in VIEWS if name != "compare" or self.baseline]

    def check(self, name: str) -> Check | None:
        return worded_check(self._report, check) if (check := VIEWS[name].check) else None

    def view_page(self, name: str, selection: Selection) -> Page:
        if name not in ("request", *VIEWS_OF_A_LIFE):
            selection = replace(selection, request_no=None)
        is_whole = replace(selection, step_no=None) == Selection()

        def build(context: Context) -> None:
            if self.diagnosis.metrics["predicted"]:
                context.page.say(element("b", word(PREDICTED)))
            # A check is of the whole run, and its words on one request would stand above another's chart.
            if (check := self.check(name)) and (is_whole or name != "request"):
                context.page.say(
                    badge(check.outcome), " " if is_whole else " In the whole run: ", in_words(check.summary)
                )
            if selection.request_no is not None and name != "request":
                context.page.say(element("b", "This shows only the picked request's life."))
            position = len(context.page.parts)
            VIEWS[name].build(context)
            if context.page.specs and "tk-empty" not in context.page.parts[position]:
                context.page.parts.insert(position, element("p", VIEWS[name].how_to_read, css_class="tk-hint"))

        return self.page(build, selection)

    def page(self, build: Callable[[Context], None], selection: Selection) -> Page:
        context = Context(
            db=self.db,
            scope=Scope.resolve(self.db, selection),
            diagnosis=self.diagnosis,
            targets=self.targets,
            baseline=self.baseline,
            comparison=lambda: self.comparison,
            cohort_metric=self.cohort_metric,
        )
        with debug_mode(False):  # Or Altair would validate each object as it is made.
            build(context)
        return context.page
