"""Whether the instances' clocks agree. If not, rates across them are wrong, though each one's own is right."""

from tracekit.diagnosis.facts import Fact
from tracekit.store.database import Connection, row, rows, value

_TOLERANCE_NS = 10**9
_HALF_HOUR_NS = 1800 * 10**9
_LONG_GAP_NS = 60 * 10**9

# A server's span lies inside its client's, which bounds how far ahead of the client's clock its own can be.
_BOUNDS_FROM_CLIENTS = """
    WITH bounds AS (
        SELECT
            client.resource_id, instance,
            median(request.end_ns - client.end_ns) AS least_ns, median(request.start_ns - client.start_ns) AS most_ns
        FROM _client_matches AS client
        JOIN _selected AS request ON served_trace_id = request.trace_id AND served_span_id = request.span_id
        WHERE request.status = 'ok' AND _client_status(client.attributes, status_code) = 'ok'
        GROUP BY ALL
    )
    SELECT ahead.instance AS later, behind.instance AS earlier, ahead.least_ns - behind.most_ns AS lead_ns
    FROM bounds AS ahead JOIN bounds AS behind USING (resource_id)
    WHERE ahead.instance != behind.instance
    ORDER BY lead_ns DESC LIMIT 1
"""
# The instance whose requests begin longest after all earlier ones' have ended. Processes of one id share a clock.
_WIDEST_GAP = """
    WITH extents AS (
        SELECT coalesce(given_id, instance) AS id, min(start_ns) AS start_ns, max(end_ns) AS end_ns
        FROM _selected LEFT JOIN (SELECT DISTINCT instance, given_id FROM _processes) USING (instance) GROUP BY ALL
    )
    SELECT
        id AS later,
        arg_max(id, end_ns) OVER before AS earlier,
        start_ns - max(end_ns) OVER before AS gap_ns,
        start_ns - arg_max(start_ns, end_ns) OVER before AS lead_ns,
        greatest(end_ns - start_ns, arg_max(end_ns - start_ns, end_ns) OVER before) AS length_ns
    FROM extents
    WINDOW before AS (ORDER BY start_ns, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ORDER BY gap_ns DESC NULLS LAST LIMIT 1
"""
_RATE_IF_TOGETHER = """
    SELECT sum(tokens) * 1e9 / nullif(max(ns), 0) AS rate
    FROM (SELECT sum(output_tokens) AS tokens, max(end_ns) - min(start_ns) AS ns FROM _selected GROUP BY instance)
"""


def problems(db: Connection) -> list[Fact]:
    if not _has_several(db):
        return []
    if (skew := _skew_seen_by_clients(db)) and skew["lead_ns"] > _TOLERANCE_NS:
        template = (
            "Clocks disagree: by their clients' spans, that of {later} is at least {lead_ns} ahead of that of "
            "{earlier}. Rates across instances may be too low; read each with --instance."
        )
        return [Fact(template, **skew)]
    if skew is None and (gap := _gap(db)) and _is_like_a_time_zone(gap):
        hours = round(gap["lead_ns"] / _HALF_HOUR_NS) / 2
        return [Fact("Clocks seem to disagree by {hours:g} h: {gap}", hours=hours, gap=_describe(db, gap))]
    return []


def cannot_tell(db: Connection) -> list[Fact]:
    if _has_several(db) and _skew_seen_by_clients(db) is None and (gap := _gap(db)) and not _is_like_a_time_zone(gap):
        return [Fact("Whether the instances ran in turn, or their clocks disagree: {gap}", gap=_describe(db, gap))]
    return []


def _has_several(db: Connection) -> bool:
    return bool(value(db, "SELECT count(*) > 1 FROM _selected_instances"))


def _skew_seen_by_clients(db: Connection) -> dict[str, int] | None:
    return next(iter(rows(db, _BOUNDS_FROM_CLIENTS)), None)


def _gap(db: Connection) -> dict[str, int] | None:
    return next((found for found in rows(db, _WIDEST_GAP) if (found["gap_ns"] or 0) > _LONG_GAP_NS), None)


def _is_like_a_time_zone(gap: dict[str, int]) -> bool:
    """Moved by whole half hours, the two would have begun together."""
    half_hours = round(gap["lead_ns"] / _HALF_HOUR_NS)
    error_ns = abs(gap["lead_ns"] - half_hours * _HALF_HOUR_NS)
    return 1 <= half_hours <= 52 and error_ns < min(gap["length_ns"], _LONG_GAP_NS)


def _describe(db: Connection, gap: dict[str, int]) -> Fact:
    rate = row(db, _RATE_IF_TOGETHER)["rate"]
    together = " If all ran at once, they made about {rate:,.0f} output tokens/s together." if rate else ""
    return Fact("the requests of {later} begin {gap_ns} after those of {earlier} end." + together, **gap, rate=rate)
