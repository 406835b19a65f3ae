"""What a view builds: HTML with places for charts, the charts' specs, and the SQL behind them."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from markupsafe import Markup

from tracekit.analysis.comparison import Comparison
from tracekit.diagnosis.targets import Targets
from tracekit.present.charts.style import Chart, to_spec
from tracekit.present.results import Diagnosis
from tracekit.present.views.markup import element, folded
from tracekit.present.views.selection import Scope
from tracekit.store.database import Connection


@dataclass
class Page:
    parts: list[Markup] = field(default_factory=list)
    specs: list[dict[str, Any]] = field(default_factory=list)
    queries: list[str] = field(default_factory=list)

    def add(self, markup: Markup) -> None:
        self.parts.append(markup)

    def say(self, *children: object, css_class: str = "") -> None:
        self.add(element("p", *children, css_class=css_class))

    def say_empty(self, why: str) -> None:
        self.say(why, css_class="tk-empty")

    def draw(self, chart: Chart) -> None:
        """Its title becomes text, which can wrap."""
        self.specs.append(spec := to_spec(chart))
        title = spec.pop("title", {})
        title = {"text": title} if isinstance(title, str) else title
        heading = element("h5", title["text"], element("span", title.get("subtitle", ""))) if title else ""
        self.add(element("div", heading, element("div", css_class="tk-chart"), css_class="tk-figure"))

    @property
    def sql(self) -> str:
        return "".join(f"{query};\n\n" for query in self.queries).rstrip()

    def numbers_of(self, kind: str) -> set[int]:
        """Of the requests, or the steps, that can be clicked."""
        marks = (row for spec in self.specs for rows in spec.get("datasets", {}).values() for row in rows)
        links = re.findall(r'<button class="tk-link" data-action="([^"]+)">', "".join(self.parts))
        actions = [*links, *(mark["action"] for mark in marks if mark.get("action"))]
        return {int(action.partition(":")[2]) for action in actions if action.startswith(f"{kind}:")}

    def content(self) -> dict[str, Any]:
        """What panel.js shows."""
        sql = [folded("SQL", element("pre", self.sql))] if self.queries else []
        return {"html": str(Markup("").join([*self.parts, *sql])), "specs": self.specs}


@dataclass(frozen=True, kw_only=True)
class Context:
    """Everything that a view may depend on."""

    db: Connection
    scope: Scope
    diagnosis: Diagnosis
    targets: Targets
    baseline: Connection | None
    comparison: Callable[[], Comparison | None]
    cohort_metric: str
    page: Page = field(default_factory=Page)

    def without_cohort(self) -> "Context":
        selection = replace(self.scope.selection, cohort=None)
        return replace(self, scope=replace(self.scope, selection=selection))

    def query(self, sql: str) -> pd.DataFrame:
        """Narrowed to the selection, and kept for the reader to see."""
        narrowed = self.scope.narrow(textwrap.dedent(sql).strip())
        self.page.queries.append(narrowed)
        return self.db.execute(narrowed).df()
