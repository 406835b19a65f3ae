"""The load on offer, from arrivals and lengths alone, so that traces and workloads are measured alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracekit.formats.workloads.request import Workload

_MAX_WINDOWS = 12


def describe_demand(
    arrivals_ns: Sequence[int],
    input_tokens: Sequence[int | None],
    output_tokens: Sequence[int | None],
    idle_ns: int = 0,
) -> dict[str, Any]:
    """Rates are totals from first to last arrival, less `idle_ns`. One unknown length makes its side unknown."""
    times_ns = np.array(arrivals_ns, dtype=np.int64) - min(arrivals_ns)
    duration_ns = int(times_ns.max())
    inputs, outputs = (
        None if None in side else np.array(side, dtype=np.int64) for side in (input_tokens, output_tokens)
    )
    width_ns = window_width_ns(duration_ns)

    def rates(chosen: Any, over_ns: int) -> dict[str, float | None]:
        totals = {
            "requests_per_s": len(times_ns[chosen]),
            "input_tokens_per_s": None if inputs is None else inputs[chosen].sum(),
            "output_tokens_per_s": None if outputs is None else outputs[chosen].sum(),
        }
        return {name: float(n * 1e9 / over_ns) if over_ns and n is not None else None for name, n in totals.items()}

    return {
        "requests": len(times_ns),
        "duration_s": duration_ns / 1e9,
        "idle_s": idle_ns / 1e9,
        **rates(slice(None), duration_ns - idle_ns),
        "input_tokens": None if inputs is None else _distribution(inputs),
        "output_tokens": None if outputs is None else _distribution(outputs),
        "one_token_requests": sum(length == 1 for length in output_tokens),
        "distinct_arrivals": len(np.unique(times_ns)),
        "longest_arrival_gap_s": float(np.diff(np.sort(times_ns)).max(initial=0)) / 1e9,
        "window_s": width_ns / 1e9,
        "windows": [
            {"start_s": index * width_ns / 1e9, **rates(times_ns // width_ns == index, width_ns)}
            for index in range(duration_ns // width_ns + 1)
        ],
    }


def window_width_ns(duration_ns: int) -> int:
    """Equal windows that just cover the arrivals, so that the last is as full as the others."""
    return math.ceil((duration_ns + 1) / _MAX_WINDOWS) if duration_ns else 10**9


def workload_capacity(workload: Workload) -> dict[str, Any]:
    report = describe_demand(
        [request.arrival_ns for request in workload],
        [request.input_tokens for request in workload],
        [request.output_tokens for request in workload],
    )
    cannot_tell = ["Concurrency, KV use, latency and headroom: run the workload, and give capacity its trace."]
    if report["input_tokens"] is None:
        cannot_tell.append("Prompt lengths: text has no length in tokens until a model's tokenizer has seen it.")
    if not all(request.ignore_eos for request in workload):
        cannot_tell.append("True output lengths: those shown are limits, and a model may stop sooner.")
    return {"source": "workload", **report, "prefix_reuse": _prefix_reuse(workload), "cannot_tell": cannot_tell}


def _distribution(lengths: Any) -> dict[str, float]:
    p50, p90, p99 = np.percentile(lengths, [50, 90, 99]).tolist()
    return {
        "p50": p50,
        "p90": p90,
        "p99": p99,
        "min": int(lengths.min()),
        "max": int(lengths.max()),
        "total": int(lengths.sum()),
    }


def _prefix_reuse(workload: Workload) -> dict[str, float] | None:
    """What a cache of unbounded size could reuse: each prompt's leading parts that an earlier one had."""
    seen: set[str] = set()
    reusable_tokens = 0
    for request in workload:
        for part in request.parts:
            if part.name not in seen:
                break
            reusable_tokens += part.tokens
        seen.update(part.name for part in request.parts)
    total_tokens = sum(request.input_tokens or 0 for request in workload)
    if not seen or not total_tokens:
        return None
    return {
        "blocks": sum(len(request.parts) for request in workload),
        "distinct_blocks": len(seen),
        "reusable_tokens": reusable_tokens,
        "reusable_share": reusable_tokens / total_tokens,
    }
