"""Whether the time was lost inside the engine at all."""

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.diagnosis.problems import outside_failures
from tracekit.store.database import row

# A stream is buffered if its tokens all arrive in this share of the time that it took.
_BUFFERED_SHARE, _MIN_BUFFERED_TOKENS = 0.002, 4
_MOST_STREAMS = 0.5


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
    seen = row(
        inquiry.db,
        """
        SELECT
            median(send_delay_ns) AS send_delay_ns,
            avg((last_token_ns - first_token_ns < ? * e2e_ns)::INT) FILTER (seen_tokens >= ?) AS buffered_share
        FROM _selected
        """,
        _BUFFERED_SHARE,
        _MIN_BUFFERED_TOKENS,
    )
    if (seen["buffered_share"] or 0) >= _MOST_STREAMS:
        template = (
            "In {buffered_share} of streams all tokens arrived at once, as behind a buffering proxy. TTFT and gaps "
            "then describe the buffer, not the engine."
        )
        return Answer("found", Fact(template, **seen))
    summary = Fact("Sending was a median {send_delay_ns} late.", **seen)
    return Answer("found" if "outside_engine" in inquiry.causes else "cannot_tell", summary)
