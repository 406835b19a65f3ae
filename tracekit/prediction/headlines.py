"""The metrics that a prediction is shown and judged by."""

from collections.abc import Mapping
from typing import Any

HEADLINES = {
    "ttft_p50_ms": "TTFT p50",
    "ttft_p99_ms": "TTFT p99",
    "itl_p50_ms": "ITL p50",
    "itl_p90_ms": "ITL p90",
    "itl_p99_ms": "ITL p99",
    "worst_gap_p99_ms": "worst gap p99",
    "e2e_p50_ms": "end-to-end p50",
    "e2e_p99_ms": "end-to-end p99",
    "output_tokens_per_s": "throughput",
}


def figure(all_metrics: Mapping[str, Any], name: str) -> float | None:
    """By a name like `ttft_p99_ms`."""
    if not name.endswith("_ms"):
        return all_metrics[name]  # type: ignore[no-any-return]
    latency, _, percentile = name.removesuffix("_ms").rpartition("_")
    return (all_metrics[f"{latency}_ms"] or {}).get(percentile)
