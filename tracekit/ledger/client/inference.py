"""Hands what each client saw to slots.py and stalls.py, and keeps what they find in the tables of pace.sql."""

import json
from collections.abc import Sequence

import numpy as np

from tracekit.ledger.client.sightings import Sightings
from tracekit.ledger.client.slots import find_slot_limit
from tracekit.ledger.client.stalls import Freeze, find_stalls
from tracekit.model.step_cost import Floats
from tracekit.store.database import Connection, value

_CLIENTS = """
    SELECT instance, typical_step_ns FROM _client_requests JOIN _typical_steps USING (instance)
    WHERE typical_step_ns > 0 AND first_token_ns IS NOT NULL
    GROUP BY ALL HAVING NOT bool_or(sending = 'unknown')
"""
# Behind a buffer, the server's own timings still say when a token was made.
_SIGHTINGS = """
    WITH seconds AS (SELECT request_no, min(time_ns) AS second_ns FROM _timed_tokens WHERE gap_ns > 0 GROUP BY ALL)
    SELECT
        request_no,
        sent_ns - origin_ns,
        coalesce(scheduled_ns, first_token_ns - buffered_ns) - origin_ns,
        first_token_ns - buffered_ns - origin_ns AS first_ns,
        second_ns - origin_ns,
        if(status = 'ok', coalesce(last_token_ns, end_ns), end_ns) - origin_ns,
        input_tokens - coalesce(cached_tokens, 0),
        input_tokens + output_tokens
    FROM _client_requests LEFT JOIN seconds USING (request_no), _origin
    WHERE instance = ? AND first_token_ns IS NOT NULL ORDER BY first_ns, request_no
"""
_FREEZES = """
    SELECT
        long.request_no, long.time_ns - long.gap_ns - origin_ns, long.time_ns - origin_ns,
        coalesce(later.time_ns, long.time_ns) - origin_ns
    FROM _client_freezes AS long
    ASOF LEFT JOIN _timed_tokens AS later ON later.request_no = long.request_no AND later.time_ns > long.time_ns
    CROSS JOIN _origin
    WHERE instance = ? AND has_token ORDER BY 1, 2
"""
_CHANCE = """
    WITH own AS (FROM _client_requests WHERE instance = $1)
    SELECT coalesce(avg((first_token_ns >= time_ns - $2::BIGINT // 2 IS TRUE)::INT), 1)
    FROM (FROM _timed_tokens SEMI JOIN own USING (request_no) WHERE gap_ns > 0)
    ASOF LEFT JOIN (SELECT first_token_ns FROM own) ON first_token_ns <= time_ns + $2::BIGINT // 2
"""


def infer_from_clients(db: Connection) -> None:
    origin_ns = value(db, "FROM _origin")
    for instance, step_ns in db.execute(_CLIENTS).fetchall():
        seen = Sightings(*_columns(db, _SIGHTINGS, instance))
        if limit := find_slot_limit(seen, step_ns):
            facts = [instance, limit.slots, limit.full_share, limit.strays, limit.needed_share, limit.is_passing]
            db.execute("INSERT INTO _client_limits VALUES (?, ?, ?, ?, ?, ?)", facts)
            held = np.flatnonzero(limit.freed_ns > seen.sent_ns)
            _insert(db, "_client_handovers", [(seen.request_nos[n], origin_ns + int(limit.freed_ns[n])) for n in held])
        if freezes := list(map(Freeze._make, np.column_stack(_columns(db, _FREEZES, instance)).tolist())):
            stalls = find_stalls(seen, freezes, step_ns, value(db, _CHANCE, instance, step_ns))
            parts = [
                (freeze.request_no, origin_ns + int(freeze.end_ns), seen.request_nos[culprit], ns)
                for freeze, culprit, ns in stalls
                if ns >= 1
            ]
            _insert(db, "_client_stall_parts", parts)


def _columns(db: Connection, query: str, instance: str) -> list[Floats]:
    columns = db.execute(query, [instance]).fetchnumpy().values()
    return [np.ma.asarray(column, np.float64).filled(np.nan) for column in columns]


def _insert(db: Connection, table: str, found: Sequence[tuple[float, ...]]) -> None:
    if columns := [json.dumps(list(map(int, column))) for column in zip(*found, strict=True)]:
        db.execute(f"INSERT INTO {table} SELECT {', '.join(['unnest(?::VARCHAR::BIGINT[])'] * len(columns))}", columns)
