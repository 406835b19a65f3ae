"""Which requests a report can open. It holds them all if they fit, and else those that a reader will look for."""

from typing import NamedTuple

from tracekit.diagnosis.facts import Period
from tracekit.present.clock import clock_range
from tracekit.present.numbers import series
from tracekit.present.screen.pack import Packer, as_list, lives
from tracekit.store.database import value

MOST_REQUESTS = 20_000
_MOST_COUNTED = 40_000
"""Of the rest, so many go into the timeline and the figures, without their ids."""
_WORST_SHARE = 0.01
_NEIGHBOUR_STEPS = 20


class Holding(NamedTuple):
    pack: str
    words: str
    """Empty if it holds every request."""


class Wanted(NamedTuple):
    """What can be clicked in the pages, and the times that matter most."""

    request_nos: set[int]
    step_nos: set[int]
    periods: list[Period]


def hold(packer: Packer, wanted: Wanted, most_bytes: int) -> Holding:
    share = 1.0
    while len((holding := _hold(packer, wanted, share)).pack) > most_bytes and share > 1 / MOST_REQUESTS:
        share = min(share, packer.num_requests / MOST_REQUESTS) * 0.9 * most_bytes / len(holding.pack)
    return holding


def _hold(packer: Packer, wanted: Wanted, share: float) -> Holding:
    db, most = packer.db, int(share * MOST_REQUESTS)
    num_worst, is_whole = max(int(_WORST_SHARE * most), 1), packer.num_requests <= most
    steps = f"SEMI JOIN unnest({as_list(wanted.step_nos)}) AS wanted(step_no) USING (step_no)"
    # At an incident's onset, its cause and its first victims are both there.
    distance_ns = f"least({', '.join(f'abs(start_ns - {period.start_ns})' for period in wanted.periods)})"
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE _held AS
        WITH notable AS (
            SELECT unnest({as_list(wanted.request_nos)}) AS request_no
            UNION SELECT request_no FROM _listing WHERE rank <= {num_worst}
            UNION (SELECT request_no FROM _listing ORDER BY stalled_ns + delayed_ns DESC LIMIT {num_worst})
            UNION SELECT arg_max(request_no, share_ns) FROM _shown_shares {steps} GROUP BY step_no
        )
        SELECT *, request_no IN (FROM notable) IS TRUE AS is_notable, {distance_ns} AS distance_ns FROM _listing
        QUALIFY is_notable OR row_number() OVER (
            ORDER BY {"is_selected DESC" if is_whole else "is_notable DESC"}, distance_ns, request_no
        ) <= {most}
    """)
    picks = packer.sample("SELECT request_no FROM _held", int(share * _MOST_COUNTED))
    margin_ns = f"{_NEIGHBOUR_STEPS} * typical_step_ns"
    stays = f"""
        SELECT instance, last_instance, start_ns, end_ns FROM _held
        UNION ALL
        SELECT instance, NULL, start_ns - {margin_ns}, end_ns + {margin_ns}
        FROM _steps JOIN _typical_steps USING (instance) {steps}
    """
    tables = {
        "requests": packer.requests(f"SELECT request_no, weight, is_kept AS is_listed FROM ({picks})"),
        **packer.details("SELECT request_no FROM _held", lives(stays)),
    }
    if is_whole:
        return Holding(packer.encoded(tables), "")
    held = value(db, "SELECT count(*) FROM _held WHERE is_selected")
    kinds = [f"the {num_worst:,} worst served", f"the {num_worst:,} that cost others most", "any that it names"]
    if reach_ns := value(db, f"SELECT min({distance_ns}) - 1 FROM _listing ANTI JOIN _held USING (request_no)"):
        times = series(clock_range(one.start_ns, one.end_ns) for one in _around(packer, wanted.periods, reach_ns))
        kinds.insert(0, f"all that arrived from {times}")
    words = f"This report can open {held:,} of the {packer.num_requests:,} requests: {'; '.join(kinds)}."
    return Holding(packer.encoded(tables), f"{words} For others, make one with --since and --until.")


def _around(packer: Packer, periods: list[Period], reach_ns: int) -> list[Period]:
    first_ns, last_ns = value(packer.db, "SELECT (min(start_ns), max(end_ns)) FROM _listing")
    joined: list[Period] = []
    for at_ns in sorted(period.start_ns for period in periods):
        since_ns = max(at_ns - reach_ns, first_ns)
        if joined and joined[-1].end_ns >= since_ns:
            since_ns = joined.pop().start_ns
        joined.append(Period(since_ns, min(at_ns + reach_ns, last_ns)))
    return joined
