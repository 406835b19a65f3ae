"""Each instance's pace against its peers: the others of the same engine, model, device and role."""

import pickle
from statistics import median_high
from typing import NamedTuple

import numpy as np

from tracekit.model.like_work import Profile, Ratio, slower_by
from tracekit.model.step_fits import fit_instances
from tracekit.model.stream_fits import fit_streams
from tracekit.store.database import Connection, rows

_MOST_PEERS_OF_A_VERSION = 8
# Devices of one type differ by a few percent. Prompts vary more than decodes do, so their fit is looser.
_LEAST_RATIO, _LEAST_PROMPT_RATIO, _SURE_RATIO = 1.15, 1.4, 1.6
_WANDERS = 5

# Where no device is named, a gap this wide is as likely to be other hardware as a fault.
_OTHER_DEVICE_RATIO = 5

_PEERS = """
    WITH
        compared AS (
            FROM _peer_groups QUALIFY row_number() OVER (PARTITION BY peer_group, version ORDER BY hash(instance)) <= ?
        ),
        versions AS (
            SELECT own.instance, peer.version, list(peer.instance ORDER BY peer.instance) AS peers
            FROM (FROM _peer_groups SEMI JOIN {} AS wanted USING (instance)) AS own
            JOIN compared AS peer ON own.peer_group = peer.peer_group AND own.instance != peer.instance
            GROUP BY ALL
        )
    SELECT instance, device, list(peers ORDER BY version) AS versions FROM versions JOIN _instances USING (instance)
    GROUP BY ALL
"""


class _Standing(NamedTuple):
    decode: Ratio | None
    prompt: Ratio | None
    is_slow: bool
    peers: list[str]


def compare_peers(db: Connection, instances: str) -> None:
    """Into `_peer_paces`, for those in the table `instances` that have a peer. They must have been fitted."""
    compared = rows(db, _PEERS.format(instances), _MOST_PEERS_OF_A_VERSION)
    names = {name for one in compared for peers in [[one["instance"]], *one["versions"]] for name in peers}
    db.execute("CREATE TEMP TABLE _compared AS SELECT unnest(?::VARCHAR[]) AS instance", [sorted(names)])
    for fit in (fit_instances, fit_streams):
        fit(db, "_compared")
    stored = db.execute("FROM _profiles SEMI JOIN _compared USING (instance)").fetchall()
    profiles = {instance: pickle.loads(blob) for instance, blob in stored}  # This process wrote them.
    for one in compared:
        _store(
            db, one["instance"], _standing(one["instance"], one["versions"], profiles), has_device=bool(one["device"])
        )


def _standing(instance: str, versions: list[list[str]], profiles: dict[str, Profile]) -> _Standing:
    """It is slow if it is slower than half of its peers, or than half of those of some version."""
    groups = [[peer for peers in versions for peer in peers], *(versions if len(versions) > 1 else ())]
    groups = [[peer for peer in peers if peer in profiles] for peers in groups] if instance in profiles else []
    standings = [_against(profiles[instance], {peer: profiles[peer] for peer in peers}) for peers in groups if peers]
    standings = [one for one in standings if one.decode or one.prompt]
    return next(
        (one for one in standings if one.is_slow), standings[0] if standings else _Standing(None, None, False, [])
    )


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


def _store(db: Connection, instance: str, standing: _Standing, *, has_device: bool) -> None:
    main = standing.decode or standing.prompt
    ratios = (found.times if found else None for found in (standing.decode, standing.prompt))
    may_be_unlike = bool(main and main.times >= _OTHER_DEVICE_RATIO and not has_device)
    judged = (main and main.is_lower_bound, standing.is_slow and not may_be_unlike, may_be_unlike)
    db.execute("INSERT INTO _peer_paces VALUES (?, ?, ?, ?, ?, ?, ?)", [instance, *ratios, *judged, standing.peers])
