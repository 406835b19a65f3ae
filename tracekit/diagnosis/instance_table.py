"""A diagnosis's row for each instance."""

from typing import Any

from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection, rows

_INSTANCES = """
    WITH
        served AS (
            SELECT
                instance,
                count(*) AS requests,
                count(*) FILTER (status != 'ok') AS not_ok,
                min(start_ns) AS start_ns,
                max(end_ns) AS end_ns,
                _percentiles(ttft_ns / 1e6) AS ttft_ms,
                _percentiles(tpot_ns / 1e6) AS tpot_ms,
                sum(cached_tokens) / nullif(sum(input_tokens), 0) AS cache_hit_share,
                if($1, count(*) FILTER (violates), NULL) AS missed
            FROM requests JOIN _overshoots USING (request_no) GROUP BY instance
        ),
        -- Peers are compared at their best, so a slow spell within the selection comes on top.
        spells AS (
            SELECT instance, sum(busy_ns) / nullif(sum(busy_ns - slow_period_ns), 0) AS slowdown FROM _met_costs
            GROUP BY instance
        ),
        costs AS (
            SELECT instance, cause, sum(ns)::BIGINT AS ns FROM _placed_charges WHERE list_contains($2::VARCHAR[], cause)
            GROUP BY ALL
        ),
        losses AS (
            SELECT instance, sum(ns)::BIGINT AS cost_ns, arg_max(cause, (ns, cause)) AS cause FROM costs
            GROUP BY instance
        )
    SELECT
        instance, name, version, coalesce(requests, 0) AS requests, served.* EXCLUDE (instance, requests),
        if(is_slow OR may_be_unlike OR NOT is_lower_bound, coalesce(decode_ratio, prompt_ratio), NULL)
            * coalesce(slowdown, 1) AS pace,
        coalesce(is_lower_bound AND pace IS NOT NULL, false) AS pace_is_lower_bound,
        coalesce(cost_ns, 0) AS cost_ns, cause
    FROM _selected_instances JOIN _instance_names USING (instance) LEFT JOIN _peer_groups USING (instance)
    LEFT JOIN served USING (instance) LEFT JOIN losses USING (instance) LEFT JOIN _peer_paces USING (instance)
    LEFT JOIN spells USING (instance)
    ORDER BY coalesce(cost_ns, 0) DESC, name
"""


def instance_table(db: Connection, targets: Targets, causes: list[str]) -> list[dict[str, Any]]:
    """The one that lost most to those causes first. docs/fleet.md describes the columns."""
    return rows(db, _INSTANCES, bool(targets.given), causes)
