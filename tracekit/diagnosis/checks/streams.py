"""Step 4: whether tokens came unevenly, and whether prompts were behind it."""

from tracekit.diagnosis.checks.inquiry import NOTABLE_STEPS, UNSEEN_COMPANY, Inquiry
from tracekit.diagnosis.facts import Answer, Fact, Outcome, paragraph
from tracekit.model.instances import has_unseen_company
from tracekit.store.database import Connection, row, rows, value

_OF_STREAMS = frozenset({"prefill_interference", "small_token_budget", "slow_decode"})


def check(inquiry: Inquiry) -> Answer:
    return inquiry.by_method(steps=_from_steps, overlap=_from_overlaps, client=_from_the_client)


def _from_steps(inquiry: Inquiry) -> Answer:
    db = inquiry.db
    worst = rows(
        db,
        """
        SELECT gap.gap_ns, prompt_tokens, busy_ns, (SELECT max(token_budget) FROM instances) AS token_budget
        FROM _gaps AS gap JOIN _steps USING (step_no) WHERE method = 'steps' AND gap.gap_ns > 0
        ORDER BY gap.gap_ns DESC, step_no LIMIT 1
        """,
    )
    if not worst:
        return Answer("cannot_tell", Fact("The trace holds no gap between two tokens."))
    kinds = rows(
        db,
        """
        WITH gaps AS (
            SELECT prompt_tokens > 0 AS part, gap.gap_ns, number FROM _gaps AS gap JOIN _steps USING (step_no)
            WHERE method = 'steps' AND gap.gap_ns > 0  -- Not those within a burst of accepted drafts.
        )
        FROM _gap_percentiles('gaps')
        JOIN (SELECT part, sum(number) / sum(sum(number)) OVER () AS share FROM gaps GROUP BY part) USING (part)
        ORDER BY part
        """,
    )
    medians = [
        Fact("{p50_ns} with one ({share} of gaps)" if kind["part"] else "{p50_ns} without a prompt in the step", **kind)
        for kind in kinds
    ]
    budget = " under a budget of {token_budget:,}." if worst[0]["token_budget"] else "."
    template = (
        "The median gap is {medians}. The worst, {gap_ns}, ended in a step of {busy_ns} with "
        "{prompt_tokens:prompt token}"
    )
    summary = paragraph(Fact(template + budget, medians=medians, **worst[0]), _lost_to_prompts(db, "steps"))
    found = inquiry.causes & (_OF_STREAMS | {"host_stall", "kv_transfer"})
    if not value(db, "SELECT EXISTS (FROM ledger WHERE phase = 'interference')"):  # As with separate pools.
        found -= {"prefill_interference", "small_token_budget"}
    if worst[0]["gap_ns"] > 2 * NOTABLE_STEPS * (kinds[0]["p50_ns"] or kinds[-1]["p50_ns"]):
        found |= inquiry.causes & {"kv_pressure"}
    return _pointing_at(found, summary, "clear")


def _from_overlaps(inquiry: Inquiry) -> Answer:
    db = inquiry.db
    seen = row(
        db,
        """
        FROM (SELECT median(gap_ns) AS gap_ns, max(gap_ns) AS worst_ns FROM _gaps WHERE method = 'overlap'),
            (SELECT median(tpot_ns) AS mean_ns, max(tpot_ns) AS worst_mean_ns FROM _selected WHERE method = 'overlap')
        """,
    )
    has_gaps = seen["gap_ns"] is not None
    if not has_gaps and seen["mean_ns"] is None:
        return Answer("cannot_tell", Fact("No request is known to have had two tokens."))
    template = (
        "Single gaps are not recorded. A request's mean gap is {mean_ns} in the median, and {worst_mean_ns} at worst."
    )
    gaps = Fact("The median gap is {gap_ns} and the worst {worst_ns}." if has_gaps else template, **seen)
    if has_unseen_company(db):
        return _pointing_at(inquiry.causes & _OF_STREAMS, paragraph(gaps, UNSEEN_COMPANY.summary), "cannot_tell")
    lost = _lost_to_prompts(db, "overlap") if value(db, "SELECT count(*) FROM _prompt_windows") else None
    return _pointing_at(inquiry.causes & _OF_STREAMS, paragraph(gaps, lost), "clear" if has_gaps else "cannot_tell")


def _from_the_client(inquiry: Inquiry) -> Answer:
    seen = row(
        inquiry.db,
        """
        SELECT
            (SELECT median(gap_ns) FROM _gaps) AS gap_ns,
            (SELECT max(gap_ns) FROM _client_gaps SEMI JOIN requests USING (request_no)) AS worst_ns,
            (SELECT count(*) FILTER (blamed_ns IS NULL) FROM _client_blamed_freezes
             SEMI JOIN requests USING (request_no)) AS freezes,
            (SELECT count(ttft_ns) FROM requests) AS answered
        """,
    )
    template = "No gap between two tokens is recorded." if seen["answered"] else "No token arrived."
    if seen["gap_ns"] is not None:
        template = "The median gap is {gap_ns} and the worst {worst_ns}."
    if found := inquiry.causes & _OF_STREAMS:
        return _pointing_at(found, Fact(template, **seen), "cannot_tell")
    return Answer("found" if seen["freezes"] and "unknown" in inquiry.causes else "cannot_tell", Fact(template, **seen))


def _lost_to_prompts(db: Connection, method: str) -> Fact:
    query = """
        SELECT sum(ns) FILTER (phase = 'interference') / sum(ns) FROM _ledger JOIN _selected USING (request_no)
        WHERE stage = 'stream' AND method = ?
    """
    return Fact("Prompts took about {share} of stream time.", share=value(db, query, method) or 0)


def _pointing_at(causes: frozenset[str], summary: Fact, otherwise: Outcome) -> Answer:
    if not causes:
        return Answer(otherwise, summary)
    return Answer("found", paragraph(summary, Fact("See {causes}.", causes=sorted(causes))))
