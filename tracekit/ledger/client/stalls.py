"""Whose prompts froze the streams. A pause freezes them too, so a prompt must have been there, and be long enough."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import comb
from typing import NamedTuple

import numpy as np

from tracekit.ledger.client.sightings import Sightings
from tracekit.ledger.client.slots import open_at
from tracekit.model.step_cost import Floats

# A prompt runs for no longer than like prompts need for their first token when they are lucky, give or take.
_LUCKY_QUANTILE, _LEEWAY = 0.1, 1.5
# One step of that time would have passed anyway, though an idle engine's is shorter than the typical one.
_LEAST_OWN_SHARE = 1 / 3
# Attention, and cache hits that go unreported, make a token of a long prompt dearer than the rest, but only so far.
_MOST_TIMES_DEARER = 10
# Without lengths: nearly all stalls of a size must end with a first token, and too many for chance.
_MOST_STALLS_SHARE, _CHANCE = 0.8, 0.1
_MOST_STALLS_WEIGHED = 200
# Steps that each hold a full chunk differ by less than this.
_CHUNKS_RATIO = 1.5


class Freeze(NamedTuple):
    """One long gap of one stream."""

    request_no: float
    start_ns: float
    end_ns: float
    next_ns: float
    """When the stream's next token came. Its `end_ns` if none did."""


class Stall(NamedTuple):
    """One prompt's part in a freeze."""

    freeze: Freeze
    culprit: int
    """Its place in the sightings."""
    ns: float


def find_stalls(seen: Sightings, freezes: list[Freeze], step_ns: float, chance: float) -> list[Stall]:
    """`freezes`, one at least, are in order of request and time.

    `chance` is the share of all gaps that end with a first token.
    """
    if np.isnan(seen.fresh_tokens).mean() > 0.5:
        return _by_coincidence(seen, freezes, step_ns, chance)
    most_ns = _longest_prefills_ns(seen, step_ns)
    return [stall for run in _runs(freezes) for stall in _by_length(seen, run, most_ns, step_ns)]


def _runs(freezes: list[Freeze], alike_ratio: float = np.inf) -> Iterator[list[Freeze]]:
    """A prompt in chunks makes several long gaps in a row, and only the last ends with its first token."""
    run = freezes[:1]
    for before, freeze in pairwise(freezes):
        shorter_ns, longer_ns = sorted(one.end_ns - one.start_ns for one in (before, freeze))
        follows = (freeze.request_no, freeze.start_ns) == (before.request_no, before.end_ns)
        if not follows or longer_ns > alike_ratio * shorter_ns:
            yield run
            run = []
        run.append(freeze)
    yield run


def _suspects(seen: Sightings, freeze: Freeze, until_ns: float, step_ns: float) -> list[int]:
    """Those whose prompts can have run during the freeze, in order of their first tokens."""
    slack_ns = step_ns / 2
    low, high = seen.first_ns.searchsorted([freeze.start_ns + slack_ns, until_ns + slack_ns])
    first_ns, second_ns = seen.first_ns[low:high], seen.second_ns[low:high]
    # One that streamed on in the meantime ran elsewhere, or the freeze was that one stream's own.
    was_there = (seen.sent_ns[low:high] <= freeze.start_ns + step_ns) & ~(second_ns < freeze.end_ns - slack_ns)
    if not was_there.any():
        return []
    # An engine that puts prompts first may run several, one after another, in one gap.
    came_between = (first_ns < freeze.end_ns - slack_ns) & (second_ns >= freeze.end_ns - slack_ns)
    found: list[int] = (low + np.flatnonzero(was_there | came_between)).tolist()
    return found


def _longest_prefills_ns(seen: Sightings, step_ns: float) -> Floats:
    tokens = np.maximum(np.nan_to_num(seen.fresh_tokens), 1)
    began_ns = np.where(seen.admitted_ns < seen.first_ns, seen.admitted_ns, seen.sent_ns)
    took_ns = seen.first_ns - began_ns
    token_ns = np.maximum(took_ns - step_ns, _LEAST_OWN_SHARE * took_ns) / tokens
    sizes = np.floor(np.log2(tokens))
    lucky_ns = np.zeros(len(tokens))
    for size in np.unique(sizes):
        lucky_ns[sizes == size] = np.quantile(token_ns[sizes >= size], _LUCKY_QUANTILE, method="lower")
    lucky_ns = np.minimum(lucky_ns, _MOST_TIMES_DEARER * np.quantile(took_ns / tokens, _LUCKY_QUANTILE))
    most_ns: Floats = _LEEWAY * tokens * np.minimum(lucky_ns, token_ns)
    return most_ns


