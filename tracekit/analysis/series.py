"""Metrics or logs with no spans, as what a `Trace` asks its questions of."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, Self

from tracekit.analysis.incident_search import IncidentSearch
from tracekit.analysis.moments import Extent
from tracekit.analysis.selecting import describe, no_such_place
from tracekit.diagnosis.facts import Fact, Period, Report
from tracekit.diagnosis.series.beside import Beside
from tracekit.diagnosis.series.charges import whole_period
from tracekit.diagnosis.series.diagnose import diagnose_series
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.series.incidents import incidents
from tracekit.diagnosis.series.limits import get_times
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.ledger.scope import Scope
from tracekit.model.series import Count, Gauge, Mask, Series
from tracekit.present.clock import clock_range
from tracekit.present.sentences import word
from tracekit.sources.runs import RunChoice, title_of
from tracekit.sources.series import series_source
from tracekit.sources.series.reading import Found
from tracekit.store.database import connect

if TYPE_CHECKING:
    import pandas as pd


class SeriesRecording:
    """A run is named after its engine, and all are read as one unless some are named."""

    is_lazy = True
    beside: Beside | None = None

    def __init__(self, name: str, found: Found, read_again: Callable[[], Found], choice: RunChoice) -> None:
        self._name, self._read_again, self._choice = name, read_again, choice
        held = sorted({one.engine for one in found.series})
        if unknown := [run for run in choice.names if run not in held]:
            raise TracekitError(f"{name} has no run named {unknown[0]!r}; it has {', '.join(map(repr, held))}")
        self._series = [one for one in found.series if one.engine in (choice.names or held)]
        self._problems = found.problems
        self._what = "a log" if self._series[0].origin == "log" else "metrics"

    def runs(self, scope: Scope) -> list[str]:
        return sorted({one.engine for one in self._series})

    def extent(self) -> Extent:
        return Extent(**vars(self._period(self.fleet(Scope(), Targets()))))

    def fleet(self, scope: Scope, targets: Targets, baseline: Fleet | None = None) -> Fleet:
        for place in scope.places:
            if not any(one.is_called(place) for one in self._series):
                raise no_such_place(title_of(self.runs(scope)), place, [one.name for one in self._series])
        if unknown := sorted(set(scope.labels) - (labels := {name for one in self._series for name in one.labels})):
            raise TracekitError(
                f"no instance has the label {unknown[0]!r}; there are {', '.join(sorted({'instance', *labels}))}"
            )
        fleet = Fleet([Account(one, _selected(one, scope)) for one in self._series], targets, baseline)
        if not fleet.accounts:
            period = whole_period(self.fleet(Scope(), targets))
            held = f"; it runs from {clock_range(**vars(period), with_date=True)}" if period else ""
            raise TracekitError(f"{self._name} has no reading {describe(scope, with_date=True)}{held}")
        return fleet

    def diagnose(self, scope: Scope, targets: Targets, baseline: Fleet | None) -> Report:
        return diagnose_series(
            self.fleet(scope, targets, baseline), [Fact("{text}", text=text) for text in self._problems]
        )

    def search_incidents(self, scope: Scope, targets: Targets, connect: object) -> IncidentSearch:
        period = self._period(fleet := self.fleet(scope, targets))
        return IncidentSearch(incidents(fleet), period, len(fleet.accounts), self._problems, knows_the_hurt=False)

    def sql(self, scope: Scope, query: str, parameters: Sequence[object]) -> "pd.DataFrame":
        import pandas as pd  # It is slow to import.

        with connect() as db:
            db.register("series", pd.concat(map(_as_table, self.fleet(scope, Targets()).accounts)))
            return db.execute(query, parameters).df()

    def connect(self, scope: Scope) -> NoReturn:
        raise TracekitError(
            f"that needs spans, and {self._name} holds {self._what}, from which only `diagnose`, `incidents` "
            f"and `report` can work. {series_source(self._series[0].engine).get_spans}"
        )

    def ask(self, scope: Scope, question: object, connect: object) -> NoReturn:
        self.connect(scope)

    def require_spans(self, scope: Scope) -> None:
        self.connect(scope)

    def reopened(self) -> Self:
        return type(self)(self._name, self._read_again(), self._read_again, self._choice)

    def close(self) -> None:
        """Nothing is held open."""

    def _period(self, fleet: Fleet) -> Period:
        if period := whole_period(fleet):
            return period
        raise TracekitError(f"{self._name} has no clock times, so no windows or incidents. {word(get_times(fleet))}")


def _selected(series: Series, scope: Scope) -> Mask:
    is_chosen = not scope.places or any(map(series.is_called, scope.places))
    is_chosen &= all(series.labels.get(name) in values for name, values in scope.labels.items())
    return series.during(scope.since_ns, scope.until_ns) & is_chosen


def _as_table(account: Account) -> "pd.DataFrame":
    import pandas as pd

    series = account.series
    times = {"start_ns": series.start_ns, "end_ns": series.end_ns}
    columns = {name: pd.array([None] * len(series) if ns is None else ns, "Int64") for name, ns in times.items()}
    values = {str(quantity): series[quantity] for quantity in (*Gauge, *Count)}
    return pd.DataFrame({"instance": series.instance, **columns, **values})[account.selected]
