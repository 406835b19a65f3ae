"""The labels that hold far more of the present case's blame, or of its loss, than of the usual traffic."""

from tracekit.diagnosis.facts import Blame, Group
from tracekit.store.database import Connection, rows, value

_LEAST_SHARE = 0.25
# Against its usual share, its odds must be this many times as high, and the difference this many standard errors.
_ODDS_RATIO, _STANDARD_ERRORS = 4, 4
_MIN_REQUESTS = 3
_MIN_USUAL_REQUESTS, _MIN_USUAL_SHARE = 20, 0.2
_MOST_GROUPS = 5
# These tell instances or runs apart, and say nothing else about them.
_IDENTITIES = (
    r"^(service\.instance\.id|process\.|telemetry\.|.*process_id$|tracekit\.(run|instance|schema|device\.peak))"
)

# The usual traffic is that of other times, if there is enough of it. Having no value counts as a value.
_STANDING_OUT = f"""
    WITH
        weights AS (
            SELECT request_no, sum(weight)::DOUBLE AS weight FROM ({{weights}}) GROUP BY ALL HAVING sum(weight) > 0
        ),
        traffic AS (SELECT request_no, NOT _is_in_an_episode(start_ns, end_ns) AS is_apart FROM {{traffic}}),
        usual AS (
            FROM traffic
            QUALIFY is_apart OR count(*) FILTER (is_apart) OVER ()
                < greatest({_MIN_USUAL_REQUESTS}, {_MIN_USUAL_SHARE} * count(*) OVER ())
        ),
        totals AS (
            SELECT
                sum(weight) AS all_weight, count(*) AS all_requests, (SELECT count(*) FROM usual) AS all_usual,
                -- A few heavy requests are no more evidence than a few requests.
                all_weight ** 2 / sum(weight ** 2) AS effective_requests
            FROM weights
        ),
        valued AS (
            SELECT
                attribute, value, coalesce(sum(weight), 0) AS weight, count(weight) AS requests,
                count(usual.request_no) AS usual
            FROM ({{labels}}) LEFT JOIN weights USING (request_no) LEFT JOIN usual USING (request_no)
            WHERE NOT regexp_matches(attribute, '{_IDENTITIES}') GROUP BY attribute, value
        ),
        every AS (
            FROM valued
            UNION ALL
            SELECT attribute, NULL, all_weight - sum(weight), all_requests - sum(requests), all_usual - sum(usual)
            FROM valued, totals GROUP BY attribute, all_weight, all_requests, all_usual
        ),
        shares AS (
            SELECT
                attribute, value, requests, least(greatest(weight / all_weight, 0), 1) AS share,
                usual / all_usual AS usual_share,
                (usual + 1) / (all_usual + 2) AS chance, 1 / effective_requests + 1 / all_usual AS variance
            FROM every, totals
        )
    SELECT attribute, value, share, usual_share FROM shares
    WHERE share >= {_LEAST_SHARE} AND requests >= {_MIN_REQUESTS}
        AND share * (1 - chance) >= {_ODDS_RATIO} * chance * (1 - share) AND share - chance >= {_LEAST_SHARE} / 2
        AND share - chance >= {_STANDARD_ERRORS} * sqrt(greatest(chance * (1 - chance), 0.05) * variance)
    ORDER BY round(share - usual_share, 2) DESC, attribute, value
"""
_HAS_NO_LABELS = "SELECT NOT EXISTS (FROM _own_labels) AND (SELECT count(*) FROM _instances) = 1"
_OF_INSTANCES = "SELECT request_no, attribute, value FROM _all_requests JOIN _instance_labels USING (instance)"


def culprit_groups(db: Connection, blame: Blame | None) -> list[Group]:
    if blame is None:
        return []
    labels = _OF_INSTANCES if blame.is_of_instances else "FROM _own_labels"
    return _standing_out(db, blame.weights, "_all_requests", labels)[:_MOST_GROUPS]


def victim_groups(db: Connection, culprits: list[Group]) -> list[Group]:
    """Whoever floods an engine also waits most in it, which makes them no victim."""
    losses = "SELECT request_no, ns AS weight FROM _case_charges"
    found = _standing_out(db, losses, "_picked", "FROM _all_labels")
    guilty = {(group.attribute, group.value) for group in culprits}
    return [group for group in found if (group.attribute, group.value) not in guilty][:_MOST_GROUPS]


def _standing_out(db: Connection, weights: str, traffic: str, labels: str) -> list[Group]:
    if value(db, _HAS_NO_LABELS):
        return []
    query = _STANDING_OUT.format(weights=weights, traffic=traffic, labels=labels)
    groups = [Group(**found) for found in rows(db, query)]
    # Where some value stands out, the lack of another label is most often just a trait of those requests.
    return [group for group in groups if group.value is not None] or groups
