"""Each instance's pace against its peers: the others of the same engine, model, device and role."""

import pickle
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np

from tracekit.model.like_work import Profile, Ratio, slower_by
from tracekit.model.step_fits import fit_instances
from tracekit.model.stream_fits import fit_streams
from tracekit.store.database import Connection, rows

_MOST_PEERS_OF_A_VERSION = 8
# Devices of one type differ by a few percent. Prompts vary more than decodes do, so their fit is looser.
_LEAST_RATIO, _LEAST_PROMPT_RATIO, _SURE_RATIO = 1.15, 1.4, 1.6
_WANDERS = 5

_PAIRS = """
    CREATE TEMP TABLE _peer_pairs AS
    WITH compared AS (
        FROM _peer_groups QUALIFY row_number() OVER (PARTITION BY peer_group, version ORDER BY hash(instance)) <= {most}
    )
    SELECT own.instance, peer.instance AS peer, peer.version
    FROM (FROM _peer_groups SEMI JOIN {instances} AS wanted USING (instance)) AS own
    JOIN compared AS peer ON own.peer_group = peer.peer_group AND own.instance != peer.instance;

    CREATE TEMP TABLE _peer_paces (
        instance VARCHAR, decode_ratio DOUBLE, prompt_ratio DOUBLE, is_lower_bound BOOLEAN, is_slow BOOLEAN,
        peers VARCHAR[]
    );
"""


class _Standing(NamedTuple):
    decode: Ratio | None
    prompt: Ratio | None
    is_slow: bool
    peers: list[str]


def compare_peers(db: Connection, instances: str) -> None:
    """Into `_peer_paces`, for those in the table `instances` that have a peer."""
    db.execute(_PAIRS.format(instances=instances, most=_MOST_PEERS_OF_A_VERSION))
    for fit in (fit_instances, fit_streams):
        fit(db, f"(SELECT instance FROM {instances} UNION SELECT peer FROM _peer_pairs)")
    stored = db.execute(
        "FROM _profiles WHERE instance IN (SELECT unnest([instance, peer]) FROM _peer_pairs)"
    ).fetchall()
    profiles = {instance: pickle.loads(blob) for instance, blob in stored}  # This process wrote them.
    query = """
        SELECT instance, list(peers ORDER BY version) AS versions
        FROM (SELECT instance, version, list(peer ORDER BY peer) AS peers FROM _peer_pairs GROUP BY ALL) GROUP BY ALL
    """
    for found in rows(db, query):
        if standing := _standing(found["instance"], found["versions"], profiles):
            _store(db, found["instance"], standing)


def _standing(instance: str, versions: list[list[str]], profiles: dict[str, Profile]) -> _Standing | None:
    """It is slow if it is slower than half of its peers, or than half of those of some version."""
    groups = [[peer for peers in versions for peer in peers], *(versions if len(versions) > 1 else ())]
    groups = [[peer for peer in peers if peer in profiles] for peers in groups] if instance in profiles else []
    standings = [_against(profiles[instance], {peer: profiles[peer] for peer in peers}) for peers in groups if peers]
    standings = [one for one in standings if one.decode or one.prompt]
    return next((one for one in standings if one.is_slow), standings[0] if standings else None)


def _against(own: Profile, peers: dict[str, Profile]) -> _Standing:
    def ratio(has_prompt: bool) -> Ratio | None:
        each = (slower_by(own.of_kind(has_prompt), peer.of_kind(has_prompt)) for peer in peers.values())
        known = [one for one in each if one]
        exact = [one for one in known if not one.is_lower_bound]
        return median_high(exact if 2 * len(exact) >= len(known) else known) if known else None

    decode, prompt = ratio(False), ratio(True)
    wander = max(own.wander, float(np.median([peer.wander for peer in peers.values()])))
    noise = min(float(np.exp(_WANDERS * wander)), _SURE_RATIO)
    bars = ((decode, max(_LEAST_RATIO, noise)), (prompt, max(_LEAST_PROMPT_RATIO if decode else _LEAST_RATIO, noise)))
    return _Standing(decode, prompt, any(found and found.times >= bar for found, bar in bars), list(peers))


def _store(db: Connection, instance: str, standing: _Standing) -> None:
    main = standing.decode or standing.prompt
    assert main is not None
    ratios = (found.times if found else None for found in (standing.decode, standing.prompt))
    values: list[Any] = [instance, *ratios, main.is_lower_bound, standing.is_slow, standing.peers]
    db.execute("INSERT INTO _peer_paces VALUES (?, ?, ?, ?, ?, ?)", values)
