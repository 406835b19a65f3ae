"""The screen of one run: its HTML, which the scripts bring to life, and the outline that they go by."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from markupsafe import Markup

from tracekit.diagnosis.facts import PREDICTED, Fact, Period, first_few
from tracekit.diagnosis.incidents import incidents_as_charged, worst_first
from tracekit.errors import TracekitError
from tracekit.model.abilities import Ability
from tracekit.present.clock import zone_at
from tracekit.present.numbers import count, duration
from tracekit.present.screen import outline
from tracekit.present.screen.links import ScreenLinks, window_action
from tracekit.present.screen.pack import Packer
from tracekit.present.sentences import word
from tracekit.present.terms import cause_term
from tracekit.present.views import answer, baseline
from tracekit.present.views.catalog import VIEWS, VIEWS_OF_A_LIFE, DiagnosedRun
from tracekit.present.views.engines import how_to_record
from tracekit.present.views.markup import badge, element, folded, table, term
from tracekit.present.views.page import Page
from tracekit.present.views.selection import Selection
from tracekit.store.database import value

_PARTS = (
    "words pack picks frame timeline brush tables phases story request steps picture closeup findings views bar screen"
)
SCRIPTS = ("views/panel.js", *(f"screen/scripts/{name}.js" for name in _PARTS.split()))
STYLES = ("views/panel.css", "screen/screen.css")

_MOST_INCIDENTS_SHOWN, _MOST_INCIDENTS = 5, 200
_MAIN_INCIDENT_SHARE, _MOST_MAIN_INCIDENTS = 0.15, 3
_MAY_DIFFER = "So their times, counts and usual shares may differ from those of the whole run."
_INFERRED = "These spans do not record each step in full, so who held up whom is inferred."
_WHOLE = Markup("""{top}
<div class="tk-bar"><p class="tk-hint">Loading the timeline. It needs scripts to be turned on.</p></div>
<section class="tk-findings"><h2 tabindex="-1">Findings</h2>
<div class="tk-selection"></div><div class="tk-followed"></div><div class="tk-cards">{cards}</div>{incidents}</section>
<section class="tk-tables"></section>
<section class="tk-steps"><h2 tabindex="-1">The six steps</h2><div class="tk-menu">{menu}</div>
<p class="tk-hint tk-if-narrowed">These marks are of the whole run.</p>{panes}</section>
""")
_ONE_VIEW = Markup('<div class="tk-bar"></div><section class="tk-steps">{panes}</section>')
_PANE = Markup("""<section data-view="{name}"><h3 class="tk-print-only">{title}</h3>
<div class="tk-note"></div><div class="tk-page">{content}</div>{life}</section>""")
_CLOSE_UP = Markup("""<section class="tk-closeup"><h2 tabindex="-1">Close-up</h2>
<p class="tk-hint">Each bar is a request, above the steps that they shared. Click a coloured piece to see its step
and whose prompt was in it.</p><div class="tk-picture"></div></section>""")


class Layout:
    """Make it straight after the diagnosis, whose tables it reads."""

    def __init__(self, run: DiagnosedRun, *, only: str | None, is_live: bool) -> None:
        self.run, self._only, self._is_live = run, only, is_live
        found = incidents_as_charged(run.db)
        self._incidents = worst_first(one.row for one in found)[:_MOST_INCIDENTS]
        self.packer = Packer(run.db, run.targets, [number for one in found for number in one.request_nos])
        self._links = ScreenLinks(run.db, run.db)
        self._extent = Period(*value(run.db, "SELECT (min(start_ns), max(end_ns)) FROM requests"))

    def html(self, views: Mapping[str, Page] | None = None) -> Markup:
        """With `views`, their text is there before any script runs."""
        run, names = self.run, dict.fromkeys([self._only, "request"] if self._only else self.run.view_names)
        panes = Markup("").join(
            _PANE.format(
                name=name,
                title=VIEWS[name].title,
                content=Markup(views[name].content()["html"] if views else ""),
                life=element("div", css_class="tk-life") * (name == "request"),
            )
            for name in names
        )
        if self._only:
            return _ONE_VIEW.format(panes=panes) + _CLOSE_UP
        top = run.source.heading(run.diagnosis, run.targets, is_live=self._is_live)
        if run.comparison:
            top += baseline.lead(run.comparison)
        if run.diagnosis.metrics["predicted"] and word(PREDICTED) not in run.diagnosis.verdict:
            top += element("p", element("b", word(PREDICTED)))
        whole = _WHOLE.format(
            top=top + answer.summary(run.diagnosis),
            cards=answer.cards(run.diagnosis, self._links),
            incidents=self._incident_table(),
            menu=Markup("").join(map(self._menu_item, names)),
            panes=panes,
        )
        return whole + _CLOSE_UP

    def outline(self, holds: str) -> dict[str, Any]:
        """`holds` says which requests the pack has, if not all."""
        db, diagnosis, origin_ns = self.run.db, self.run.diagnosis, self.packer.origin_ns
        offset_s, zone = zone_at(self._extent.start_ns)
        return {
            **outline.vocabulary(),
            "only": self._only,
            "holds": holds,
            "views_of_a_life": VIEWS_OF_A_LIFE,
            "clock": {"origin_ms": origin_ns / 1e6, "offset_ms": 1000 * offset_s, "zone": zone},
            "domain_ms": list(self.in_ms(vars(self._extent)).values()),
            "targets": self.run.targets.given,
            "instances": outline.instances(db, diagnosis),
            **outline.labels(db, diagnosis, self.packer.label_names),
            "first_metric": outline.first_metric(db, diagnosis),
            "why_inferred": f"{_INFERRED} {how_to_record(db, Ability.STEPS)}",
            "incidents": [
                self.in_ms({name: one[name] for name in ("start_ns", "end_ns", "cause")} | {"where": _where(one)})
                for one in self._incidents
            ],
            "findings": [
                self.in_ms({"start_ns": one.start_ns, "end_ns": one.end_ns, "instances": one.instances})
                for one in diagnosis.findings
            ],
        }

    def in_ms(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """With its times as the pack has them."""
        times = {name: at_ns for name, at_ns in facts.items() if name.endswith("_ns")}
        moved = {f"{name[:-3]}_ms": ns and (ns - self.packer.origin_ns) // 1000 / 1000 for name, ns in times.items()}
        return {name: fact for name, fact in facts.items() if name not in times} | moved

    def main_periods(self) -> list[Period]:
        """Of the few incidents that hold much of the loss and leave most of the run alone, worst first."""
        least_ns = _MAIN_INCIDENT_SHARE * sum(one["cost_ns"] for one in self._incidents)
        periods = (Period(one["start_ns"], one["end_ns"]) for one in self._incidents if one["cost_ns"] >= least_ns)
        longest_ns = (self._extent.end_ns - self._extent.start_ns) / 2
        return [one for one in periods if one.end_ns - one.start_ns < longest_ns][:_MOST_MAIN_INCIDENTS]

    def has_own_finding(self, period: Period) -> bool:
        """Whether a finding of the whole run is of this incident, and of little else."""
        cause = next(one["cause"] for one in self._incidents if one["start_ns"] == period.start_ns)
        margin_ns = period.end_ns - period.start_ns
        return any(
            abs(one.start_ns - period.start_ns) + abs(one.end_ns - period.end_ns) <= margin_ns
            for one in self.run.diagnosis.findings
            if one.cause == cause and one.start_ns and one.end_ns
        )

    def window_action(self, period: Period) -> str:
        return window_action(period.start_ns, period.end_ns, self.packer.origin_ns)

    def selection_of(self, period: Period) -> Selection:
        return Selection.of_picks({"window": list(self.in_ms(vars(period)).values())})

    def findings_of(self, selection: Selection) -> Markup:
        """A diagnosis of the selection alone."""
        scope = self.run.scope
        if selection.cohort or any(text is None for _, text in selection.labels):
            return _cannot_follow("they follow a time, an instance and labels, but not a cohort or a missing label")
        if selection.window_s:
            since_ns, until_ns = (self.packer.origin_ns + round(edge_s * 1e9) for edge_s in selection.window_s)
            scope = replace(scope, since_ns=since_ns, until_ns=until_ns)
        places = scope.places if selection.instance is None else (selection.instance,)
        labels = {**scope.labels, **{name: (str(text),) for name, text in selection.labels}}
        try:
            part = self.run.within(replace(scope, places=places, labels=labels))
        except TracekitError as error:
            return _cannot_follow(str(error))
        with part.db:
            subject = count(part.diagnosis.metrics["requests"], "request")
            scope_words = f"These findings are of the selection alone: the {subject} that arrived in it. {_MAY_DIFFER}"
            top = element("p", scope_words, css_class="tk-hint") + element("p", element("b", part.diagnosis.verdict))
            return top + answer.cards(part.diagnosis, ScreenLinks(self.run.db, part.db))

    def _menu_item(self, name: str) -> Markup:
        outcome = badge(check.outcome) if (check := self.run.check(name)) else ""
        return Markup('<button class="tk-button" data-action="view:{}">{}{}</button>').format(
            name, VIEWS[name].title, outcome
        )

    def _incident_table(self) -> Markup:
        body = [
            (
                self._links.period(one["start_ns"], one["end_ns"]),
                term(cause_term(one["cause"])),
                _where(one),
                f"{one['requests']:,}",
                f"~{duration(one['cost_ns'])}" if one["cost_ns"] else "",
            )
            for one in self._incidents
        ]
        headers, first, rest = (
            ["when", "cause", "where", "requests", "lost to it"],
            body[:_MOST_INCIDENTS_SHOWN],
            body[_MOST_INCIDENTS_SHOWN:],
        )
        shown = element("h3", "Incidents, worst first") + table(headers, first, left=(0, 1, 2))
        return shown * bool(first) + folded(f"{len(rest):,} more", table(headers, rest, left=(0, 1, 2))) * bool(rest)


def _where(incident: Mapping[str, Any]) -> str:
    return word(Fact("{names}", names=first_few(incident["instance_names"])))


def _cannot_follow(why: str) -> Markup:
    return element("p", f"There are no findings for this selection: {why}.", css_class="tk-empty")
