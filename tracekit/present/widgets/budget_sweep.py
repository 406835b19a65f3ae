"""Several runs of one load, by their token budget."""

from collections.abc import Iterable

import pandas as pd

from tracekit.errors import TracekitError
from tracekit.model.instances import is_predicted
from tracekit.present.charts import planning
from tracekit.present.views.page import Page
from tracekit.present.widgets.panel import Panel
from tracekit.store.database import Connection, row

_QUERY = """SELECT
    (SELECT max(token_budget) FROM instances) AS budget,
    max(worst_gap_ns) / 1e6 AS gap_ms,
    arg_max(ttft_ns, input_tokens) / 1e6 AS ttft_ms
FROM requests"""


def build(runs: Iterable[Connection]) -> Panel:
    runs = list(runs)
    curve = pd.DataFrame([row(db, _QUERY) for db in runs], columns=["budget", "gap_ms", "ttft_ms"])
    if curve.empty or curve.budget.isna().any():
        raise TracekitError("this needs at least one trace, and each must record its token budget")
    page, panel = Page(queries=[_QUERY]), Panel()
    page.say(
        "Each point is one run. A smaller budget shortens the stall and lengthens the prompt's wait.",
        css_class="tk-hint",
    )
    page.draw(planning.budget_trade(curve.sort_values("budget"), {}, is_estimate=any(map(is_predicted, runs))))
    panel.show(page)
    return panel
