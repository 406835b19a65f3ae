"""Step 1: one request's waterfall, and what shared a step with it."""

import pandas as pd

from tracekit.charts import requests as charts
from tracekit.database import row, rows, value
from tracekit.diagnosis.checks import worst_request_query
from tracekit.diagnosis.story import tell
from tracekit.views.markup import bullets, element, phase_label, request_link, table
from tracekit.views.page import Context
from tracekit.wording import count, duration, percent

_BINS = 180
_MAX_MEMBERS = 12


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
    page.add(element("div", css_class="tk-step-slot"))
    step(context)
    ledger = context.query(f"""
        SELECT phase, sum(ns)::BIGINT AS ns, bool_or(is_estimate) AS is_estimate
        FROM ledger WHERE request_no = {request_no} GROUP BY phase ORDER BY 2 DESC
    """)
    body = (
        (phase_label(phase), "~" * is_estimate + duration(ns), percent(ns / request["e2e_ns"]))
        for phase, ns, is_estimate in ledger.itertuples(index=False)
    )
    story = bullets(tell(context.db, request_no))
    page.add(element("div", table(["phase", "time", "share"], body), story, css_class="tk-columns"))


def step(context: Context) -> None:
    """The members of the picked step, those with prompts first."""
    step_no = context.scope.selection.step_no
    if step_no is None:
        return
    facts = row(context.db, "FROM _steps JOIN _instances USING (instance) WHERE step_no = ?", step_no)
    members = rows(
        context.db,
        """
        SELECT member.*, request_id, share_ns
        FROM _members AS member
        LEFT JOIN (SELECT key, share_ns FROM _prompt_shares WHERE step_no = $1) USING (key)
        LEFT JOIN _requests USING (request_no)
        WHERE step_no = $1 ORDER BY share_ns DESC NULLS LAST, member.key
        """,
        step_no,
    )
    context.page.queries.append(f"FROM members LEFT JOIN requests USING (request_no) WHERE step_no = {step_no}")
    about = "~" * facts["is_estimate"]
    body = (
        (
            "not in the trace" if m["request_no"] is None else request_link(m["request_no"], m["request_id"]),
            phase_label(m["kind"]),
            f"{m['new_tokens']:,}",
            f"{m['context_tokens']:,}",
            "" if m["share_ns"] is None else about + duration(m["share_ns"]),
        )
        for m in members[:_MAX_MEMBERS]
    )
    paused_ns = facts["end_ns"] - facts["start_ns"] - facts["busy_ns"]
    summary = (
        f" took {duration(facts['busy_ns'])}{f', and was paused for {duration(paused_ns)}' if paused_ns else ''}: "
        f"{count(facts['prompt_tokens'], 'prompt token')} and {count(facts['decode_seqs'], 'decode')}"
        f"{f' under a token budget of {budget:,}' if (budget := facts['token_budget']) else ''}."
    )
    hidden = len(members) - _MAX_MEMBERS
    context.page.add(
        element(
            "div",
            element("div", element("b", f"Step {facts['step_id']}"), summary),
            table(["request", "work", "new tokens", "context", "its share"], body, left=(0, 1)),
            element("div", f"And {hidden:,} more." if hidden > 0 else ""),
            css_class="tk-card tk-step",
        )
    )
