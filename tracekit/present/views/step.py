"""The card that says what one step did, and who was in it."""

from typing import Any

from markupsafe import Markup

from tracekit.present.numbers import count, duration
from tracekit.present.views.markup import element, phase_label, request_link, table
from tracekit.present.views.page import Context
from tracekit.store.database import Connection, row, rows

_MAX_MEMBERS = 12


def step_slot(context: Context) -> None:
    """The card, and a marker that tells the report where to put it."""
    context.page.add(element("div", css_class="tk-step-slot"))
    step_card(context)


def step_card(context: Context) -> None:
    step_no = context.scope.selection.step_no
    if step_no is None:
        return
    step = row(context.db, "FROM _steps JOIN _instances USING (instance) WHERE step_no = ?", step_no)
    members = rows(
        context.db,
        """
        SELECT member.* REPLACE (context_tokens + $1 - first_step_no AS context_tokens), request_id, share_ns
        FROM _stretches AS member
        LEFT JOIN (SELECT key, share_ns FROM _prompt_shares WHERE step_no = $1) USING (key)
        LEFT JOIN _requests USING (request_no)
        WHERE $1 BETWEEN first_step_no AND last_step_no ORDER BY share_ns DESC NULLS LAST, member.key
        """,
        step_no,
    )
    context.page.queries.append(f"FROM members LEFT JOIN requests USING (request_no) WHERE step_no = {step_no}")
    body = (
        (
            "not in the trace" if m["request_no"] is None else request_link(m["request_no"], m["request_id"]),
            phase_label(m["kind"]),
            *("?" if m[name] is None else f"{m[name]:,}" for name in ("new_tokens", "context_tokens")),
            "" if m["share_ns"] is None else "~" * step["is_estimate"] + duration(m["share_ns"]),
        )
        for m in members[:_MAX_MEMBERS]
    )
    num_hidden = len(members) - _MAX_MEMBERS
    context.page.add(
        element(
            "div",
            element("div", element("b", f"Step {step['step_id']}"), *_summary(context.db, step)),
            table(["request", "work", "new tokens", "context", "its share"], body, left=(0, 1)),
            element("div", f"And {num_hidden:,} more." if num_hidden > 0 else ""),
            css_class="tk-card tk-step",
        )
    )


def _summary(db: Connection, step: dict[str, Any]) -> list[str | Markup]:
    budget = f", under a token budget of {step['token_budget']:,}" if step["token_budget"] else ""
    work = f"{count(step['prompt_tokens'], 'prompt token')} and {count(step['decode_seqs'], 'decode')}"
    sentences: list[str | Markup] = [f" took {duration(step['busy_ns'])}: {work}{budget}."]
    if step["num_waiting"]:
        sentences.append(f" It left {count(step['num_waiting'], 'request')} waiting ({step['wait_reason']}).")
    host = row(
        db,
        """
        SELECT sum(length_ns) FILTER (piece = 'pause') AS pause_ns, sum(length_ns) FILTER (piece = 'gap') AS gap_ns
        FROM _timeline WHERE step_no = ?
        """,
        step["step_no"],
    )
    if host["pause_ns"]:
        sentences.append(f" The host paused for {duration(host['pause_ns'])} during it or just after.")
    if (host["gap_ns"] or 0) > step["busy_ns"]:
        sentences.append(f" No step ran for {duration(host['gap_ns'])} after it.")
    evictions = """
        SELECT request_no, request_id FROM _preemptions AS p JOIN _requests USING (request_no)
        WHERE p.instance = ? AND step_id = ? ORDER BY request_no LIMIT ?
    """
    for victim in rows(db, evictions, step["instance"], step["step_id"], _MAX_MEMBERS):
        sentences += [" It preempted ", request_link(victim["request_no"], victim["request_id"]), "."]
    return sentences
