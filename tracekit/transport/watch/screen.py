"""The cheap look at each replica on each tick. It decides only where to diagnose, and never raises an alert."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from statistics import median
from typing import NamedTuple

from tracekit.diagnosis.significance import HURT_STEPS
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection, quote, rows, script
from tracekit.transport.watch.roster import IS_REQUEST
from tracekit.transport.watch.state import TICK_NS, Replica

Vitals = dict[str, float]

_KEPT_TICKS, _LEAST_TICKS = 60, 4
_YOUNG_TICKS, _MOST_PEERS = 12, 16
_DEVIATIONS = 6
# One tick that is this many times further past its bar needs no second.
_SURE_EXCESS = 3


class _Bar(NamedTuple):
    """A vital looks off above `ratio` times its median plus its margins, and well outside its usual scatter."""

    ratio: float
    margin: float = 0
    margin_steps: float = 0


_BARS = {
    "step_ns": _Bar(1.2),
    "mean_step_ns": _Bar(1.4),
    "longest_step_ns": _Bar(3),
    "waiting": _Bar(2, 1),
    "stranded": _Bar(2, 2),
    "lost": _Bar(2, 1),
    "preemptions": _Bar(2, 1),
    "pause_ns": _Bar(2, 0.04 * TICK_NS),
    "wait_ns": _Bar(3, margin_steps=HURT_STEPS),
    "token_ns": _Bar(1.4),
}


def measure(db: Connection, spans: str, owners: Mapping[int, str]) -> dict[int, dict[str, Vitals]]:
    """By tick and replica. A tick is named by its end."""
    owned = ", ".join(f"({resource_id}::UBIGINT, {quote(key)})" for resource_id, key in owners.items())
    db.execute(f"""
        CREATE OR REPLACE TEMP VIEW _screened AS
        SELECT *, (end_ns + {TICK_NS - 1}) // {TICK_NS} * {TICK_NS} AS tick_ns, {IS_REQUEST} AS is_request
        FROM ({spans}) JOIN (VALUES {owned}) AS owners(resource_id, replica) USING (resource_id)
    """)
    ticks: dict[int, dict[str, Vitals]] = defaultdict(dict)
    for found in rows(db, script(__package__, "vitals")):
        tick_ns, key = found.pop("tick_ns"), found.pop("replica")
        ticks[tick_ns][key] = {name: float(x) for name, x in found.items() if x is not None and math.isfinite(x)}
    return ticks


def screen(replica: Replica, tick_ns: int, vitals: Vitals, targets: Targets, fleet: Iterable[Replica]) -> None:
    """Takes a tick into the replica's record."""
    replica.vitals = [*replica.vitals, vitals | {"tick_ns": tick_ns}][-_KEPT_TICKS:]
    replica.judged_ns, replica.first_ns, replica.quiet_ticks = tick_ns, replica.first_ns or tick_ns, 0
    if vitals["requests"] or vitals["arrivals"]:
        replica.requested_ns = tick_ns
    off = {name for name in _BARS if _is_off(replica.vitals, name)}
    off |= {"targets"} if _strains(replica.vitals[-2:], targets) else set()
    off |= {"peers"} if len(replica.vitals) <= _YOUNG_TICKS and _trails(replica, fleet) else set()
    if off:
        # One vital that is always off must not hide another.
        known = set(replica.off_vitals) if tick_ns - replica.off_ns <= 3 * TICK_NS else set()
        replica.off_since_ns = replica.off_since_ns if off <= known else tick_ns
        replica.off_ns, replica.off_vitals = tick_ns, sorted(off | known)


def _is_off(history: list[Vitals], name: str) -> bool:
    known = [vitals[name] for vitals in history if name in vitals]
    if name not in history[-1] or len(known) < _LEAST_TICKS + 2:
        return False
    *earlier, previous, latest = known
    usual, bar = median(earlier), _BARS[name]
    scatter = median(abs(one - usual) for one in earlier)
    step_ns = (
        median(vitals.get("step_ns") or vitals.get("token_ns", 0) for vitals in history) if bar.margin_steps else 0
    )
    allowed = max((bar.ratio - 1) * usual + bar.margin + bar.margin_steps * step_ns, _DEVIATIONS * scatter)
    return min(previous, latest) - usual > allowed or latest - usual > _SURE_EXCESS * allowed


def _strains(latest: list[Vitals], targets: Targets) -> bool:
    """Whether the typical request is near a target, which a slow drift can bring about unseen."""
    limits_ns = {"wait_ns": targets.ttft_ms and targets.ttft_ms * 1e6, "mean_step_ns": targets.stream_ns}
    if "mean_step_ns" not in latest[-1]:
        limits_ns["token_ns"] = targets.stream_ns
    return any(ns and all(vitals.get(name, 0) > ns for vitals in latest) for name, ns in limits_ns.items())


def _trails(replica: Replica, fleet: Iterable[Replica]) -> bool:
    """One that has just started has no past to be set against, and only its peers can show a bad rollout."""
    peers = list(islice((one for one in fleet if one is not replica and one.kind == replica.kind), _MOST_PEERS))
    name = "step_ns" if "step_ns" in replica.vitals[-1] else "token_ns"
    usual = [vitals[name] for one in peers for vitals in one.vitals[-_YOUNG_TICKS:] if name in vitals]
    latest = [vitals[name] for vitals in replica.vitals[-2:] if name in vitals]
    return len(latest) == 2 and len(usual) >= 2 and min(latest) > _BARS[name].ratio * median(usual)
