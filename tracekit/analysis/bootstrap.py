"""How much a run's figures owe to which requests happened to come.

Whole requests are resampled, since one request's gaps are not independent of each other. Two runs of
one load take the same draws, which makes their difference a paired one. Runs of different loads are
resampled in blocks of arrivals, since neighbours share a queue and so share their luck.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.analysis.noise import PERCENTILES, Latencies
from tracekit.store.database import Connection, value

_RESAMPLES = 400
_UNPAIRED_BLOCKS = 5
_MIN_REQUESTS = 5
_MAX_VALUES = 50_000


class Estimate(NamedTuple):
    value: float | None
    resampled: NDArray[np.float64] | None


def read_latencies(db: Connection, query: str) -> Latencies:
    """`query` gives `request_no` and `ns`, in any number of rows per request. The values come out in order."""
    columns = db.execute(f"""
        SELECT position, ns / 1e6 AS ms
        FROM ({query}) JOIN (SELECT request_no, row_number() OVER (ORDER BY request_no) - 1 AS position FROM requests)
            USING (request_no)
        WHERE ns IS NOT NULL ORDER BY ms, position
    """).fetchnumpy()
    return Latencies(np.asarray(columns["ms"], dtype=np.float64), np.asarray(columns["position"]))


def latency_percentiles_ms(db: Connection, latencies: Latencies, seed: int | None) -> list[Estimate]:
    values_ms, owners = latencies
    if len(values_ms) == 0:
        return [Estimate(None, None)] * len(PERCENTILES)
    points = np.percentile(values_ms, PERCENTILES).tolist()
    if len(np.unique(owners)) < _MIN_REQUESTS:
        return [Estimate(point, None) for point in points]
    # Every n-th of the sorted values has the same percentiles, and bounds the work.
    stride = len(values_ms) // _MAX_VALUES + 1
    values_ms, owners = values_ms[::stride], owners[::stride]
    samples = (np.repeat(values_ms, copies[owners]) for copies in _draws(db, seed))
    resampled = np.array([np.percentile(sample if len(sample) else values_ms, PERCENTILES) for sample in samples])
    return [Estimate(point, draws) for point, draws in zip(points, resampled.T, strict=True)]


def throughput(db: Connection, seed: int | None) -> Estimate:
    """The run's length is held fixed, so this does not cover how that would vary."""
    rate = value(db, "SELECT output_tokens_per_s FROM metrics")
    tokens = np.array(value(db, "SELECT list(output_tokens ORDER BY request_no) FROM requests"))
    if not rate or len(tokens) < _MIN_REQUESTS:
        return Estimate(rate, None)
    return Estimate(rate, np.array([copies @ tokens for copies in _draws(db, seed)]) / tokens.sum() * rate)


def _draws(db: Connection, seed: int | None) -> Iterator[NDArray[np.intp]]:
    """For each resample, how many times each request is in it. `seed` is None for a paired run."""
    rng = np.random.default_rng(seed or 0)
    num_requests = value(db, "SELECT count(*) FROM requests")
    num_blocks = num_requests if seed is None else min(num_requests, _UNPAIRED_BLOCKS)
    block_of_request = np.arange(num_requests) * num_blocks // num_requests
    for _ in range(_RESAMPLES):
        yield np.bincount(rng.integers(num_blocks, size=num_blocks), minlength=num_blocks)[block_of_request]
