"""The most typical of several replays. One alone is as lucky or unlucky as one real run."""

from collections.abc import Callable

import numpy as np

from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.outcome import Outcome

_MOST_REPLAYS = 9
# Luck averages out within a long trace, so it needs fewer.
_MOST_OUTPUT_TOKENS = 30_000
_ALIKE_LOG_RATIO = 0.005


def most_typical(replay: Callable[[int], Outcome]) -> Outcome:
    """The one nearest the medians of all. Unlike those medians, it has a trace. `replay` takes a seed."""
    outcomes = [replay(0)]
    for seed in range(1, min(_MOST_REPLAYS, _MOST_OUTPUT_TOKENS // max(outcomes[0].output_tokens, 1))):
        outcomes.append(replay(seed))
        if len(outcomes) == 2 and max(_distances(outcomes)) < _ALIKE_LOG_RATIO:  # The recording has no noise to draw.
            break
    distances = _distances(outcomes)
    return outcomes[distances.index(min(distances))]


def _distances(outcomes: list[Outcome]) -> list[float]:
    logs = np.log([[figure(outcome.metrics, name) or 1 for name in HEADLINES] for outcome in outcomes])
    return [float(np.linalg.norm(offsets)) for offsets in logs - np.median(logs, axis=0)]
