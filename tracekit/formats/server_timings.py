"""A server's own timings of one response, as attributes of its client's span."""

from typing import Any

_MOST_MS = 1e10
_STAGES = {
    # llama.cpp's `timings`. It does not say how long a request waited for its slot.
    "prompt_ms": "prefill",
    "predicted_ms": "decode",
    # vLLM's `metrics`. Its TTFT counts from scheduling, and so leaves the queue out.
    "queue_time_ms": "queue",
    "time_to_first_token_ms": "prefill",
    "generation_time_ms": "decode",
}


def server_timings(reported: Any) -> dict[str, int]:
    """Other servers use the same two names for other things, so what is not understood is passed over."""
    fields = reported.items() if isinstance(reported, dict) else ()
    return {
        f"tracekit.client.server_{_STAGES[name]}_ns": round(ms * 1e6)
        for name, ms in fields
        if name in _STAGES and type(ms) in (int, float) and 0 <= ms < _MOST_MS
    }
