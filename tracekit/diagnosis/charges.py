"""Charges each nanosecond that the selected requests waited to the one cause that claims it."""

from collections.abc import Sequence

from tracekit.diagnosis.cause import Cause, Takeover
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection, quote, run_script, value


def charge(db: Connection, causes: Sequence[Cause], targets: Targets) -> None:
    """Into the tables of charges.sql and harms.sql. What no cause claims is the last one's."""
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
    for cause in causes:
        for takeover in cause.takes_over:
            if value(db, f"SELECT EXISTS ({takeover.when})"):
                _take_over(db, cause.name, takeover)
    for script in ("harms", "case"):
        run_script(db, __package__, script)


def _take_over(db: Connection, cause: str, takeover: Takeover) -> None:
    delays = ", ".join(map(quote, takeover.delays))
    db.execute(f"""
        CREATE OR REPLACE TEMP VIEW _symptoms AS
        SELECT rowid AS charge_no, * FROM _charges
        WHERE NOT is_symptom AND cause != {quote(cause)} AND delay IN ({delays});

        CREATE OR REPLACE TEMP TABLE _taken AS
        SELECT charge_no, request_no, stage, delay, reason, floor(ns * least(share, 1))::BIGINT AS taken_ns
        FROM _symptoms JOIN ({takeover.shares}) USING (request_no, delay) WHERE share > 0 AND taken_ns > 0;

        UPDATE _charges SET ns = ns - taken_ns FROM _taken WHERE _charges.rowid = charge_no;
        DELETE FROM _charges WHERE ns = 0;
        INSERT INTO _charges BY NAME
        SELECT request_no, stage, delay, reason, taken_ns AS ns, {quote(cause)} AS cause, true AS is_symptom
        FROM _taken;
    """)
