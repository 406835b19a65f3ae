"""The walk, or any one view of it, with linked selections."""

import html
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets
import pandas as pd

from tracekit.analysis.moments import length_ms
from tracekit.errors import TracekitError
from tracekit.formats.spreadsheet import write_csv
from tracekit.present.results import Diagnosis
from tracekit.present.views.catalog import DiagnosedRun, require_view
from tracekit.present.views.heading import without_filter
from tracekit.present.views.selection import Scope, Selection
from tracekit.present.widgets.screen import Screen

_TARGET_LABELS = {"ttft_ms": "Target for first token", "tpot_ms": "mean gap", "itl_ms": "every gap"}


class Walk:
    """Display it in a notebook. Get one from `Trace.walk`."""

    def __init__(self, diagnosed: DiagnosedRun, only: str | None) -> None:
        if only is not None:
            require_view(only)
        self._run = diagnosed
        self._only = only
        self._screen = Screen(diagnosed, only, self._unscope)
        self._complaint = _Complaint()
        self._refresh = _control(ipywidgets.Button, "auto", description="Refresh", tooltip="Read the trace again")
        self._refresh.on_click(lambda _: self.refresh())
        controls = [*([] if only else self._target_boxes()), self._refresh, self._complaint]
        toolbar = ipywidgets.HBox(controls, layout={"flex_flow": "row wrap"})
        self.widget = ipywidgets.VBox([toolbar, self._screen], layout={"max_width": "1280px"})
        """The ipywidgets container, for use in a layout of your own."""

    @property
    def diagnosis(self) -> Diagnosis:
        """Of the whole trace, for the targets now entered."""
        return self._run.diagnosis

    def refresh(self) -> None:
        """Read the trace again, for a file or folder that is still being written. This clears the selection."""
        self._turn_to(self._run.refreshed)

    def selected_requests(self) -> pd.DataFrame:
        """The picked request, or else those that the picked window, instance, labels and cohort leave."""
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
        name = view or self._only or self._screen.picks.get("view", "request")
        require_view(name)
        return self._run.view_page(name, self._selection).sql

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": self.diagnosis.verdict}

    @property
    def _selection(self) -> Selection:
        return Selection.of_picks(self._screen.picks)

    def _query(self, sql: str) -> pd.DataFrame:
        db = self._run.db
        return db.execute(Scope.resolve(db, self._selection).narrow(f"{sql} ORDER BY 1")).df()

    def _target_boxes(self) -> list[ipywidgets.Widget]:
        boxes = []
        for name, label in _TARGET_LABELS.items():
            given = getattr(self._run.targets, name)
            text = "" if given is None else f"{given:g} ms"
            box = _control(ipywidgets.Text, "auto", description=label, value=text, continuous_update=False)
            box.placeholder, box.layout.width = "none", f"{100 + 7 * len(label)}px"
            box.observe(partial(self._set_target, name), "value")
            boxes.append(box)
        return boxes

    def _set_target(self, name: str, change: dict[str, Any]) -> None:
        """What a box holds is always what is in force."""
        text, in_force = change["new"].strip(), getattr(self._run.targets, name)
        try:
            targets = replace(self._run.targets, **{name: length_ms(text) if text else None})
        except TracekitError:
            change["owner"].value = "" if in_force is None else f"{in_force:g} ms"
            self._complaint.say(f"{text!r} was not used. A target is a time above 0, such as 500 ms or 2 s.")
            return
        self._complaint.say("")
        if targets != self._run.targets:
            self._run.aim_at(targets)
            self._screen.show(self._run)

    def _unscope(self, name: str) -> None:
        self._turn_to(lambda: self._run.within(without_filter(self._run.scope, name)))

    def _turn_to(self, diagnose: Callable[[], DiagnosedRun]) -> None:
        self._complaint.value = "Reading the trace…"
        try:
            self._run = diagnose()
        except TracekitError as error:
            self._complaint.say(str(error))
            return
        with self._screen.hold_sync():
            self._screen.picks = {}
            self._screen.show(self._run)
        self._complaint.say("")


class _Complaint(ipywidgets.HTML):  # type: ignore[misc]
    """What is wrong with an input, beside it."""

    def say(self, text: str) -> None:
        style = "color: var(--jp-error-color1, #b84a00)"
        self.value = text and f'<span role="alert" style="{style}">{html.escape(text)}</span>'


def _control(kind: Any, width: str, **options: Any) -> Any:
    style = {"description_width": "initial"} if kind is not ipywidgets.Button else {}
    return kind(layout={"width": width, "flex": "none"}, style=style, **options)
