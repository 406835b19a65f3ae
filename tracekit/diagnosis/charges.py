"""Charges each nanosecond that the selected requests waited to the one cause that claims it."""

from collections.abc import Sequence

from tracekit.diagnosis.cause import Cause
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection, quote, run_script


def charge(db: Connection, causes: Sequence[Cause], targets: Targets) -> None:
    """Into the tables of charges.sql. What no cause claims is the last one's."""
    for name in ("ttft", "tpot", "itl"):
        target_ms = targets.given.get(name)
        db.execute(f"SET VARIABLE slo_{name}_ns = ?::DOUBLE", [target_ms and target_ms * 1e6])
    claims = [(claim, cause.name) for cause in causes for claim in cause.claims]
    cases = (
        f"WHEN delay = {quote(claim.delay)} AND ({claim.where or 'true'}) THEN {quote(name)}"
        for claim, name in sorted(claims, key=lambda entry: entry[0].where is None)
    )
    db.execute(f"""
        CREATE OR REPLACE TEMP MACRO _claimed(delays) AS TABLE
        SELECT lost.*, CASE {" ".join(cases)} ELSE {quote(causes[-1].name)} END AS cause
        FROM query_table(delays) AS lost JOIN _requests USING (request_no)
    """)
    run_script(db, __package__, "charges")
