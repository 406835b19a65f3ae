"""The device's slow and fast spells: how long its steps took for their work, over the course of a trace."""

from bisect import bisect_left

import numpy as np

from tracekit.model.step_cost import Floats

_SMOOTHING_STEPS = 6
# One step that took longer than this, for its work, is a hiccup and no spell.
_MOST_LOG_RATIO = np.log(2)
_ROUNDS = 20


class Pace:
    def __init__(self, middles_ns: Floats, busy_ns: Floats, fitted_ns: Floats, batches: Floats) -> None:
        """Of steps in the order of their middles. `batches` is 0 for a step with a prompt.

        A batch size lasts for many steps, so one that its kernels suit badly looks like a slow spell. The two are
        told apart by estimating each in turn from what the other leaves.
        """
        from scipy.ndimage import gaussian_filter1d  # Slow to import.

        log_ratios = np.clip(np.log(busy_ns / fitted_ns), -_MOST_LOG_RATIO, _MOST_LOG_RATIO)
        weights = np.sqrt(fitted_ns)  # A long step says more about a spell than a short one.
        totals = gaussian_filter1d(weights, _SMOOTHING_STEPS)
        _, sizes, counts = np.unique(batches, return_inverse=True, return_counts=True)
        bends = np.zeros(len(counts))
        for _ in range(_ROUNDS):
            spells = gaussian_filter1d(weights * (log_ratios - bends[sizes]), _SMOOTHING_STEPS) / totals
            bends = np.bincount(sizes, log_ratios - spells) / counts
        self.of_steps: Floats = np.exp(spells - np.mean(spells))
        last_third = self.of_steps[-len(busy_ns) // 3 :]
        self._middles_ns, self._slowness = middles_ns.tolist(), [*self.of_steps.tolist(), float(np.median(last_third))]

    def slowness_at(self, time_ns: float) -> float:
        """1 is the trace's usual pace. After its end, a lasting change stays and a brief spell does not."""
        return self._slowness[bisect_left(self._middles_ns, time_ns)]
