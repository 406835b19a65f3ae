"""What the reader has picked, and how it narrows a query."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tracekit.present.charts.style import Domain
from tracekit.store.database import Connection, quote, row

Window = tuple[float, float]


@dataclass(frozen=True)
class Selection:
    """It is written into SQL that a reader can run as it stands."""

    window_s: Window | None = None
    cohort: tuple[int, int] | None = None
    """The least prompt length and least output length of its bands."""
    request_no: int | None = None
    step_no: int | None = None
    instance: str | None = None
    labels: tuple[tuple[str, str | None], ...] = ()
    """A value of None picks the requests that lack the label."""

    @classmethod
    def of_picks(cls, picks: Mapping[str, Any]) -> Self:
        """As scripts/picks.js keeps them."""
        window_ms, cohort, request_no, step_no = map(picks.get, ("window", "cohort", "request", "step"))
        return cls(
            window_ms and (window_ms[0] / 1e3, window_ms[1] / 1e3),
            cohort and (int(cohort[0]), int(cohort[1])),
            None if request_no is None else int(request_no),
            None if step_no is None else int(step_no),
            picks.get("instance"),
            tuple((name, text) for name, text in picks.get("labels", ())),
        )


@dataclass(frozen=True)
class Scope:
    """A selection, resolved against one run. A picked request narrows time to its own life."""

    selection: Selection
    origin_ns: int
    since_ns: int
    until_ns: int

    @classmethod
    def resolve(cls, db: Connection, selection: Selection) -> "Scope":
        run = row(db, "SELECT (FROM _origin) AS origin_ns, min(start_ns) AS since, max(end_ns) AS until FROM requests")
        since_ns, until_ns = run["since"], run["until"]
        if selection.request_no is not None:
            request = row(db, "FROM _requests WHERE request_no = ?", selection.request_no)
            since_ns, until_ns = request["start_ns"], request["end_ns"]
        elif selection.window_s:
            since_ns, until_ns = (run["origin_ns"] + round(edge_s * 1e9) for edge_s in selection.window_s)
        return cls(selection, run["origin_ns"], since_ns, max(until_ns, since_ns + 1))

    @property
    def domain_s(self) -> Domain:
        return Domain((self.since_ns - self.origin_ns) / 1e9, (self.until_ns - self.origin_ns) / 1e9, self.origin_ns)

    def seconds(self, column: str) -> str:
        return f"({column} - {self.origin_ns}) / 1e9"

    def bin(self, column: str, num_bins: int) -> str:
        return f"greatest({column} - {self.since_ns}, 0) // {self.bin_ns(num_bins)}"

    def bin_ns(self, num_bins: int) -> int:
        return (self.until_ns - self.since_ns) // num_bins + 1

    def narrow(self, query: str) -> str:
        """Defines `chosen` (requests) and `chosen_steps`, if the query uses them."""
        if "chosen" not in query:
            return query
        selection, overlaps = self.selection, f"end_ns >= {self.since_ns} AND start_ns <= {self.until_ns}"
        of_requests, of_steps = [overlaps], [overlaps]
        for side, least in zip(("input", "output"), selection.cohort or (), strict=False):
            of_requests.append(f"{side}_tokens BETWEEN {least} AND {max(4 * least - 1, 0)}")
        for name, text in selection.labels:
            labelled = f"SELECT request_no FROM labels WHERE attribute = {quote(name)}"
            test = f"NOT IN ({labelled})" if text is None else f"IN ({labelled} AND value = {quote(text)})"
            of_requests.append(f"request_no {test}")
        if len(of_requests) > 1:
            of_steps.append("step_no IN (FROM _steps_of('chosen'))")
        if selection.instance is not None:
            on_instance = f"instance = {quote(selection.instance)}"
            of_requests.append(f"request_no IN (SELECT request_no FROM _stays WHERE {on_instance})")
            of_steps.append(on_instance)
        tables = [f"chosen AS (FROM requests WHERE {' AND '.join(of_requests)})"]
        if "chosen_steps" in query:
            tables.append(f"chosen_steps AS (FROM steps WHERE {' AND '.join(of_steps)})")
        rest = f",{query.removeprefix('WITH')}" if query.startswith("WITH") else f"\n{query}"
        return "WITH " + ",\n".join(tables) + rest
