"""What the reader has picked, how a click changes it, and how it narrows a query."""

from dataclasses import dataclass, replace

from tracekit.present.charts.style import Domain
from tracekit.store.database import Connection, row

Window = tuple[float, float]


@dataclass(frozen=True)
class Selection:
    """Only numbers, so it can be written into SQL that a reader can run as it stands."""

    window_s: Window | None = None
    cohort: tuple[int, int] | None = None
    """The least prompt length and least output length of its bands."""
    request_no: int | None = None
    step_no: int | None = None

    def after(self, action: str) -> "Selection":
        """Actions are `request:N`, `step:N`, `cohort:IN:OUT`, `window:FROM:TO` and `window`."""
        match action.split(":"):
            case ["request", number]:
                return replace(self, request_no=int(number), step_no=None)
            case ["step", number]:
                return replace(self, step_no=int(number))
            case ["cohort", prompt, output]:
                cohort = int(prompt), int(output)
                return Selection(self.window_s, None if cohort == self.cohort else cohort)
            case ["window", since, until]:
                return Selection((float(since), float(until)), self.cohort)
            case ["window"]:
                return replace(self, window_s=None)
        raise ValueError(f"not an action: {action!r}")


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
        overlaps = f"end_ns >= {self.since_ns} AND start_ns <= {self.until_ns}"
        in_cohort = ""
        if self.selection.cohort:
            for side, least in zip(("input", "output"), self.selection.cohort, strict=True):
                in_cohort += f" AND {side}_tokens BETWEEN {least} AND {max(4 * least - 1, 0)}"
        with_cohort = " AND step_no IN (SELECT step_no FROM members SEMI JOIN chosen USING (request_no))"
        if "chosen" not in query:
            return query
        tables = [f"chosen AS (FROM requests WHERE {overlaps}{in_cohort})"]
        if "chosen_steps" in query:
            tables.append(f"chosen_steps AS (FROM steps WHERE {overlaps}{with_cohort if in_cohort else ''})")
        rest = f",{query.removeprefix('WITH')}" if query.startswith("WITH") else f"\n{query}"
        return "WITH " + ",\n".join(tables) + rest
