"""Requests in the order that a user asks for, one by one or grouped by a label."""

from typing import Any, NamedTuple

from tracekit.analysis.selecting import INSTANCE, require_label
from tracekit.errors import TracekitError
from tracekit.model.phases import PHASES
from tracekit.store.database import Connection, rows


class Order(NamedTuple):
    column: str
    """Of `_requests_with_phases`."""
    title: str
    """As in "slowest first"."""
    of_group: str = "quantile_cont({}, 0.99)"
    direction: str = "DESC"


ORDERS = {
    "total": Order("e2e_ns", "slowest"),
    # One that got no token waited for it for as long as it lasted.
    "ttft": Order("coalesce(ttft_ns, if(output_tokens = 0, e2e_ns, NULL))", "highest TTFT"),
    "tpot": Order("tpot_ns", "highest TPOT"),
    "worst_gap": Order("worst_gap_ns", "worst gap"),
    "arrival": Order("start_ns", "earliest", "min({})", "ASC"),
    "input": Order("input_tokens", "longest prompt", "sum({})"),
    "output": Order("output_tokens", "longest output", "sum({})"),
    **{str(phase): Order(f"{phase}_ns", f"most time in {phase}", "sum({})") for phase in PHASES},
}
_ALIASES = {"e2e": "total", "gap": "worst_gap", "itl": "worst_gap", "start": "arrival", "in": "input", "out": "output"}


def order_name(word: str) -> str:
    """A column's heading or its name in the JSON will do too."""
    name = word.lower().replace("-", "_").replace(" ", "_")
    name = name.removesuffix("_ns").removesuffix("_ms").removesuffix("_tokens")
    if (name := _ALIASES.get(name, name)) not in ORDERS:
        raise TracekitError(f"cannot sort by {word!r}; choose from {', '.join(ORDERS)}")
    return name


def request_reports(db: Connection, sort: str) -> list[dict[str, Any]]:
    order = ORDERS[sort]
    query = f"""
        SELECT report.* FROM _request_reports AS report
        JOIN (SELECT request_no, {order.column} AS rank FROM _requests_with_phases) USING (request_no)
        ORDER BY rank {order.direction} NULLS LAST, request_no
    """
    return rows(db, query)


def groups(db: Connection, label: str, sort: str | None = None) -> list[dict[str, Any]]:
    """The largest first, unless sorted. The requests that lack the label are a group whose value is None."""
    require_label(db, label)
    order = ORDERS[sort] if sort else Order("*", "", "count({})")
    query = f"""
        SELECT
            if($1 = '{INSTANCE}', instance, label.value) AS value,
            count(*) AS requests,
            count(*) FILTER (status != 'ok') AS not_ok,
            sum(request.input_tokens)::BIGINT AS input_tokens,
            sum(request.output_tokens)::BIGINT AS output_tokens,
            _percentiles(ttft_ns / 1e6) AS ttft_ms,
            _percentiles(tpot_ns / 1e6) AS tpot_ms,
            _percentiles(worst_gap_ns / 1e6) AS worst_gap_ms,
            _percentiles(if(status = 'ok', e2e_ns / 1e6, NULL)) AS e2e_ms
        FROM _requests_with_phases AS request
        LEFT JOIN (SELECT request_no, value FROM labels WHERE attribute = $1) AS label USING (request_no)
        GROUP BY 1
        ORDER BY {order.of_group.format(order.column)} {order.direction} NULLS LAST, 1 NULLS LAST
    """
    return rows(db, query, label)


def flattened(group: dict[str, Any]) -> dict[str, Any]:
    """With a column for each percentile, as in `ttft_p99_ms`."""
    latencies = {
        f"{name.removesuffix('_ms')}_{p}_ms": figures and figures[p]
        for name, figures in group.items()
        if name.endswith("_ms")
        for p in ("p50", "p90", "p99")
    }
    return {name: item for name, item in group.items() if not name.endswith("_ms")} | latencies
