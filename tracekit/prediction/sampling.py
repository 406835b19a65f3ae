"""Which parts of a selection are replayed, so that the effort is bounded however long the trace is."""

from typing import NamedTuple

import numpy as np

from tracekit.model.step_cost import Floats
from tracekit.prediction.reading import Window
from tracekit.store.database import Connection

_MOST_INSTANCES = 4
_CONCERNED_SHARE = 0.25
# Of windows that are about as bad, the first is nearest the onset, where a replay need not know an earlier backlog.
_ABOUT_AS_BAD = 0.9
# Roughly what a request costs to replay.
_SIZE = "1 + coalesce(output_tokens, 0) / 200 + coalesce(input_tokens, 0) / 2000"
# Requests that the selection's labels leave out are replayed too, each with the selected one that came before it.
_BYSTANDERS = f"""
    WITH other AS (SELECT instance, start_ns, {_SIZE} AS size FROM _all_requests JOIN _bystanders USING (request_no))
    SELECT selected.request_no, count(*) AS bystanders, sum(size) AS bystanders_size
    FROM other
    ASOF JOIN requests AS selected ON other.instance = selected.instance AND other.start_ns >= selected.start_ns
    GROUP BY ALL
"""
_HARMS = """
    if(bool_or(violates) OVER (), violates::INT, least(coalesce(lost_ns, 0) / greatest(e2e_ns, 1), 1))
    FROM loads JOIN _overshoots USING (request_no)
    LEFT JOIN (SELECT request_no, sum(ns) AS lost_ns FROM _charges GROUP BY ALL) USING (request_no)
"""


class Sample(NamedTuple):
    window: Window | None
    """None is the whole selection."""
    share: float
    """Of the selection's requests, how many it stands for."""


class _Requests(NamedTuple):
    instances: np.ndarray
    starts_ns: np.ndarray
    sizes: Floats
    bystanders: np.ndarray
    harms: Floats


def worst_and_usual(db: Connection, effort: float) -> list[Sample]:
    """After a diagnosis: the whole if it is within `effort`, and else its worst stretch and then a usual one."""
    requests = _read(db, _HARMS)
    if requests.sizes.sum() <= effort:
        return [Sample(None, 1)]
    names, places = np.unique(requests.instances, return_inverse=True)
    harms = np.bincount(places, requests.harms)
    ranked = np.argsort(-harms, kind="stable")
    concerned = [place for place in ranked[:_MOST_INSTANCES] if harms[place] >= _CONCERNED_SHARE * harms.max()]
    windows = _Windows(requests, names[concerned].tolist(), effort / 2)
    worst = int(np.argmax(windows.harms >= _ABOUT_AS_BAD * windows.harms.max()))
    others = _Windows(requests, names[ranked[:: -(-len(names) // _MOST_INSTANCES)]].tolist(), effort / 2)
    apart = others.apart_from(windows.at(worst))
    usual = int(apart[np.argsort(others.harms[apart], kind="stable")[len(apart) // 2]])
    # The two are mixed so as to do as much harm as the whole does.
    spread = windows.harms[worst] - others.harms[usual]
    share = (requests.harms.mean() - others.harms[usual]) / spread if spread > 0 else 0.5
    share = float(np.clip(share, windows.numbers[worst] / len(places), 1))
    return [Sample(windows.at(worst), share), Sample(others.at(usual), 1 - share)]


def busiest(db: Connection, effort: float) -> Window | None:
    """Of the selected requests alone. None if the whole is within `effort`."""
    requests = _read(db, "0 FROM loads", is_alone=True)
    if requests.sizes.sum() <= effort:
        return None
    windows = _Windows(requests, np.unique(requests.instances).tolist(), effort)
    return windows.at(int(np.argmin(windows.lengths_ns)))._replace(most_others=0)


def _read(db: Connection, harm_from: str, *, is_alone: bool = False) -> _Requests:
    query = f"""
        WITH loads AS (FROM requests LEFT JOIN (FROM ({_BYSTANDERS}) WHERE {not is_alone}) USING (request_no))
        SELECT instance, start_ns, {_SIZE} + coalesce(bystanders_size, 0), coalesce(bystanders, 0), {harm_from}
        ORDER BY start_ns
    """
    return _Requests(*map(np.asarray, db.execute(query).fetchnumpy().values()))


class _Windows:
    """Every run of consecutive arrivals at some instances that is within the effort."""

    def __init__(self, requests: _Requests, instances: list[str], effort: float) -> None:
        is_own = np.isin(requests.instances, instances)
        self._instances, self._starts_ns = instances, requests.starts_ns[is_own]
        self._bystanders = requests.bystanders[is_own]
        sizes, harms = (np.concatenate([[0], np.cumsum(each[is_own])]) for each in (requests.sizes, requests.harms))
        firsts = np.arange(max(np.searchsorted(sizes, sizes[-1] - effort), 1))
        self.numbers = np.maximum(np.searchsorted(sizes, sizes[firsts] + effort, side="right") - 1 - firsts, 1)
        self.harms = (harms[firsts + self.numbers] - harms[firsts]) / self.numbers
        self.lengths_ns = self._starts_ns[firsts + self.numbers - 1] - self._starts_ns[firsts]

    def at(self, first: int) -> Window:
        since_ns, number = int(self._starts_ns[first]), int(self.numbers[first])
        # The bystanders within it come first, and as many again may follow it.
        most_others = number + 2 * int(self._bystanders[first : first + number].sum())
        return Window(since_ns, since_ns + int(self.lengths_ns[first]), self._instances, most_others)

    def apart_from(self, window: Window) -> np.ndarray:
        """Those that share no time with it, or if there are none, all."""
        starts_ns = self._starts_ns[: len(self.numbers)]
        is_apart = (starts_ns > window.until_ns) | (starts_ns + self.lengths_ns < window.since_ns)
        return np.flatnonzero(is_apart if is_apart.any() else ~is_apart)
