"""Step 1: one request's waterfall, its ledger and its story."""

import pandas as pd

from tracekit.diagnosis.checks.one_request import worst_request_query
from tracekit.diagnosis.story import tell
from tracekit.present.charts import requests as charts
from tracekit.present.numbers import duration, percent
from tracekit.present.sentences import word_each
from tracekit.present.views.markup import bullets, element, phase_label, table
from tracekit.present.views.page import Context
from tracekit.present.views.step import step_slot
from tracekit.store.database import row, value

_BINS = 180


def shown_request_no(context: Context) -> int | None:
    """The picked request, or else the worst served of those in the selection."""
    if context.scope.selection.request_no is not None:
        return context.scope.selection.request_no
    worst: int | None = value(context.db, context.scope.narrow(worst_request_query("chosen")))
    return worst


def waterfall(context: Context) -> None:
    page, request_no = context.page, shown_request_no(context)
    if request_no is None:
        page.say_empty("No request was open in the selection.")
        return
    request = row(context.db, "FROM _requests WHERE request_no = ?", request_no)
    page.add(element("h4", f"Request {request['request_id']}"))
    start_ns, bin_ns = request["start_ns"], request["e2e_ns"] // _BINS + 1
    # Pieces too thin to see are merged, lane by lane, into one of their total length.
    segments = context.query(f"""
        SELECT
            phase,
            (min(start_ns) - {start_ns}) / 1e6 AS start_ms,
            sum(end_ns - start_ns) / 1e6 AS ms,
            start_ms + ms AS end_ms,
            count(*) AS pieces,
            bool_or(is_estimate) AS is_estimate,
            'step:' || arg_max(step_no, end_ns - start_ns) AS action
        FROM waterfall({request_no})
        GROUP BY phase, (start_ns - {start_ns}) // {bin_ns}, if(end_ns - start_ns > {bin_ns}, start_ns, 0)
        HAVING phase != 'host' OR sum(end_ns - start_ns) > {bin_ns // 20}
        ORDER BY start_ms
    """)
    gaps = context.query(f"""
        WITH
            gaps AS (FROM tokens WHERE request_no = {request_no} AND gap_ns IS NOT NULL),
            worst AS (
                FROM gaps QUALIFY row_number() OVER (
                    PARTITION BY (time_ns - {start_ns}) // {bin_ns} ORDER BY gap_ns DESC
                ) = 1
            )
        SELECT
            token_no,
            (time_ns - gap_ns - {start_ns}) / 1e6 AS start_ms,
            (time_ns - {start_ns}) / 1e6 AS end_ms,
            gap_ns / 1e6 AS gap_ms,
            'gap before token ' || token_no AS label,
            'step:' || coalesce(arg_max(piece.step_no, end_ns - start_ns), any_value(worst.step_no)) AS action
        FROM worst LEFT JOIN waterfall({request_no}) AS piece ON start_ns >= time_ns - gap_ns AND start_ns < time_ns
        GROUP BY token_no, time_ns, gap_ns ORDER BY token_no
    """)
    moments = [(request["ttft_ns"], "first token", False), (request["e2e_ns"], f"end ({request['status']})", True)]
    milestones = pd.DataFrame(
        [(ns / 1e6, label, is_last) for ns, label, is_last in moments if ns is not None],
        columns=["at_ms", "label", "is_last"],
    )
    if segments.empty:
        page.say_empty("It took no time at all.")
    else:
        page.draw(charts.waterfall(segments, gaps, milestones))
    step_slot(context)
    ledger = context.query(f"""
        SELECT phase, sum(ns)::BIGINT AS ns, bool_or(is_estimate) AS is_estimate
        FROM ledger WHERE request_no = {request_no} GROUP BY phase ORDER BY 2 DESC
    """)
    body = (
        (phase_label(phase), "~" * is_estimate + duration(ns), percent(ns / request["e2e_ns"]))
        for phase, ns, is_estimate in ledger.itertuples(index=False)
    )
    story = bullets(word_each(tell(context.db, request_no)))
    page.add(element("div", table(["phase", "time", "share"], body), story, css_class="tk-columns"))
