"""The screen as a widget: it sends the requests once, and answers its scripts' questions about the rest."""

from collections.abc import Callable
from typing import Any

import traitlets

from tracekit.errors import TracekitError
from tracekit.ledger.scope import find_requests
from tracekit.present.screen.layout import SCRIPTS, STYLES, Layout
from tracekit.present.screen.pack import Window
from tracekit.present.views.assets import read_assets
from tracekit.present.views.catalog import DiagnosedRun, require_view
from tracekit.present.views.latency import COHORT_METRICS
from tracekit.present.views.selection import Selection
from tracekit.present.widgets.vega import VegaWidget
from tracekit.store.database import row

_MOST_SAMPLED, _MOST_WORST = 100_000, 2000
_SAMPLED = f"Listed are the {_MOST_WORST:,} worst served and a sample of the rest. Find opens any by its whole id."
_REMEMBERED_ANSWERS = 8


class Screen(VegaWidget):
    _esm = read_assets(*SCRIPTS, "widgets/vega.js", "widgets/screen.js")
    _css = read_assets(*STYLES)
    content = traitlets.Dict().tag(sync=True)
    picks = traitlets.Dict().tag(sync=True)

    def __init__(self, run: DiagnosedRun, only: str | None, unscope: Callable[[str], None]) -> None:
        super().__init__()
        self._only, self._unscope = only, unscope
        self._answers: dict[str, dict[str, Any]] = {}
        self.on_msg(self._receive)
        self.show(run)

    def show(self, run: DiagnosedRun) -> None:
        self._layout = layout = Layout(run, only=self._only, is_live=True)
        packer = layout.packer
        picks = packer.sample(f"SELECT request_no FROM _listing WHERE rank <= {_MOST_WORST}", _MOST_SAMPLED)
        requests = packer.requests(f"SELECT request_no, weight, true AS is_listed FROM ({picks})")
        outline = layout.outline(_SAMPLED * (len(requests) < packer.num_requests))
        self.content = {"html": str(layout.html()), "outline": outline, "pack": packer.encoded({"requests": requests})}

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if "unscope" in message:
            self._unscope(message["unscope"])
        elif "question" in message:
            # A slow question is asked again while it is being answered.
            reply = self._answers.get(message["id"]) or self._reply(message["question"], message["details"])
            self._answers = dict(list(self._answers.items())[-_REMEMBERED_ANSWERS:]) | {message["id"]: reply}
            self.send({"id": message["id"], **reply})

    def _reply(self, question: str, details: list[Any]) -> dict[str, Any]:
        try:
            return {"answer": self.answer(question, details)}
        except Exception as error:  # Or the page would wait for ever.
            return {"error": str(error) if isinstance(error, TracekitError) else f"tracekit failed: {error!r}"}

    def answer(self, question: str, details: list[Any]) -> Any:
        layout = self._layout
        run, packer = layout.run, layout.packer
        packer.take_turn()
        match question, details:
            case "of_request", [number]:
                return packer.encoded(packer.of_request(int(number)))
            case "of_window", [instances, *edges_ms]:
                since_ns, until_ns = (packer.origin_ns + round(ms * 1e6) for ms in edges_ms)
                return packer.encoded(packer.of_window(Window(instances, since_ns, until_ns)))
            case "step", [number]:
                step = row(run.db, "SELECT instance, start_ns, end_ns FROM _shown_steps WHERE step_no = ?", number)
                return layout.in_ms(step)
            case "view", [picks]:
                require_view(picks["view"])
                run.cohort_metric = picks.get("cohort_metric", next(iter(COHORT_METRICS)))
                return run.view_page(picks["view"], Selection.of_picks(picks)).content()
            case "findings", [picks]:
                return str(layout.findings_of(Selection.of_picks(picks)))
            case "find", [request_id]:
                return find_requests(run.db, request_id)[0]
        raise ValueError(question)
