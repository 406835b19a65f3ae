"""An engine that takes requests and has stopped running steps. Meanwhile, a diagnosis sees only missing spans."""

from collections.abc import Iterator, Mapping

from tracekit.diagnosis.facts import Fact
from tracekit.present.sentences import word
from tracekit.store.database import Connection, rows
from tracekit.transport.watch.state import SECOND_NS, Trouble, bare_id

_LEAST_REQUESTS, _LEAST_NS = 5, 10 * SECOND_NS

# A request that ended well shows that steps ran, even if their spans were lost.
_STRANDED = """
    WITH progress AS (
        SELECT instance, max(end_ns) AS progress_ns
        FROM (
            SELECT instance, end_ns FROM _all_steps
            UNION ALL SELECT instance, end_ns FROM _all_requests WHERE status = 'ok'
        )
        GROUP BY instance
    )
    SELECT
        instance,
        name,
        count(*) AS requests,
        min(start_ns) AS first_arrival_ns,
        max(start_ns) AS last_arrival_ns,
        sum(end_ns - start_ns)::BIGINT AS cost_ns,
        count(*) FILTER (status = 'aborted') AS unanswered
    FROM _picked JOIN _instance_names USING (instance) LEFT JOIN progress USING (instance)
    WHERE key IS NOT NULL AND status IN ('unfinished', 'aborted') AND start_ns >= coalesce(progress_ns, 0)
    GROUP BY instance, name ORDER BY cost_ns DESC
"""
_SUMMARY = "{name} has finished no step for at least {stall_ns}, in which {requests:request} arrived."
_ADVICE = (
    "It may be hung, or compiling. Look at its log, its stack (py-spy dump) and its device (nvidia-smi); "
    "then drain {name} and restart it."
)


def hangs(db: Connection, owners: Mapping[str, str]) -> Iterator[Trouble]:
    """`owners` has each selected instance's replica."""
    for found in rows(db, _STRANDED):
        name, stall_ns = bare_id(found.pop("name")), found["last_arrival_ns"] - found["first_arrival_ns"]
        weight = min(found["requests"] / _LEAST_REQUESTS, stall_ns / _LEAST_NS)
        if weight >= 0.5 and found["instance"] in owners:
            yield Trouble(
                **found,
                cause="unknown",
                replicas=[owners[found["instance"]]],
                instances=[bare_id(found["instance"])],
                instance_names=[name],
                start_ns=found["first_arrival_ns"],
                end_ns=found["last_arrival_ns"],
                missed=0,
                weight=weight,
                summary=word(Fact(_SUMMARY, name=name, stall_ns=stall_ns, **found)),
                advice=word(Fact(_ADVICE, name=name)),
            )
