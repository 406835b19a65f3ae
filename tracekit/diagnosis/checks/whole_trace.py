"""Whether the trace is whole."""

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.store.database import Connection, rows, value


def check(inquiry: Inquiry) -> Answer:
    summary = Fact("No damage shows, though a lost span would not.")
    if problems := inquiry.problems:
        summary = Fact("The trace has {number:problem}: {first}", number=len(problems), first=problems[0])
    elif list(inquiry.instances_by_method) == ["steps"]:
        summary = Fact("No step, span or request is missing.")
    return Answer("found" if problems else "clear", paragraph(summary, *_remarks(inquiry.db)))


def _remarks(db: Connection) -> list[Fact]:
    """On how the trace was read. None of this is damage."""
    query = "SELECT given_id, max(process_no) AS number FROM _processes GROUP BY ALL HAVING number > 1 ORDER BY 1"
    template = "{given_id} is the id of {number} engine processes; the later ones are {given_id}#2 and so on."
    remarks = [Fact(template, **found) for found in rows(db, query)]
    if warm_ups := value(db, "SELECT count(*) FROM _warm_ups"):
        remarks.append(Fact("{number:warm-up request} of the load tool's left out.", number=warm_ups))
    return remarks
