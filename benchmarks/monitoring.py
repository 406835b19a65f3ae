"""What vLLM's /metrics and log would have shown of a simulated engine, so that their diagnosis has a known truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np

_LATENCY_EDGES = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480)
_GAP_EDGES = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TTFT_EDGES = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKEN_EDGES = (1, *(2**power for power in range(3, 15)))
_LOG_PERIOD_S = 10


class Served(NamedTuple):
    """Times are in seconds into the run."""

    queued_s: float
    admitted_s: float
    tokens_s: Sequence[float]
    input_tokens: int
    cached_tokens: int
    preemptions_s: Sequence[float] = ()


class Stepped(NamedTuple):
    end_s: float
    running: int
    waiting: int
    deferred: int
    kv_share: float


@dataclass
class Monitored:
    name: str
    epoch_s: float
    requests: Sequence[Served]
    steps: Sequence[Stepped]
    max_seqs: int
    kv_tokens: int

    def __post_init__(self) -> None:
        served = [one for one in self.requests if one.tokens_s]
        queued, admitted, first, last, inputs, cached, outputs = np.array(
            [(*one[:2], one.tokens_s[0], one.tokens_s[-1], *one[3:5], len(one.tokens_s)) for one in served]
        ).T
        tokens_s = np.concatenate([one.tokens_s for one in served])
        moments = [np.unique(one.tokens_s) for one in served]
        step_ends_s, places = np.unique(np.append(tokens_s, first), return_inverse=True)
        preemptions_s = np.array([at_s for one in served for at_s in one.preemptions_s])
        self._counters = {
            "request_success": (last, np.ones(len(last))),
            "prompt_tokens": (first, inputs),
            "prompt_tokens_cached": (first, cached),
            "generation_tokens": (tokens_s, np.ones(len(tokens_s))),
            "num_preemptions": (preemptions_s, np.ones(len(preemptions_s))),
        }
        gaps = np.concatenate([one[1:] for one in moments]), np.concatenate([np.diff(one) for one in moments])
        step_tokens = np.bincount(places, np.append(np.ones(len(tokens_s)), inputs - cached))
        self._histograms = {
            "time_to_first_token_seconds": (first, first - queued, _TTFT_EDGES),
            "inter_token_latency_seconds": (*gaps, _GAP_EDGES),
            "request_time_per_output_token_seconds": (last, (last - first) / np.maximum(outputs - 1, 1), _GAP_EDGES),
            "e2e_request_latency_seconds": (last, last - queued, _LATENCY_EDGES),
            "request_queue_time_seconds": (last, admitted - queued, ()),
            "request_prefill_time_seconds": (last, first - admitted, _LATENCY_EDGES),
            "request_decode_time_seconds": (last, last - first, ()),
            "iteration_tokens_total": (step_ends_s, step_tokens, _TOKEN_EDGES),
        }
        self._queued_s, self._last_s = np.sort(queued), np.sort(last)
        self._step_ends_s = np.array([step.end_s for step in self.steps])

    def page(self, at_s: float, *, is_stamped: bool = False) -> str:
        """As the server gives it; or stamped, as it comes from Prometheus."""
        own = f'instance="{self.name}",' * is_stamped + 'engine="0",model_name="m"'
        stamp = f" {round(1000 * (self.epoch_s + at_s))}" * is_stamped
        return "".join(f"vllm:{name}{{{own}{labels}}} {value}{stamp}\n" for name, labels, value in self._samples(at_s))

    def log(self, until_s: float) -> str:
        lines = [(0.0, f"non-default args: {{'max_num_seqs': {self.max_seqs}}}")]
        for at_s in np.arange(_LOG_PERIOD_S, until_s + _LOG_PERIOD_S, _LOG_PERIOD_S):
            gained = {
                name: self._count(name, at_s) - self._count(name, at_s - _LOG_PERIOD_S) for name in self._counters
            }
            step, computed = self._step(at_s), gained["prompt_tokens"] - gained["prompt_tokens_cached"]
            hit_share = self._count("prompt_tokens_cached", at_s) / max(self._count("prompt_tokens", at_s), 1)
            text = (
                f"Engine 000: Avg prompt throughput: {computed / _LOG_PERIOD_S:.1f} tokens/s, "
                f"Avg generation throughput: {gained['generation_tokens'] / _LOG_PERIOD_S:.1f} tokens/s, "
                f"Running: {step.running} reqs, Waiting: {step.waiting} reqs, "
                + f"Deferred: {step.deferred} reqs, " * bool(step.deferred)
                + f"Preemptions: {gained['num_preemptions']:.0f}, " * bool(gained["num_preemptions"])
                + f"GPU KV cache usage: {step.kv_share:.1%}, Prefix cache hit rate: {hit_share:.1%}"
            )
            lines += [(at_s, text)] * bool(step.running or gained["generation_tokens"])
        stamped = ((datetime.fromtimestamp(self.epoch_s + at_s), text) for at_s, text in lines)
        return "".join(
            f"(APIServer pid=1) INFO {moment:%m-%d %H:%M:%S} [loggers.py:1] {text}\n" for moment, text in stamped
        )

    def _samples(self, at_s: float) -> Iterator[tuple[str, str, float]]:
        step = self._step(at_s)
        yield "num_requests_running", "", step.running
        yield "num_requests_waiting", "", step.waiting
        yield "num_requests_waiting_by_reason", ',reason="deferred"', step.deferred
        yield "kv_cache_usage_perc", "", step.kv_share
        yield "cache_config_info", f',enable_prefix_caching="True",kv_cache_size_tokens="{self.kv_tokens}"', 1
        for name in self._counters:
            yield f"{name}_total", "", self._count(name, at_s)
        for name, (times_s, values, edges) in self._histograms.items():
            so_far = values[times_s <= at_s]
            for edge in (*edges, np.inf):
                yield f"{name}_bucket", f',le="{edge}"'.replace("inf", "+Inf"), int((so_far <= edge).sum())
            yield f"{name}_count", "", len(so_far)
            yield f"{name}_sum", "", so_far.sum()

    def _count(self, name: str, at_s: float) -> float:
        times_s, amounts = self._counters[name]
        return float(amounts[times_s <= at_s].sum())

    def _step(self, at_s: float) -> Stepped:
        """The gauges change only as a step ends."""
        ended = self._step_ends_s.searchsorted(at_s, "right")
        is_idle = not ended or self._queued_s.searchsorted(at_s, "right") == self._last_s.searchsorted(at_s, "right")
        return Stepped(at_s, 0, 0, 0, 0) if is_idle else self.steps[int(ended) - 1]
