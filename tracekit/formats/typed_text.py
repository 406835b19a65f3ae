"""Gives attributes back their types, where a backend has stored them as text. Only the name says which had one."""

import json
from contextlib import suppress
from typing import Any

_TYPED_PREFIXES = ("tracekit.", "gen_ai.usage.", "gen_ai.latency.", "gen_ai.response.finish_reasons")
# These may look like numbers.
_ALWAYS_TEXT = {
    *("tracekit.run.name", "tracekit.instance.life", "tracekit.transfer.to_instance"),
    *("tracekit.request.adapter", "tracekit.request.priority", "tracekit.engine.name", "tracekit.engine.version"),
    "tracekit.device.name",
}
_TYPED = {
    *("gen_ai.request.max_tokens", "gen_ai.request.n", "gen_ai.request.top_k", "process.pid"),
    *("pid", "tp_rank", "pp_rank", "dp_rank", "decode_ct", "batch_size"),  # SGLang's.
}
# Go writes 1.0 as 1.
_REAL_PREFIXES = ("gen_ai.latency.", "gen_ai.request.temperature", "gen_ai.request.top_p", "tracekit.device.peak_")


def revived(key: str, value: Any) -> Any:
    """A number, flag or list that was stored as its JSON. Ids and labels stay text, even if they look like numbers."""
    if not isinstance(value, str) or key in _ALWAYS_TEXT:
        return value
    if key in _TYPED or key.startswith(_TYPED_PREFIXES + _REAL_PREFIXES):
        with suppress(ValueError, RecursionError, OverflowError):
            typed = json.loads(value.lower() if value in ("True", "False") else value, parse_constant=int)
            if type(typed) is int and key.startswith(_REAL_PREFIXES):
                return float(typed)
            if isinstance(typed, (float, list)) or (isinstance(typed, int) and abs(typed) < 2**63):
                return typed
    return value
