"""`tracekit.open`, and the one object that it returns."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import duckdb

from tracekit.capacity.supply import trace_capacity
from tracekit.comparison import Comparison, compare
from tracekit.database import Connection, connect, explaining_shortage, rows, value
from tracekit.diagnosis import story
from tracekit.diagnosis.diagnose import diagnose
from tracekit.diagnosis.results import Diagnosis
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.formats.sources import STANDARD_INPUT
from tracekit.prediction.advice import with_tested_advice
from tracekit.prediction.incident import read_incident
from tracekit.prediction.sweep import Sweep, grid, predicted_sweep
from tracekit.prediction.whatif import Prediction, Predictor
from tracekit.sql.build import build_run
from tracekit.sql.choice import RunChoice, title_of
from tracekit.store.files import PathLike, attach_trace

if TYPE_CHECKING:
    import pandas as pd

    from tracekit.views.catalog import Study
    from tracekit.widgets.walk import Walk

_MAX_OFFSET_S = 1e9


def open(trace: PathLike, *, run: str | Sequence[str] | None = None, all_runs: bool = False) -> "Trace":
    """Open a span file, a folder of them, or a store.

    If it holds several runs, `run` names one, or a list to read as one service; or `all_runs` takes them all.
    Runs that nobody named, from servers of one model, are read together without either.
    """
    names = () if run is None else (run,) if isinstance(run, str) else tuple(run)
    if names and all_runs:
        raise TracekitError("give either run names or all runs, not both")
    return _open(trace, RunChoice(names, takes_all=all_runs, takes_fleet=not names))


@explaining_shortage()
def _open(trace: PathLike, choice: RunChoice) -> "Trace":
    db, path = connect(), Path(trace)
    try:
        attach_trace(db, path)
        choice = replace(choice, names=tuple(build_run(db, str(trace), choice)))
        return Trace(db, choice, {}, path if path == STANDARD_INPUT else path.absolute())
    except BaseException:
        db.close()
        raise


class Trace:
    """One run, or several as one. Get it from `tracekit.open`. Times are integer nanoseconds unless a name says not."""

    def __init__(self, db: Connection, choice: RunChoice, selection: dict[str, object], path: Path) -> None:
        self.runs = list(choice.names)
        self.run = title_of(self.runs)
        self._choice = choice
        self._path = path
        self._db = db
        self._selection = selection
        _apply(db, selection)

    def select(
        self, *, instance: str | None = None, since_s: float | None = None, until_s: float | None = None
    ) -> "Trace":
        """The requests on one instance, or that arrived in a window, in seconds from the run's first arrival.

        Each keeps its whole ledger, and blame still counts what it did to requests outside the selection.
        """
        selection = dict(self._selection)
        if instance is not None:
            known = [found["instance"] for found in rows(self._db, "SELECT instance FROM _instances ORDER BY 1")]
            if instance not in known:
                raise TracekitError(f"run {self.run!r} has no instance {instance!r}; it has {', '.join(known)}")
            selection["instance"] = instance
        origin_ns = value(self._db, "FROM _origin")
        for name, offset_s in (("since_ns", since_s), ("until_ns", until_s)):
            if offset_s is not None:
                if not abs(offset_s) < _MAX_OFFSET_S:
                    raise TracekitError(f"a window is in seconds from the run's first arrival, not {offset_s}")
                selection[name] = origin_ns + round(offset_s * 1e9)
        selected = Trace(self._db.cursor(), self._choice, selection, self._path)
        if not value(selected._db, "SELECT count(*) FROM requests"):
            last_s = value(self._db, "SELECT (max(start_ns) - min(start_ns)) / 1e9 FROM _requests")
            raise TracekitError(f"the selection holds no request; arrivals run from 0 to {last_s:.2f} s")
        return selected

    def refresh(self) -> "Trace":
        """The same run and selection, read again: for a file or folder that is still being written."""
        fresh = _open(self._path, self._choice)
        return Trace(fresh._db, fresh._choice, self._selection, self._path)

    def requests(self) -> "pd.DataFrame":
        """A row per request, with a `<phase>_ns` column per phase. Those columns sum to `e2e_ns`."""
        return self.sql("FROM _requests_with_phases ORDER BY request_no")

    def story(self, request_id: str) -> str:
        """What happened to a request, in words. If several have this id, a paragraph for each."""
        request_nos = story.find_requests(self._db, request_id)
        return "\n\n".join("\n".join(story.tell(self._db, request_no)) for request_no in request_nos)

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

        Advice is tried by replay if `test_advice` is true, or if it is None and the trace is short.
        """
        return self._diagnose(Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms), baseline, test_advice)

    def whatif(self, **settings: Any) -> Prediction:
        """Predict this load under other settings, such as `token_budget=256` or `rate=2`. docs/whatif.md lists them."""
        return self._predictor.predict(settings)

    def sweep(
        self,
        *,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        **settings: Any,
    ) -> Sweep:
        """Predict every combination of the settings given as lists or ranges. Single values apply throughout."""
        vary = {name: values for name, values in settings.items() if isinstance(values, list | tuple | range)}
        combinations = grid(vary, {name: setting for name, setting in settings.items() if name not in vary})
        return predicted_sweep(self._predictor, combinations, Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms))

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
        from tracekit.widgets.walk import Walk  # Altair is slow to import.

        return Walk(self._study(Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms), baseline), view)

    def report(
        self,
        path: PathLike,
        *,
        slo_ttft_ms: float | None = None,
        slo_tpot_ms: float | None = None,
        slo_itl_ms: float | None = None,
        baseline: "Trace | None" = None,
    ) -> None:
        """Write the walk as one self-contained HTML file."""
        from tracekit.report.build import write_report

        write_report(self._study(Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms), baseline), self.run, Path(path))

    def compare(self, after: "Trace") -> Comparison:
        """How `after` differs from this run."""
        return compare(self._db, after._db)

    def capacity(self) -> dict[str, Any]:
        """The load that was offered, how full the engine was, and the headroom of prefill and of decode."""
        return trace_capacity(self._db)

    def sql(self, query: str, parameters: Sequence[object] = ()) -> "pd.DataFrame":
        """Query the views of docs/sql.md. Pass values as `?` parameters."""
        try:
            return self._db.execute(query, parameters).df()
        except duckdb.Error as error:
            raise TracekitError(str(error)) from None

    def close(self) -> None:
        """Release the trace and the selections made from it. An open store cannot be ingested into."""
        self._db.close()

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._db, read_incident(self._db))

    def _diagnose(self, targets: Targets, baseline: "Trace | None", test_advice: bool | None = None) -> Diagnosis:
        with closing(self._db.cursor()) as db, explaining_shortage():
            _apply(db, self._selection)
            return with_tested_advice(
                db, diagnose(db, targets, baseline._db if baseline else None), targets, test_advice
            )

    def _study(self, targets: Targets, baseline: "Trace | None") -> "Study":
        from tracekit.views.catalog import Study

        return Study(
            self._db,
            baseline._db if baseline else None,
            targets,
            partial(self._diagnose, baseline=baseline),
            lambda targets: self.refresh()._study(targets, baseline),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trace of run {self.run!r}: {value(self._db, 'SELECT count(*) FROM requests')} requests>"


def connection(trace: Trace) -> Connection:
    """For the package's own front ends, which need rows as Python values."""
    return trace._db


def predictor(trace: Trace) -> Predictor:
    """Likewise."""
    return trace._predictor


def _apply(db: Connection, selection: dict[str, object]) -> None:
    for name, setting in selection.items():
        db.execute(f"SET VARIABLE {name} = ?", [setting])
