"""The walk, or any one view of it, with linked selections."""

import html
import os
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets
import pandas as pd

from tracekit.analysis.moments import length_ms
from tracekit.errors import TracekitError
from tracekit.formats.spreadsheet import write_csv
from tracekit.ledger.scope import find_requests
from tracekit.present.clock import clock_range
from tracekit.present.diagnosis import OUTCOME_WORDS
from tracekit.present.results import Diagnosis
from tracekit.present.views import verdict
from tracekit.present.views.catalog import VIEWS, DiagnosedRun, require_view
from tracekit.present.views.latency import COHORT_METRICS, band_name
from tracekit.present.views.page import Page
from tracekit.present.views.selection import Scope, Selection
from tracekit.present.widgets.panel import Panel
from tracekit.store.database import value

_TARGET_LABELS = {"ttft_ms": "TTFT target", "tpot_ms": "TPOT", "itl_ms": "ITL"}


class Walk:
    """Display it in a notebook. Get one from `Trace.walk`."""

    def __init__(self, diagnosed: DiagnosedRun, only: str | None) -> None:
        if only is not None:
            require_view(only)
        self._run = diagnosed
        self._selection = Selection()
        self._only = only
        self._names = [only] if only else self._run.view_names
        self._panels = {name: Panel(self._act) for name in self._names}
        self._stale = set(self._names)
        self._verdict, self._overview, self._detail = Panel(self._act), Panel(self._act), Panel(self._act)
        self._status = ipywidgets.HTML()  # A Label would typeset an id with dollar signs as maths.
        self._clear = _control(ipywidgets.Button, "auto", description="Clear selection")
        self._clear.on_click(lambda _: self._reset())
        self._sections = ipywidgets.Accordion([self._section(name) for name in self._names], selected_index=0)
        self._sections.observe(lambda _: self._draw_open_view(), "selected_index")
        self._refresh = _control(ipywidgets.Button, "auto", description="Refresh", tooltip="Read the trace again")
        self._refresh.on_click(lambda _: self.refresh())
        status = ipywidgets.HBox([self._refresh, self._clear, self._status])
        if only:
            parts = [self._sections.children[0], self._detail, status]
        else:
            parts = [self._verdict, self._target_inputs(), self._overview, status, self._sections]
        self.widget = ipywidgets.VBox(parts, layout={"max_width": "1140px"})
        """The ipywidgets container, for use in a layout of your own."""
        self._show_diagnosis()
        self._reset()

    @property
    def diagnosis(self) -> Diagnosis:
        """Of the whole trace, for the targets now entered."""
        return self._run.diagnosis

    def refresh(self) -> None:
        """Read the trace again, for a file or folder that is still being written. This clears the selection."""
        try:
            self._run = self._run.refreshed()
        except TracekitError as error:
            self._say(str(error))
            return
        self._show_diagnosis()
        self._reset()

    def selected_requests(self) -> pd.DataFrame:
        """The picked request, or else those in the brushed window and the picked cohort."""
        picked = self._selection.request_no
        return self._query("FROM chosen" if picked is None else f"FROM requests WHERE request_no = {picked}")

    def selected_steps(self) -> pd.DataFrame:
        """The picked step, or else those that the other selections cover."""
        picked = self._selection.step_no
        return self._query("FROM chosen_steps" if picked is None else f"FROM steps WHERE step_no = {picked}")

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Save the selected requests, so that no spreadsheet takes an id for a formula."""
        write_csv(self.selected_requests(), path)

    def sql(self, view: str | None = None) -> str:
        """The queries behind a view, by default the open one, as the selection now stands."""
        name = view or self._open_name or self._names[0]
        require_view(name)
        return self._run.view_page(name, self._selection).sql

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": self.diagnosis.verdict}

    @property
    def _open_name(self) -> str | None:
        index = self._sections.selected_index
        return None if index is None else str(self._names[index])

    def _query(self, sql: str) -> pd.DataFrame:
        db = self._run.db
        return db.execute(Scope.resolve(db, self._selection).narrow(f"{sql} ORDER BY 1")).df()

    def _section(self, name: str) -> ipywidgets.Widget:
        controls = []
        if name == "request":
            search = _control(ipywidgets.Text, "320px", description="Request id", continuous_update=False)
            complaint = _Complaint()
            search.observe(lambda change: self._find(change["new"].strip(), complaint), "value")
            controls += [search, complaint]
        if name == "cohorts":
            metric = _control(ipywidgets.Dropdown, "240px", description="Colour by", options=list(COHORT_METRICS))
            metric.observe(lambda change: self._set_cohort_metric(change["new"]), "value")
            controls.append(metric)
        return ipywidgets.VBox([self._panels[name], *controls])

    def _target_inputs(self) -> ipywidgets.Widget:
        boxes, complaint = [], _Complaint()
        for name, label in _TARGET_LABELS.items():
            given = getattr(self._run.targets, name)
            text = "" if given is None else f"{given:g} ms"
            box = _control(ipywidgets.Text, "auto", description=label, value=text, continuous_update=False)
            box.placeholder, box.layout.width = "none", f"{100 + 7 * len(label)}px"
            box.observe(partial(self._set_target, name, complaint), "value")
            boxes.append(box)
        return ipywidgets.HBox([*boxes, complaint], layout={"flex_flow": "row wrap"})

    def _set_target(self, name: str, complaint: "_Complaint", change: dict[str, Any]) -> None:
        """What a box holds is always what is in force."""
        text, in_force = change["new"].strip(), getattr(self._run.targets, name)
        try:
            targets = replace(self._run.targets, **{name: length_ms(text) if text else None})
        except TracekitError:
            change["owner"].value = "" if in_force is None else f"{in_force:g} ms"
            complaint.say(f"{text!r} was not used. A target is a time above 0, such as 500 ms or 2 s.")
            return
        complaint.say("")
        if targets == self._run.targets:
            return
        self._run.aim_at(targets)
        self._show_diagnosis()
        self._select(self._selection)

    def _set_cohort_metric(self, metric: str) -> None:
        self._run.cohort_metric = metric
        self._select(self._selection)

    def _find(self, request_id: str, complaint: "_Complaint") -> None:
        complaint.say("")
        try:
            if request_id:
                self._act(f"request:{find_requests(self._run.db, request_id)[0]}")
        except TracekitError as error:
            complaint.say(str(error))

    def _act(self, action: str) -> None:
        selection = self._selection.after(action)
        # A request is shown by its waterfall, and a step by whichever view that lists steps is open.
        kind = action.partition(":")[0]
        wanted = {"request": ["request"], "step": ["streams", "request"]}.get(kind, [])
        self._select(selection, None if not wanted or self._open_name in wanted else wanted[0])
        if wanted:
            shown = self._detail if self._detail.page.parts else self._panels[self._open_name or wanted[0]]
            shown.reveal(".tk-step" if kind == "step" else "h4")

    def _reset(self) -> None:
        if not self._only:
            self._overview.show(Page())  # Drawing it afresh takes the brush away.
            self._overview.show(self._run.page(verdict.overview, Selection()))
        self._select(Selection())

    def _select(self, selection: Selection, open_view: str | None = None) -> None:
        self._selection = selection
        self._say(self._describe())
        self._clear.disabled = selection == Selection()
        self._stale = set(self._names)
        if self._only:
            # With no other view to turn to, what was clicked opens underneath.
            picked = selection.request_no is not None or selection.step_no is not None
            below = open_view or ("request" if picked and self._detail.page.parts else None)
            self._detail.show(self._run.view_page(below, selection) if below else Page())
        elif open_view:
            self._sections.selected_index = self._names.index(open_view)
        self._draw_open_view()

    def _draw_open_view(self) -> None:
        """Closed views wait until they are opened."""
        name = self._open_name
        if name in self._stale:
            self._stale.remove(name)
            self._panels[name].show(self._run.view_page(name, self._selection))

    def _show_diagnosis(self) -> None:
        if not self._only:
            self._verdict.show(self._run.top_page())
        for index, name in enumerate(self._names):
            check = self._run.check(name)
            outcome = f" \u2003 {OUTCOME_WORDS[check.outcome]}" if check else ""
            self._sections.set_title(index, VIEWS[name].title + outcome)

    def _say(self, text: str) -> None:
        self._status.value = html.escape(text, quote=False)

    def _describe(self) -> str:
        selection, parts = self._selection, []
        if selection.request_no is not None:
            query = "SELECT request_id FROM _requests WHERE request_no = ?"
            parts.append(f"the life of request {value(self._run.db, query, selection.request_no)}")
        elif selection.window_s:
            scope = Scope.resolve(self._run.db, selection)
            parts.append(clock_range(scope.since_ns, scope.until_ns))
        if selection.cohort:
            parts.append("prompts of {} and outputs of {} tokens".format(*map(band_name, selection.cohort)))
        if parts:
            return f"Charts show {'; '.join(parts)}. Findings cover the whole run."
        return "Charts show the whole run." + ("" if self._only else " Drag across the strip above to narrow them.")


class _Complaint(ipywidgets.HTML):  # type: ignore[misc]
    """What is wrong with an input, beside it."""

    def say(self, text: str) -> None:
        style = "color: var(--jp-error-color1, #b84a00)"
        self.value = text and f'<span role="alert" style="{style}">{html.escape(text)}</span>'


def _control(kind: Any, width: str, **options: Any) -> Any:
    style = {"description_width": "initial"} if kind is not ipywidgets.Button else {}
    return kind(layout={"width": width, "flex": "none"}, style=style, **options)
