"""Whether requests waited because the server ran only so many at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.ledger.client.sightings import Sightings
from tracekit.model.step_cost import Floats

Flags = NDArray[np.bool_]

# A wait counts if it is this many steps, and this many times what a first token takes without one.
_LONG_STEPS, _LONG_TIMES_UNHELD = 10, 2
# Any run has a moment when most are streaming. A limit shows by being met again and again.
_MIN_HANDOVERS = 5
# And a peak that came by chance is over before every slot has changed hands, or this much of a stream has passed.
_LASTING_SHARE = 0.5
# In a large batch, a few slots are always between one request and the next.
_NEARLY = 0.96
# Without the server's timings a slot is unseen while its prompt runs, so a full server does not always look it.
# More is asked where waits are shorter than a stream, as those of any burst are.
_FULL_SHARE, _BRIEFLY_FULL_SHARE, _TIMED_FULL_SHARE = 1 / 3, 0.6, 0.75
# A client that reads its sockets late can see a new stream start before the old one has ended.
_STRAY_SHARE = 0.02
# Two paces within this ratio are the same. Steps grow a little as a batch fills.
_SAME_PACE_RATIO = 4 / 3
# First tokens this many times further apart than usual had more than a prompt between them.
_LULL_RATIO = 4
# With so few slots, too few prompts come in a row to show their pace, and each one's own TTFT must do.
_FEW_SLOTS = 4


class SlotLimit(NamedTuple):
    slots: int
    freed_ns: Floats
    """For each request, when the stream ended whose place it took. No later than its sending, if there was room."""
    full_share: float
    """Of the time in which some request waited long, that in which the slots were full, or all but a few."""
    strays: int
    """First tokens that seemed to come while the slots were full."""
    needed_share: float | None
    """The tokens that one more request would typically have made in all, as a share of the most that ever ran."""
    is_passing: bool
    """Whether only bursts met it: most requests did not wait long, and none for as long as a typical stream lasts."""


def find_slot_limit(seen: Sightings, step_ns: float) -> SlotLimit | None:
    ends_ns = np.sort(np.maximum(seen.left_ns, seen.first_ns + step_ns))
    running = np.searchsorted(np.sort(seen.admitted_ns), seen.first_ns, "right")
    running -= np.searchsorted(ends_ns, seen.first_ns + step_ns / 2, "right")
    for slots in np.unique(running)[:-4:-1]:
        if limit := _as_a_limit(seen, int(slots), int((running > slots).sum()), step_ns):
            return limit
    return None


def _as_a_limit(seen: Sightings, slots: int, strays: int, step_ns: float) -> SlotLimit | None:
    """With N slots, admission number k + N has to wait for end number k."""
    freed_ns = np.full(len(seen.sent_ns), -np.inf)
    freed_ns[np.argsort(seen.admitted_ns, kind="stable")[slots:]] = np.sort(seen.left_ns)[:-slots]
    freed_ns = np.minimum(freed_ns, seen.admitted_ns)
    waits_ns = freed_ns - seen.sent_ns
    unheld_ns = np.quantile((seen.first_ns - seen.sent_ns)[waits_ns <= 0], 0.25)
    is_held = waits_ns >= max(_LONG_STEPS * step_ns, _LONG_TIMES_UNHELD * unheld_ns)
    if is_held.sum() < _MIN_HANDOVERS or strays > _STRAY_SHARE * is_held.sum():
        return None
    wait_ns, stream_ns = np.median(waits_ns[is_held]), np.median(seen.left_ns - seen.first_ns)
    if is_held.sum() < slots and wait_ns < _LASTING_SHARE * stream_ns:
        return None
    if _is_paced_by_prompts(seen, slots, waits_ns <= 0, is_held, step_ns):
        return None
    edges_ns = np.unique(np.concatenate([seen.sent_ns, seen.admitted_ns, seen.left_ns]))
    is_full = open_at(edges_ns, seen.admitted_ns, seen.left_ns) >= _NEARLY * slots
    is_awaited = open_at(edges_ns, seen.sent_ns[is_held], seen.admitted_ns[is_held]) > 0
    full_share = float(np.average(is_full[:-1], weights=np.diff(edges_ns) * is_awaited[:-1]))
    least_share = _FULL_SHARE if wait_ns >= stream_ns else _BRIEFLY_FULL_SHARE
    if full_share < (_TIMED_FULL_SHARE if np.mean(seen.admitted_ns < seen.first_ns) > 0.9 else least_share):
        return None
    tokens = open_at(edges_ns, seen.admitted_ns, seen.left_ns, np.nan_to_num(seen.all_tokens))[is_full & is_awaited]
    is_sized = tokens.max() > 0 and not np.isnan(seen.all_tokens).any()
    needed_share = float(np.median(tokens) * (1 + 1 / slots) / tokens.max()) if is_sized else None
    is_passing = bool(is_held.mean() < 0.5 and waits_ns.max() < stream_ns)
    return SlotLimit(slots, freed_ns, full_share, strays, needed_share, is_passing)


def _is_paced_by_prompts(seen: Sightings, slots: int, had_room: Flags, is_held: Flags, step_ns: float) -> bool:
    """Whether waiting prompts got through no faster while there was room.

    A spent token budget lets like requests in at an even pace. They leave at that pace too, so a fixed number stream.
    """
    before_ns = np.concatenate([[-np.inf], seen.first_ns[:-1]])
    turns_ns, ttfts_ns = seen.first_ns - np.maximum(before_ns, seen.sent_ns), seen.first_ns - seen.sent_ns
    tokens = np.ones(len(turns_ns)) if np.isnan(seen.fresh_tokens).any() else np.maximum(seen.fresh_tokens, 1)
    if slots > _FEW_SLOTS:
        had_room = had_room & (seen.sent_ns < before_ns) & (ttfts_ns >= _LONG_TIMES_UNHELD * ttfts_ns.min())
        if len(taken_ns := turns_ns[had_room & (turns_ns > step_ns / 2)]):
            had_room &= turns_ns <= _LULL_RATIO * np.median(taken_ns)
        if had_room.sum() < _FEW_SLOTS:
            return False
    free_ns, held_ns = (turns_ns[some].sum() / tokens[some].sum() for some in (had_room, is_held))
    return bool(held_ns / _SAME_PACE_RATIO <= free_ns <= held_ns * _SAME_PACE_RATIO)


def open_at(times_ns: Floats, starts_ns: Floats, ends_ns: Floats, weights: Floats | None = None) -> Floats:
    """How many of the intervals hold each time, or their weight."""
    amounts = np.ones(len(starts_ns)) if weights is None else weights

    def so_far(edges_ns: Floats) -> Floats:
        order = np.argsort(edges_ns)
        return np.concatenate([[0], np.cumsum(amounts[order])])[np.searchsorted(edges_ns[order], times_ns, "right")]

    return so_far(starts_ns) - so_far(ends_ns)
