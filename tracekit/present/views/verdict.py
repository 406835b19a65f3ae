"""The top of the walk: the verdict, the findings, and the strip for picking a time window."""

from tracekit.present.charts import timeline
from tracekit.present.views.answer import show_answer
from tracekit.present.views.markup import request_link
from tracekit.present.views.page import Context
from tracekit.store.database import value

_OVERVIEW_BINS = 240


def verdict(context: Context) -> None:
    show_answer(context.page, context.diagnosis, lambda culprit: request_link(_request_no(context, culprit), culprit))


def overview(context: Context) -> None:
    scope = context.scope
    peaks = context.query(f"""
        SELECT
            'TTFT, at arrival' AS kind,
            {scope.seconds("arg_max(start_ns, ttft_ns)")} AS at_s, max(ttft_ns) / 1e6 AS ms
        FROM requests WHERE ttft_ns IS NOT NULL GROUP BY {scope.bin("start_ns", _OVERVIEW_BINS)}
        UNION ALL
        SELECT 'gap between tokens', {scope.seconds("arg_max(time_ns - gap_ns // 2, gap_ns)")}, max(gap_ns) / 1e6
        FROM _gaps GROUP BY {scope.bin("time_ns", _OVERVIEW_BINS)}
    """)
    if peaks.empty:
        context.page.say_empty("No token times are in this trace, so there is no timeline to pick from.")
    else:
        context.page.draw(timeline.overview(peaks, scope.domain_s))


def _request_no(context: Context, request_id: str) -> int:
    """Of several with this id, the one most to blame."""
    query = """
        SELECT request_no FROM _requests LEFT JOIN _harm('_selected', 0, 9223372036854775807) USING (request_no)
        WHERE request_id = ? ORDER BY interference_ns DESC NULLS LAST, request_no LIMIT 1
    """
    namesakes = value(context.db, "SELECT list(request_no) FROM _requests WHERE request_id = ?", request_id)
    return int(namesakes[0] if len(namesakes) == 1 else value(context.db, query, request_id))
