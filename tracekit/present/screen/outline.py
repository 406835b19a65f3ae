"""What the screen's scripts need to know besides the rows: the instances, the words, and the frame to draw in."""

from collections import defaultdict
from typing import Any

from tracekit.diagnosis.story import PHASE_CLAUSES, QUEUE_REASONS
from tracekit.present.charts.frame import time_frame
from tracekit.present.charts.style import PHASE_COLOURS, to_spec
from tracekit.present.fleet import PACE_EXPLAINED
from tracekit.present.results import Diagnosis
from tracekit.present.terms import CAUSE_TERMS, METRIC_TERMS, PHASE_TERMS
from tracekit.present.views.latency import COHORT_METRICS
from tracekit.store.database import Connection, rows, value

_FREEZES = ("prefill_interference", "host_stall", "kv_pressure")
_INSTANCES = """
    SELECT
        instance AS id, if(role IN ('prefill', 'decode'), role, NULL) AS pool, concat_ws(' ', pool, name) AS name,
        method, token_budget,
        typical_step_ns / 1e6 AS step_ms, coalesce(pipeline_stages > 1, false) AS is_pipeline
    FROM _scoped_instances JOIN _instances USING (instance) JOIN _instance_names USING (instance)
    LEFT JOIN _typical_steps USING (instance)
    LEFT JOIN (SELECT instance, pipeline_stages FROM _step_fits) USING (instance)
    ORDER BY 3
"""
# A label is worth a table if requests differ in it.
_TELLING_LABELS = """
    WITH entries AS (
        SELECT attribute, value, true AS is_own FROM _listed_labels WHERE list_contains(?::VARCHAR[], attribute)
        UNION ALL
        SELECT attribute, value, false FROM _instance_labels SEMI JOIN _scoped_instances USING (instance)
        WHERE NOT starts_with(attribute, 'tracekit.schema.')
    )
    SELECT attribute FROM entries GROUP BY attribute
    HAVING count(DISTINCT value) > 1 OR bool_or(is_own) AND count(*) < (SELECT count(*) FROM _listing)
    ORDER BY
        list_position(?::VARCHAR[], attribute), NOT bool_or(is_own), starts_with(attribute, 'gen_ai.request.'),
        count(DISTINCT value) > count(*) / 2, attribute
"""


def vocabulary() -> dict[str, Any]:
    return {
        "frame": to_spec(time_frame()),
        "colours": PHASE_COLOURS,
        "phases": PHASE_TERMS,
        "causes": CAUSE_TERMS,
        "metrics": METRIC_TERMS,
        "phase_clauses": PHASE_CLAUSES,
        "queue_reasons": QUEUE_REASONS,
        "cohort_metrics": list(COHORT_METRICS),
        "pace_explained": f"{PACE_EXPLAINED} It is of the whole run.",
    }


def instances(db: Connection, diagnosis: Diagnosis) -> dict[str, dict[str, Any]]:
    """`rank` is 0 for the one that lost most."""
    labels: defaultdict[str, dict[str, str]] = defaultdict(dict)
    query = "FROM _instance_labels SEMI JOIN _scoped_instances USING (instance)"
    for instance, name, text in db.execute(query).fetchall():
        labels[instance][name] = text
    judged = {
        one["instance"]: {"rank": rank, **{name: one[name] for name in ("version", "pace", "pace_is_lower_bound")}}
        for rank, one in enumerate(diagnosis.instances)
    }
    return {
        one["id"]: {**one, "labels": labels[one["id"]], **judged.get(one["id"], {"rank": len(judged)})}
        for one in rows(db, _INSTANCES)
    }


def labels(db: Connection, diagnosis: Diagnosis, packed_names: list[str]) -> dict[str, Any]:
    """Those that a finding names come first. The first that is a request's own, and no option, says who sent it."""
    named = [group.attribute for one in diagnosis.findings for group in (*one.culprit_groups, *one.victim_groups)]
    telling = [name for (name,) in db.execute(_TELLING_LABELS, [packed_names, named]).fetchall()]
    senders = (name for name in telling if name in packed_names and not name.startswith("gen_ai.request."))
    return {"label_names": packed_names, "group_labels": telling, "sender_label": next(senders, None)}


def first_metric(db: Connection, diagnosis: Diagnosis) -> str:
    """The one that most requests missed, or else that of the stage in which the hurt lost most."""
    gaps = "worst_gap" if diagnosis.metrics["worst_gap_ms"] else "tpot"
    met = diagnosis.targets or {}
    misses = {
        metric: met[name]["violated"]
        for name, metric in (("ttft", "ttft"), ("tpot", "tpot"), ("itl", gaps))
        if name in met
    }
    if any(misses.values()):
        return max(misses, key=misses.__getitem__)
    query = """
        SELECT stage FROM _harms SEMI JOIN (FROM _listing WHERE is_hurt) USING (request_no)
        GROUP BY stage ORDER BY sum(cost_ns) DESC
    """
    if value(db, query) == "stream":
        return gaps if any(one.cause in _FREEZES for one in diagnosis.findings[:1]) else "tpot"
    return "ttft" if diagnosis.metrics["ttft_ms"] else "e2e"
