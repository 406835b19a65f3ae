"""Writes the screen, with every answer that it will need, into one file."""

import json
from pathlib import Path
from typing import Any

from markupsafe import Markup

from tracekit.diagnosis.facts import Period
from tracekit.errors import TracekitError
from tracekit.present.report.holding import Wanted, hold
from tracekit.present.screen.layout import SCRIPTS, STYLES, Layout
from tracekit.present.views.assets import read_assets, vega_script
from tracekit.present.views.catalog import DiagnosedRun
from tracekit.present.views.page import Page
from tracekit.present.views.selection import Selection
from tracekit.store.database import value
from tracekit.store.progress import working

_MOST_BYTES = 10_000_000
_OUTLINE_MARGIN_BYTES = 10_000
_WHOLE_RUN_VIEWS = ("request", "pools", "compare")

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
<main id="root" class="tk tk-screen">{body}</main>
<script type="application/json" id="held">{held}</script>
<script type="module">{vega}</script>
<script type="module">{script}</script>
</html>
"""


@working("Drawing the report")
def write_report(run: DiagnosedRun, title: str, path: Path) -> None:
    layout = Layout(run, only=None, is_live=False)
    views = {name: run.view_page(name, Selection()) for name in run.view_names}
    body = layout.html(views)
    pages, incidents = [Page([body]), *views.values()], []
    for period in (periods := layout.main_periods()):
        selection = layout.selection_of(period)
        narrowed = {name: run.view_page(name, selection) for name in views if name not in _WHOLE_RUN_VIEWS}
        findings = Markup("") if layout.has_own_finding(period) else layout.findings_of(selection)
        pages += [Page([findings]), *narrowed.values()]
        incidents.append({"action": layout.window_action(period), "findings": findings, "views": _contents(narrowed)})
    outline = layout.outline("")
    held = {"outline": outline, "views": _contents(views), "incidents": incidents}

    worst = Period(*value(run.db, "SELECT (start_ns, end_ns) FROM _listing WHERE rank = 1"))
    requests, steps = (set().union(*(page.numbers_of(kind) for page in pages)) for kind in ("request", "step"))
    wanted = Wanted(requests, steps, periods or [worst])
    used_bytes = len(_document(f"Run {title}", body, held).encode()) + _OUTLINE_MARGIN_BYTES
    holding = hold(layout.packer, wanted, _MOST_BYTES - used_bytes)
    held |= {"outline": outline | {"holds": holding.words}, "pack": holding.pack}
    _save(_document(f"Run {title}", body, held), path)


def write_page(page: Page, title: str, path: Path) -> None:
    _save(_document(title, Markup(page.content()["html"]), {"specs": page.specs}), path)


def _contents(pages: dict[str, Page]) -> dict[str, dict[str, Any]]:
    return {name: page.content() for name, page in pages.items()}


def _document(title: str, body: Markup, held: dict[str, Any]) -> str:
    return Markup(_DOCUMENT).format(
        title=title,
        style=Markup(read_assets(*STYLES, "report/report.css")),
        body=body,
        held=Markup(json.dumps(held, separators=(",", ":")).replace("<", "\\u003c")),
        vega=Markup(vega_script().replace("</script", "<\\/script")),
        script=Markup(read_assets(*SCRIPTS, "report/report.js")),
    )


def _save(document: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(document, encoding="utf-8")
    except OSError as error:
        raise TracekitError(f"cannot write the report {path}: {error.strerror}") from error
