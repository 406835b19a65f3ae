"""What follows when steps take longer than they should: batches grow, the pool fills, and a queue forms."""

from tracekit.diagnosis.case import Case
from tracekit.diagnosis.cause import Takeover
from tracekit.diagnosis.facts import Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

WAITS_FOR_ROOM = (Delay.QUEUE, Delay.BEHIND_ROUNDS)
LACK_OF_BLOCKS = (Delay.NO_BLOCKS, Delay.PREEMPTED, Delay.RECOMPUTE, Delay.OTHERS_RECOMPUTE)
SLOWER_SERVICE = (
    Delay.OTHERS_PROMPTS,
    Delay.OWN_DECODE,
    Delay.OWN_PREFILL,
    Delay.ROUNDS,
    Delay.BEHIND_LONG_PROMPT,
    Delay.CROWDING,
)

_TOUCHED_SHARE = 0.05
_MIN_UNTOUCHED = 10
# So that a slight slowdown in the middle of an overload is not blamed for the overload.
_MOST_TIMES_DIRECT = 2
_NOTABLE_SHARE = 0.1


def beyond_the_untouched(root: Delay) -> Takeover:
    """Of each symptom, as much as the requests that `root` delayed have more of it than the others do."""
    shares = f"""
        WITH
            direct AS (
                SELECT request_no, sum(ns) AS direct_ns FROM _charges WHERE delay = '{root}' GROUP BY request_no
            ),
            sides AS (
                SELECT request_no, direct_ns, direct_ns >= {_TOUCHED_SHARE} * e2e_ns IS TRUE AS is_touched
                FROM _selected LEFT JOIN direct USING (request_no)
                -- With separate pools, what a request met on one worker is no symptom of the other.
                ANTI JOIN (SELECT request_no FROM _stays GROUP BY ALL
                    HAVING min(instance) != max(instance)) USING (request_no)
            ),
            own AS (SELECT request_no, delay, sum(ns) AS ns FROM _symptoms GROUP BY ALL),
            sizes AS (SELECT count(*) FILTER (is_touched) AS touched, count(*) - touched AS untouched FROM sides),
            rates AS (
                SELECT delay, greatest(1 - (
                    coalesce(sum(ns) FILTER (NOT is_touched), 0) / greatest(untouched, {_MIN_UNTOUCHED})
                ) / (sum(ns) FILTER (is_touched) / touched), 0) AS excess
                FROM own JOIN sides USING (request_no), sizes GROUP BY delay, touched, untouched
            )
        SELECT
            request_no, delay,
            excess * least({_MOST_TIMES_DIRECT} * direct_ns / sum(excess * ns) OVER (PARTITION BY request_no), 1)
                AS share
        FROM own JOIN sides USING (request_no) JOIN rates USING (delay) WHERE is_touched AND excess > 0
    """
    return Takeover(
        f"FROM _charges WHERE delay = '{root}'", (*WAITS_FOR_ROOM, *LACK_OF_BLOCKS, *SLOWER_SERVICE), shares
    )


def knock_on(case: Case) -> list[Observation]:
    """How much of a root's cost shows up as something else."""
    shares = case.row(
        """
        SELECT
            coalesce(sum(ns) FILTER (stage = 'ttft'), 0) / sum(ns) AS waiting_share,
            coalesce(sum(ns) FILTER (is_symptom), 0) / sum(ns) AS symptom_share
        FROM _charges WHERE cause = ?
        """,
        case.cause,
    )
    template = "{waiting_share} of the cost fell before the first token."
    if shares["symptom_share"] >= _NOTABLE_SHARE:
        template += " {symptom_share} of it is the queues and fuller batches that followed."
    return [Observation(Fact(template, **shares), basis="estimated")]


def unless_hidden(case: Case) -> list[Observation]:
    doubt = (
        "Without steps, pace is inferred from each stream's mean gap and the requests beside it. Preemption, missed "
        "cache hits, or requests that left no span would look the same."
    )
    return [] if case.can(Ability.STEPS) else [Observation(Fact(doubt), basis="estimated")]
