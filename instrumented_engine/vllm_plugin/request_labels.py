"""A request's labels, from what reaches vLLM's scheduler. Its API server keeps `user` and most headers to itself."""

import logging
import os
from typing import Any

from instrumented_engine.errors import EngineError
from instrumented_engine.labels import (
    ADAPTER,
    CONVERSATION,
    MAX_LABELS,
    MAX_VALUE_CHARACTERS,
    PRIORITY,
    USER,
    Labels,
    require_label_name,
)
from instrumented_engine.telemetry.carried import carried_entries

_VARIABLE = "TRACEKIT_LABELS"
_USUAL = {"user": USER, USER: USER, CONVERSATION: CONVERSATION}
_MOST_CHOSEN = MAX_LABELS - len([USER, CONVERSATION, ADAPTER, PRIORITY, "salted", "structured", "kv_transfer"])


class RequestLabels:
    """Of what callers send, only the entries that the operator has named are recorded: others may hold anything."""

    def __init__(self, policy: str, logger: logging.Logger) -> None:
        self._has_priorities = policy == "priority"
        self._label_of = dict(_USUAL)
        try:
            self._label_of |= _chosen(os.environ.get(_VARIABLE, ""))
        except EngineError as error:
            logger.warning("tracekit: %s is ignored: %s", _VARIABLE, error)

    def of(self, request: Any) -> Labels:
        labels = {CONVERSATION: getattr(request, "session_id", None)}
        extra = getattr(getattr(request, "sampling_params", None), "extra_args", None) or {}
        # Headers win over the body: a gateway sets the one, and any client the other.
        for entries in (extra, carried_entries(request.trace_headers or {})):
            labels |= {label: entries[name] for name, label in self._label_of.items() if _is_value(entries.get(name))}
        labels |= {
            ADAPTER: request.lora_request and request.lora_request.lora_name,
            PRIORITY: request.priority if self._has_priorities else None,
            "tracekit.request.salted": "true" if request.cache_salt else None,
            "tracekit.request.structured": "true" if getattr(request, "structured_output_request", None) else None,
            "tracekit.request.kv_transfer": _side(getattr(request, "kv_transfer_params", None)),
        }
        return tuple((name, str(value)[:MAX_VALUE_CHARACTERS]) for name, value in labels.items() if _is_value(value))


def _chosen(text: str) -> dict[str, str]:
    """From `NAME=LABEL` or `NAME`, with commas between."""
    label_of = {}
    for pair in filter(str.strip, text.split(",")):
        name, _, label = (part.strip() for part in pair.partition("="))
        require_label_name(label or name)
        label_of[name] = label or name
    if len(set(label_of.values()) - set(_USUAL.values())) > _MOST_CHOSEN:
        raise EngineError(f"it can add {_MOST_CHOSEN} labels at most")
    return label_of


def _is_value(value: object) -> bool:
    return isinstance(value, str | int) and value != ""


def _side(transfer: object) -> str | None:
    """Of separate pools, as a proxy marks its two requests."""
    if not isinstance(transfer, dict):
        return None
    return "receives" if transfer.get("do_remote_prefill") else "sends" if transfer.get("do_remote_decode") else None