def _by_length(seen: Sightings, run: list[Freeze], most_ns: Floats, step_ns: float) -> Iterator[Stall]:
    spent_ns: dict[int, float] = defaultdict(float)
    for freeze in run:
        lost_ns = freeze.end_ns - freeze.start_ns - step_ns
        parts_ns: dict[int, float] = {}
        total_ns, enough_at_ns, last_step_ns = 0.0, np.inf, freeze.start_ns
        for one in _suspects(seen, freeze, run[-1].next_ns, step_ns):
            if seen.first_ns[one] > enough_at_ns + step_ns / 2:
                break
            parts_ns[one] = max(most_ns[one] - spent_ns[one], 0)
            # A first token in the midst of the gap came from a step of prompts alone, which was lost whole.
            if last_step_ns + step_ns / 2 < seen.first_ns[one] < freeze.end_ns - step_ns / 2:
                parts_ns[one] += step_ns
                last_step_ns = seen.first_ns[one]
            if (total_ns := total_ns + parts_ns[one]) >= lost_ns:
                enough_at_ns = min(enough_at_ns, seen.first_ns[one])
        if total_ns >= lost_ns:
            for one, part_ns in parts_ns.items():
                spent_ns[one] += part_ns * lost_ns / total_ns
                yield Stall(freeze, one, part_ns * lost_ns / total_ns)


def _by_coincidence(seen: Sightings, freezes: list[Freeze], step_ns: float, chance: float) -> list[Stall]:
    """With no lengths to go by, the freeze must hold most streams, and its like must end with first tokens too."""
    runs = sorted(_runs(freezes, _CHUNKS_RATIO), key=lambda run: run[-1].end_ns)
    starts_ns, ends_ns = np.array([(run[0].start_ns, run[-1].end_ns) for run in runs]).T
    together = np.split(np.arange(len(runs)), np.flatnonzero(np.diff(ends_ns) > step_ns / 2) + 1)
    streams = open_at(ends_ns[[event[0] for event in together]] - step_ns, seen.first_ns, seen.left_ns)
    events = [event for event, number in zip(together, streams, strict=True) if 2 * len(event) > number]
    wholes = [runs[event[np.argmin(starts_ns[event])]] for event in events]
    lengths_ns = np.array([run[-1].end_ns - run[0].start_ns for run in wholes])
    culprits = [_enders(seen, run, step_ns) for run in wholes]
    order = np.argsort(lengths_ns)
    lengths_ns_in_order, hits_so_far = lengths_ns[order], np.cumsum([0, *(bool(culprits[one]) for one in order)])
    stalls = []
    for event, length_ns, found in zip(events, lengths_ns, culprits, strict=True):
        low, high = lengths_ns_in_order.searchsorted([length_ns / 2, length_ns * 2])
        if found and _is_no_accident(int(hits_so_far[high] - hits_so_far[low]), int(high - low), chance):
            for freeze in (freeze for number in event for freeze in runs[number]):
                part_ns = (freeze.end_ns - freeze.start_ns - step_ns) / len(found)
                stalls += [Stall(freeze, one, part_ns) for one in found if seen.first_ns[one] > freeze.start_ns]
    return stalls


def _enders(seen: Sightings, run: list[Freeze], step_ns: float) -> list[int]:
    """Those that waited from before a run of freezes, and got their first token as it ended."""
    whole = run[-1]._replace(start_ns=run[0].start_ns)
    suspects = _suspects(seen, whole, whole.next_ns if len(run) > 1 else whole.end_ns, step_ns)
    return [one for one in suspects if seen.sent_ns[one] <= whole.start_ns]


def _is_no_accident(hits: int, stalls: int, chance: float) -> bool:
    if hits < max(2, _MOST_STALLS_SHARE * stalls):
        return False
    if stalls > _MOST_STALLS_WEIGHED:
        hits, stalls = hits * _MOST_STALLS_WEIGHED // stalls, _MOST_STALLS_WEIGHED
    return sum(comb(stalls, n) * chance**n * (1 - chance) ** (stalls - n) for n in range(hits, stalls + 1)) <= _CHANCE
