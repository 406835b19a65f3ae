"""Whether the time was lost inside the engine at all."""

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.client_view import buffering
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.diagnosis.problems import outside_failures
from tracekit.store.database import row


def check(inquiry: Inquiry) -> Answer:
    if inquiry.is_client_only:
        return _from_the_client(inquiry)
    seen = row(
        inquiry.db,
        """
        SELECT
            count(ttft_ns) AS joined, median(ttft_ns) AS ttft_ns, median(network_ttft_ns) AS network_ns,
            coalesce(median(network_ttft_ns / nullif(ttft_ns, 0)), 0) AS network_share,
            coalesce(median(send_delay_ns), 0) AS send_delay_ns
        FROM clients WHERE network_ttft_ns IS NOT NULL
        """,
    )
    failures = outside_failures(inquiry.db)
    if failures and not seen["joined"]:
        return Answer("found", failures)
    if not seen["joined"]:
        return Answer("cannot_tell", Fact("No client span has a first token, so only the engine's side is known."))
    summary = Fact(
        "Clients' median TTFT is {ttft_ns}. Between client and engine, the first token took a median {network_ns} "
        "({network_share}); sending was {send_delay_ns} late.",
        **seen,
    )
    return Answer("found" if failures or "outside_engine" in inquiry.causes else "clear", paragraph(failures, summary))


def _from_the_client(inquiry: Inquiry) -> Answer:
    if buffered := buffering(inquiry.db):
        return Answer("found", buffered)
    seen = row(
        inquiry.db,
        """
        SELECT
            median(send_delay_ns) AS send_delay_ns, max(send_delay_ns) AS most_delay_ns,
            median(CASE WHEN queued_ns IS NOT NULL THEN queued_ns - sent_ns + buffered_ns END) AS outside_ns
        FROM _client_requests SEMI JOIN requests USING (request_no)
        """,
    )
    template = "Sending was a median {send_delay_ns} late."
    if not seen["most_delay_ns"]:
        template = "No delay in sending is recorded."
    if seen["outside_ns"] is not None:
        template += " The server's own timings leave a median {outside_ns} of TTFT for the network and its frontend."
    return Answer("found" if "outside_engine" in inquiry.causes else "cannot_tell", Fact(template, **seen))
