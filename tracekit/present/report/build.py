"""Renders every view, and ahead of time, what the likeliest clicks would show."""

import json
from collections.abc import Callable
from pathlib import Path

from markupsafe import Markup

from tracekit.diagnosis.checks.one_request import worst_request_query
from tracekit.errors import TracekitError
from tracekit.present.views import latency, request
from tracekit.present.views.assets import read_asset, vega_script
from tracekit.present.views.catalog import VIEWS, DiagnosedRun
from tracekit.present.views.markup import element
from tracekit.present.views.page import Context, Page
from tracekit.present.views.selection import Selection
from tracekit.present.views.step import step_card
from tracekit.store.database import rows, value
from tracekit.store.progress import working

# Together these keep the file to a few megabytes, whatever the trace's size.
_MAX_REQUESTS = 20
_STEPS_PER_REQUEST = 3
_MAX_SLOW_STEPS = 20

_DOCUMENT = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline' 'unsafe-eval'">
<link rel="icon" href="data:,">
<title>tracekit: {title}</title>
<style>{style}</style>
<body class="tk">
<h1>{title}</h1>
{sections}
<div id="notice" role="status" hidden></div>
<script type="application/json" id="pages">{pages}</script>
<script type="module">{vega}</script>
<script type="module">{script}</script>
</html>
"""


@working("Drawing the report")
def write_report(diagnosed: DiagnosedRun, run: str, path: Path) -> None:
    whole = Selection()
    pages = {"verdict": diagnosed.top_page()}
    pages |= {name: diagnosed.view_page(name, whole) for name in diagnosed.view_names}
    sections = [
        (element("h2", VIEWS[name].title) if name in VIEWS else Markup("")) + _section(name, page)
        for name, page in pages.items()
    ]
    _write(path, f"Run {run}", sections, pages, _clicks(diagnosed, pages))


def write_page(page: Page, title: str, path: Path) -> None:
    _write(path, title, [_section("verdict", page)], {"verdict": page}, {})


def _section(name: str, page: Page) -> Markup:
    return Markup('<section id="{}">{}</section>').format(name, Markup(page.content()["html"]))


def _write(path: Path, title: str, sections: list[Markup], pages: dict[str, Page], clicks: dict[str, Page]) -> None:
    data = {
        "specs": {name: page.specs for name, page in pages.items()},
        "clicks": {action: page.content() for action, page in clicks.items()},
    }
    document = Markup(_DOCUMENT).format(
        title=title,
        style=Markup(
            read_asset("tracekit.present.views", "panel.css") + read_asset("tracekit.present.report", "report.css")
        ),
        sections=Markup("\n").join(sections),
        pages=Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")),
        vega=Markup(vega_script().replace("</script", "<\\/script")),
        script=Markup(
            read_asset("tracekit.present.views", "panel.js") + read_asset("tracekit.present.report", "report.js")
        ),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(document, encoding="utf-8")
    except OSError as error:
        raise TracekitError(f"cannot write the report {path}: {error.strerror}") from error


def _clicks(diagnosed: DiagnosedRun, pages: dict[str, Page]) -> dict[str, Page]:
    offered = [action for page in pages.values() for action in page.actions()]
    slow_steps = rows(diagnosed.db, "SELECT step_no FROM steps ORDER BY busy_ns DESC LIMIT ?", _MAX_SLOW_STEPS)
    worst = f"request:{value(diagnosed.db, worst_request_query('requests'))}"
    clicks: dict[str, Page] = {}

    def add(actions: list[str], kind: str, build: Callable[[Context], None], limit: int | None = None) -> list[str]:
        fresh = [a for a in dict.fromkeys(actions) if a.startswith(kind) and a not in clicks][:limit]
        clicks.update({action: diagnosed.page(build, Selection().after(action)) for action in fresh})
        return fresh

    add(offered, "cohort", latency.cohort_requests)
    steps = [*_worst_gap_steps(diagnosed, worst), *(f"step:{step['step_no']}" for step in slow_steps)]
    add(steps, "step", step_card)
    # The owner of the worst request's worst step comes before any other bystander.
    suspects = [action for step in steps[:_STEPS_PER_REQUEST] for action in clicks[step].actions()[:1]]
    listed = [action for page in list(clicks.values()) for action in page.actions()]
    for action in add([worst, *suspects, *offered, *listed], "request", request.waterfall, _MAX_REQUESTS):
        add(_worst_gap_steps(diagnosed, action), "step", step_card)
    return clicks


def _worst_gap_steps(diagnosed: DiagnosedRun, request_action: str) -> list[str]:
    query = """
        SELECT step_no FROM waterfall(?) WHERE step_no IS NOT NULL
        GROUP BY step_no ORDER BY sum(end_ns - start_ns) DESC LIMIT ?
    """
    found = rows(diagnosed.db, query, Selection().after(request_action).request_no, _STEPS_PER_REQUEST)
    return [f"step:{step['step_no']}" for step in found]
