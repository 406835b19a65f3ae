"""The one object that `tracekit.open` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import duckdb

from tracekit.analysis.capacity.supply import trace_capacity
from tracekit.analysis.comparison import Comparison, compare
from tracekit.analysis.differences import MIN_CHANGE
from tracekit.analysis.incident_search import IncidentSearch
from tracekit.analysis.listing import flattened, groups
from tracekit.analysis.moments import Moment
from tracekit.analysis.recording import Answer, Recording
from tracekit.analysis.selecting import Where, bound_ns, describe, narrowed
from tracekit.analysis.series import SeriesRecording
from tracekit.diagnosis import incidents
from tracekit.diagnosis.diagnose import diagnose
from tracekit.diagnosis.facts import Report
from tracekit.diagnosis.series.beside import Beside
from tracekit.diagnosis.series.fleet import Fleet
from tracekit.diagnosis.story import tell
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.ledger.build import require_ledger
from tracekit.ledger.scope import Scope
from tracekit.model.step_fits import fit_instances
from tracekit.prediction.advice import with_tested_advice
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.plan import Plan, plan
from tracekit.prediction.reading import read_incident
from tracekit.prediction.settings import checked_as_recorded
from tracekit.prediction.sweep import Sweep, grid, predicted_sweep
from tracekit.prediction.whatif import Prediction, Predictor
from tracekit.present.diagnosis import worded
from tracekit.present.results import Diagnosis
from tracekit.present.sentences import word_each
from tracekit.sources.runs import title_of
from tracekit.store.database import Connection, explaining_shortage, value
from tracekit.store.files import PathLike
from tracekit.store.progress import working

if TYPE_CHECKING:
    import pandas as pd
    from markupsafe import Markup

    from tracekit.present.views.catalog import DiagnosedRun
    from tracekit.present.widgets.walk import Walk


class Trace:
    """One run, or several as one. Get it from `tracekit.open`. Times are integer nanoseconds unless a name says not."""

    def __init__(self, recording: Recording, scope: Scope, *, is_root: bool = False) -> None:
        self._recording, self._scope, self._is_root = recording, scope, is_root
        self._connection = None if recording.is_lazy else recording.connect(scope)
        self._predictors: dict[object, Predictor] = {}

    @property
    def runs(self) -> list[str]:
        return self._recording.runs(self._scope)

    @property
    def run(self) -> str:
        return title_of(self.runs)

    def select(
        self,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        where: Where | None = None,
        instance: str | Sequence[str] | None = None,
        since_s: float | None = None,
        until_s: float | None = None,
    ) -> "Trace":
        """The requests that arrived in a window, that have some labels, or that ran on some instances.

            trace.select(since="14:02", until="14:05", where={"user.id": ["a", "b"]}, instance="node-3")

        A time is a datetime, or text as `--since` takes it. `since_s` and `until_s` count from the first arrival.
        `instance` is an id, a pod or a host. Selecting again replaces what is given again, and keeps the rest.

        Each request keeps its whole ledger, and blame still counts what it did to requests outside the selection.
        Only what bears on the selection is read, and only at the first question asked of it.
        """
        extent = self._recording.extent
        since_ns, until_ns = bound_ns(extent, "since", since, since_s), bound_ns(extent, "until", until, until_s)
        return self._within(narrowed(self._scope, since_ns=since_ns, until_ns=until_ns, where=where, instance=instance))

    def refresh(self) -> "Trace":
        """The same run and selection, read again: for a file, folder or lake that is still being written."""
        return Trace(self._recording.reopened(), self._scope, is_root=True)

    def requests(self, *, by: str | None = None) -> "pd.DataFrame":
        """A row per request, with a `<phase>_ns` column per phase. Those columns sum to `e2e_ns`.

        With `by`, a label or "instance": a row per value, with its requests' count and percentiles.
        """
        if by is None:
            return self.sql("FROM _requests_with_phases ORDER BY request_no")
        import pandas as pd  # It is slow to import.

        return pd.DataFrame(map(flattened, groups(self._ledger, by)))

    def story(self, request_id: str) -> str:
        """What happened to a request, and what it did to others. A paragraph for each with this id or trace id."""
        with only_request(self, request_id) as narrowest:
            return ask(narrowest, _stories)

    def blame(self) -> "pd.DataFrame":
        """The time that each request's prompt cost the others, worst first."""
        return self.sql("FROM blame")

    def cohorts(self) -> "pd.DataFrame":
        """Latency by prompt length and output length."""
        return self.sql("FROM cohorts")

    def diagnose(
        self,
        *,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        baseline: "Trace | None" = None,
        test_advice: bool | None = None,
    ) -> Diagnosis:
        """The causes of slowness, costliest first, with evidence, culprits and what to change.

        Advice is tried by replay, on samples of a long trace. `test_advice` true takes larger ones; false, none.
        """
        targets = Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms)
        if isinstance(self._recording, SeriesRecording):
            return worded(self._recording.diagnose(self._scope, targets, baseline._as_series() if baseline else None))
        question = partial(_report, targets, test_advice, self._recording.beside)
        return worded(question(self._db, baseline._ledger) if baseline else ask(self, question))

    def incidents(
        self, *, slo_ttft_ms: float | None = None, slo_tpot_ms: float | None = None, slo_itl_ms: float | None = None
    ) -> "pd.DataFrame":
        """The periods in which service was worse than usual or than its targets, worst first, each with its cause."""
        import pandas as pd  # Slow to import.

        found = search_incidents(self, Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms)).found
        return pd.DataFrame(found, columns=incidents.COLUMNS)

    def whatif(self, *, recorded: Mapping[str, Any] | None = None, **settings: Any) -> Prediction:
        """Predict this load under other settings, such as `token_budget=256` or `rate=2`. docs/whatif.md lists them.

        `recorded` gives the settings that the engine ran with, where the trace lacks them.
        """
        return predictor(self, recorded).predict(settings)

    def plan(
        self,
        *,
        rate: float = 1,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        within_target: float = ATTAINMENT,
        recorded: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Plan:
        """The fewest replicas, and their settings, that sustain `rate` times this load. Any given here are kept."""
        targets = Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms)
        return plan(self._ledger, rate, targets, within_target, settings, checked_as_recorded(recorded or {}))

    def sweep(
        self,
        *,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        recorded: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Sweep:
        """Predict every combination of the settings given as lists or ranges. Single values apply throughout."""
        vary = {name: values for name, values in settings.items() if isinstance(values, list | tuple | range)}
        combinations = grid(vary, {name: setting for name, setting in settings.items() if name not in vary})
        return predicted_sweep(predictor(self, recorded), combinations, Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms))

    def walk(
        self,
        *,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        baseline: "Trace | None" = None,
        view: str | None = None,
    ) -> "Walk":
        """The diagnosis as linked notebook widgets. `view` shows one alone; docs/notebooks.md lists them."""
        from tracekit.present.widgets.walk import Walk  # Altair is slow to import.

        return Walk(self._diagnosed(Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms), baseline), view)

    def report(
        self,
        path: PathLike,
        *,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        baseline: "Trace | None" = None,
        test_advice: bool | None = None,
    ) -> None:
        """Write the walk as one self-contained HTML file. For metrics or a log, their diagnosis and readings."""
        from tracekit.present.report.build import write_page, write_report
        from tracekit.present.views.series import series_page

        targets = Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms)
        if not isinstance(self._recording, SeriesRecording):
            write_report(self._diagnosed(targets, baseline, test_advice), self.run, Path(path))
            return
        diagnosis = self.diagnose(
            slo_ttft_ms=slo_ttft_ms, slo_tpot_ms=slo_tpot_ms, slo_itl_ms=slo_itl_ms, baseline=baseline
        )
        heading = _Shown(self, baseline, test_advice).heading(diagnosis, targets, is_live=False)
        page = series_page(heading, self._as_series(), diagnosis)
        write_page(page, f"Run {self.run}", Path(path))

    def compare(self, after: "Trace", *, tolerance: float = MIN_CHANGE) -> Comparison:
        """How `after` differs from this. The two may be selections of one trace. A change under `tolerance` is none."""
        return compare(self._ledger, after._ledger, (describe(self._scope), describe(after._scope)), tolerance)

    def capacity(self) -> dict[str, Any]:
        """The load that was offered, how full the engine was, and the headroom of prefill and of decode."""
        return ask(self, trace_capacity)

    def sql(self, query: str, parameters: Sequence[object] = ()) -> "pd.DataFrame":
        """Query the views of docs/sql.md. Pass values as `?` parameters."""
        if "spans" in query.lower():
            self._recording.require_spans(self._scope)
        try:
            if isinstance(self._recording, SeriesRecording):
                return self._recording.sql(self._scope, query, parameters)
            fit_instances(self._db, "_instances")  # `cost_models` has them all, whatever the selection.
            return self._ledger.execute(query, parameters).df()
        except duckdb.Error as error:
            raise TracekitError(str(error)) from None

    def close(self) -> None:
        """Release the trace and the selections made from it. An open store cannot be ingested into."""
        if self._connection is not None:
            self._connection.close()
        if self._is_root:
            self._recording.close()

    @property
    def _db(self) -> Connection:
        if self._connection is None:
            self._connection = self._recording.connect(self._scope)
        return self._connection

    @property
    def _ledger(self) -> Connection:
        return require_ledger(self._db)

    def _within(self, scope: Scope) -> "Trace":
        return Trace(self._recording, scope)

    def _as_series(self) -> Fleet:
        if not isinstance(self._recording, SeriesRecording):
            raise TracekitError("the baseline of metrics or a log must be metrics or a log too, not spans")
        return self._recording.fleet(self._scope, Targets())

    def _diagnosed(self, targets: Targets, baseline: "Trace | None", test_advice: bool | None = None) -> "DiagnosedRun":
        from tracekit.present.views.catalog import DiagnosedRun

        source = _Shown(self, baseline, test_advice)
        return DiagnosedRun(self._ledger, baseline._ledger if baseline else None, targets, source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if isinstance(self._recording, SeriesRecording):
            return f"<Trace of run {self.run!r}: metrics or a log>"
        if self._connection is None:
            return "<Trace of a lake, which is read at the first question>"
        return f"<Trace of run {self.run!r}: {value(self._db, 'SELECT count(*) FROM _picked')} requests>"


class _Shown(NamedTuple):
    """A trace as the source of a walk or a report."""

    trace: Trace
    baseline: Trace | None
    test_advice: bool | None

    @property
    def scope(self) -> Scope:
        return self.trace._scope

    def report(self, targets: Targets) -> Report:
        baseline = self.baseline._ledger if self.baseline else None
        return _report(targets, self.test_advice, self.trace._recording.beside, self.trace._db, baseline)

    def heading(self, diagnosis: Diagnosis, targets: Targets, *, is_live: bool) -> "Markup":
        from tracekit.present.views.heading import heading

        trace, baseline = self.trace, self.baseline
        if isinstance(trace._recording, SeriesRecording):
            models = {account.series.labels.get("model_name") for account in trace._as_series().accounts}
        else:
            models = set(value(trace._db, "SELECT list(model) FROM _selected_instances"))
        other = f"{baseline.run} {describe(baseline._scope)}".strip() if baseline else None
        names = sorted(filter(None, models))
        return heading(diagnosis, targets, models=names, scope=self.scope, baseline=other, is_live=is_live)

    def within(self, scope: Scope, targets: Targets) -> "DiagnosedRun":
        return self.trace._within(scope)._diagnosed(targets, self.baseline, self.test_advice)

    def refreshed(self, targets: Targets) -> "DiagnosedRun":
        return self.trace.refresh()._diagnosed(targets, self.baseline, self.test_advice)


def connection(trace: Trace, *, with_spans: bool = False) -> Connection:
    """For the package's own front ends, which need rows as Python values."""
    if with_spans:
        trace._recording.require_spans(trace._scope)
    return trace._ledger


def ask(trace: Trace, question: Callable[[Connection], Answer]) -> Answer:
    """Likewise, on the cluster if there is one. The question may have to build the ledger."""
    return trace._recording.ask(trace._scope, question, lambda: trace._db)


def search_incidents(trace: Trace, targets: Targets) -> IncidentSearch:
    """Likewise."""
    return trace._recording.search_incidents(trace._scope, targets, lambda: trace._db)


def predictor(trace: Trace, recorded: Mapping[str, Any] | None = None) -> Predictor:
    """Likewise."""
    settings = checked_as_recorded(recorded or {})
    if (key := frozenset(settings.items())) not in trace._predictors:
        trace._predictors[key] = Predictor(trace._db, read_incident(trace._ledger, recorded=settings))
    return trace._predictors[key]


def only_request(trace: Trace, request_id: str) -> Trace:
    """Likewise: the selection of the requests with this id, for which only their instances and their time are read."""
    return trace._within(replace(trace._scope, request_id=request_id))


@explaining_shortage()
@working("Diagnosing")
def _report(
    targets: Targets,
    test_advice: bool | None,
    beside: Beside | None,
    db: Connection,
    baseline: Connection | None = None,
) -> Report:
    return with_tested_advice(db, diagnose(db, targets, baseline, beside), targets, test_advice)


def _stories(db: Connection) -> str:
    request_nos = value(require_ledger(db), "SELECT list(request_no ORDER BY request_no) FROM _picked")
    return "\n\n".join("\n".join(word_each(tell(db, request_no))) for request_no in request_nos)
