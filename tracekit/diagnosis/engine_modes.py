"""What speculation, a pipeline or a KV connector keeps a trace from telling, although it has every step."""

from collections.abc import Iterator

from tracekit.diagnosis.facts import Fact
from tracekit.model.instances import Kind
from tracekit.store.database import Connection, row

_MODES = """
    WITH own AS (FROM _selected WHERE list_contains($1, instance))
    SELECT
        (SELECT sum(extra_tokens) / sum(num_tokens + extra_tokens) FROM _token_runs SEMI JOIN own USING (request_no))
            AS drafted_share,
        (SELECT max(pipeline_stages) FROM _step_fits WHERE list_contains($1, instance)) AS stages,
        (SELECT sum(remote_tokens) / nullif(sum(input_tokens), 0) FROM own) AS remote_share
"""


def cannot_tell(db: Connection, kind: Kind) -> Iterator[Fact]:
    seen = row(db, _MODES, kind.instances)
    if seen["drafted_share"]:
        yield Fact(
            "From ITL, how long streams waited: {drafted_share} of tokens were accepted drafts, which come with the "
            "token before, at a gap of 0. Read the burst gap, which is what a client times, or TPOT.",
            **seen,
        )
    if (seen["stages"] or 1) > 1:
        yield Fact(
            "Whether a stage, a period or a batch size was slow: steps overlap in a pipeline of {stages} stages, "
            "which are not recorded. Prefill and interference are estimated as if the stages were equal.",
            **seen,
        )
    if seen["remote_share"]:
        yield Fact(
            "What it took to compute or store the KV that a connector supplied. That is {remote_share} of prompt "
            "tokens, which count neither as cache hits nor as prefill.",
            **seen,
        )
