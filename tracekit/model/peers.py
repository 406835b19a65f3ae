"""Each instance's pace against its peers: the others of the same engine, model, device and role."""

import pickle
from collections.abc import Iterable
from math import exp, inf
from statistics import median_high
from typing import NamedTuple

from tracekit.model.like_work import Profile, Ratio, slower_by
from tracekit.model.step_fits import fit_instances
from tracekit.model.stream_fits import fit_streams
from tracekit.store.database import Connection

_MOST_PEERS_OF_A_VERSION = 8
# Devices of one type differ by a few percent. More is asked of prompts, whose fit is looser, and of a single peer.
_LEAST_RATIO, _HIGHER_RATIO, _SURE_RATIO = 1.15, 1.4, 1.6
_WANDERS = 5
# Where no device is named, a gap this wide is as likely to be other hardware as a fault.
_OTHER_DEVICE_RATIO = 10

# Versions are ordered by their numbers if they have that form, or else by which clearly came first.
_PEERS = """
    WITH
        dated AS (
            SELECT
                *,
                try_cast(string_split(ltrim(version, 'v'), '.') AS BIGINT[]) AS numbers,
                min(first_ns) OVER (PARTITION BY peer_group, version) AS since_ns
            FROM _peer_groups
            LEFT JOIN (SELECT instance, min(start_ns) AS first_ns FROM _all_requests GROUP BY ALL) USING (instance)
        ),
        compared AS (
            FROM dated QUALIFY row_number() OVER (PARTITION BY peer_group, version ORDER BY hash(instance)) <= ?
        ),
        pairs AS (
            SELECT own.instance, peer.instance AS peer, peer.version, own.version != peer.version AND if(
                list_count(own.numbers || peer.numbers) = len(own.numbers || peer.numbers),
                peer.numbers > own.numbers, peer.since_ns > own.since_ns + 10e9
            ) AS is_newer
            FROM (FROM dated SEMI JOIN {} AS wanted USING (instance)) AS own
            JOIN compared AS peer ON own.peer_group = peer.peer_group AND own.instance != peer.instance
        )
    SELECT instance, device, list((peer, version, is_newer IS TRUE) ORDER BY peer)
    FROM pairs JOIN _instances USING (instance) GROUP BY ALL
"""


class _Pair(NamedTuple):
    """An instance against one peer."""

    peer: str
    version: str | None
    is_newer: bool
    decode: Ratio | None
    prompt: Ratio | None
    wander: float


class _Standing(NamedTuple):
    """An instance against the middle one of some peers."""

    decode: Ratio | None
    prompt: Ratio | None
    is_slow: bool
    peers: list[str]


def compare_peers(db: Connection, instances: str) -> None:
    """Into `_peer_paces`, for those in the table `instances` that have a peer."""
    compared = db.execute(_PEERS.format(instances), [_MOST_PEERS_OF_A_VERSION]).fetchall()
    names = {name for instance, _, peers in compared for name in (instance, *(peer[0] for peer in peers))}
    db.execute("CREATE TEMP TABLE _compared AS SELECT unnest(?::VARCHAR[]) AS instance", [sorted(names)])
    for fit in (fit_instances, fit_streams):
        fit(db, "_compared")
    stored = db.execute("FROM _profiles SEMI JOIN _compared USING (instance)").fetchall()
    profiles = {instance: pickle.loads(blob) for instance, blob in stored}  # This process wrote them.
    for instance, device, peers in compared:
        pairs = [
            _Pair(peer, version, is_newer, *_ratios(profiles[instance], profiles[peer]))
            for peer, version, is_newer in peers
            if {instance, peer} <= profiles.keys()
        ]
        _store(db, instance, _standing([pair for pair in pairs if pair.decode or pair.prompt]), has_device=bool(device))


def _ratios(own: Profile, peer: Profile) -> tuple[Ratio | None, Ratio | None, float]:
    decode, prompt = (slower_by(own.of_kind(has_prompt), peer.of_kind(has_prompt)) for has_prompt in (False, True))
    return decode, prompt, max(own.wander, peer.wander)


def _standing(pairs: list[_Pair]) -> _Standing:
    """It is slow against half of its peers, or half of those of a version, or else far slower than any one.

    A newer version that is faster is an improvement, and makes nothing slow.
    """
    if not pairs:
        return _Standing(None, None, False, [])
    judges = [pair for pair in pairs if not pair.is_newer]
    versions = ([pair for pair in judges if pair.version == one] for one in dict.fromkeys(p.version for p in judges))
    far_faster = [pair for pair in judges if _against([pair], _HIGHER_RATIO).is_slow]
    for group in filter(None, (judges, *versions, far_faster)):
        if (standing := _against(group, _LEAST_RATIO)).is_slow:
            faster = [pair.peer for pair in group if _against([pair], _LEAST_RATIO).is_slow]
            return standing._replace(peers=faster or standing.peers)
    # Peers that are slow themselves would flatter it.
    sound = [pair for pair in pairs if not _is_outpaced(pair)]
    return _against(sound, inf) if sound else _Standing(Ratio(1, False), None, False, [])


def _is_outpaced(pair: _Pair) -> bool:
    ratio = pair.decode or pair.prompt
    return ratio is not None and not ratio.is_lower_bound and ratio.times < 1 / _LEAST_RATIO


def _against(pairs: list[_Pair], least_ratio: float) -> _Standing:
    def middle(ratios: Iterable[Ratio | None]) -> Ratio | None:
        known = [one for one in ratios if one]
        exact = [one for one in known if not one.is_lower_bound]
        return median_high(exact if 2 * len(exact) >= len(known) else known) if known else None

    decode, prompt = middle(pair.decode for pair in pairs), middle(pair.prompt for pair in pairs)
    bar = max(least_ratio, min(exp(_WANDERS * median_high(pair.wander for pair in pairs)), _SURE_RATIO))
    bars = ((decode, bar), (prompt, max(bar, _HIGHER_RATIO) if decode else bar))
    is_slow = any(found and found.times >= least for found, least in bars)
    return _Standing(decode, prompt, is_slow, [pair.peer for pair in pairs])


def _store(db: Connection, instance: str, standing: _Standing, *, has_device: bool) -> None:
    main = standing.decode or standing.prompt
    ratios = (found.times if found else None for found in (standing.decode, standing.prompt))
    may_be_unlike = bool(main and main.times >= _OTHER_DEVICE_RATIO and not has_device)
    judged = (main and main.is_lower_bound, standing.is_slow and not may_be_unlike, may_be_unlike)
    db.execute("INSERT INTO _peer_paces VALUES (?, ?, ?, ?, ?, ?, ?)", [instance, *ratios, *judged, standing.peers])
