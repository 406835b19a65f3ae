"""Rebuilds prompts that share what the recorded ones shared, though no token was recorded."""

from typing import Any

from tracekit.formats.workloads.request import Part, Request
from tracekit.prediction.incident import Recorded


def rebuild(found: list[dict[str, Any]], origin_ns: int) -> list[Recorded]:
    """Each prompt is the start of the one that it shared most with, and then tokens of its own."""
    parts_of: dict[tuple[str, int], list[Part]] = {}
    rebuilt = []
    for request in found:
        length, output_tokens = request["input_tokens"], max(request["output_tokens"] or 1, 1)
        parent = request["instance"], request["shares_with_key"]
        shared_tokens = 0 if parent[1] is None else min(max(request["shared_tokens"] or 0, 0), length)
        parts = _first_tokens(parts_of.get(parent) or [Part(f"unseen {parent}", shared_tokens)], shared_tokens)
        own = f"request {request['request_no']}"
        if request["miss_reason"] == "diverged":  # So that a replay finds the same miss.
            parts += [Part(own, 1), Part("after the edit", max(request["lost_tokens"] or 0, 0))]
        parts_of[request["instance"], request["key"]] = parts = [*parts, Part(own, length + output_tokens)]
        queued_ns = request["queued_ns"] or request["tokenized_ns"] or request["start_ns"]
        has_ended = request["status"] == "ok" and request["last_token_ns"] and not request["lacks_tokens"]
        cached_tokens = min(max(request["cached_tokens"] or 0, 0), length - 1)
        rebuilt.append(
            Recorded(
                request=Request(
                    request_id=request["request_id"],
                    arrival_ns=request["start_ns"] - origin_ns,
                    input_tokens=length,
                    output_tokens=output_tokens,
                    parts=tuple(_first_tokens(parts, length)),
                ),
                frontend_ns=max(queued_ns - request["start_ns"], 0),
                delivery_ns=max(request["end_ns"] - request["last_token_ns"], 0) if has_ended else 0,
                outside_ns=request["outside_ns"],
                cached_tokens=cached_tokens,
                own_part=own,
                is_scored=request["is_scored"],
                remote_tokens=min(max(request["remote_tokens"] or 0, 0), length - 1 - cached_tokens),
                held_ns=request["held_ns"],
                drafts=request.get("drafts", ()),
            )
        )
    return rebuilt


def _first_tokens(parts: list[Part], num_tokens: int) -> list[Part]:
    kept = []
    for part in parts:
        if (taken := min(part.tokens, num_tokens)) > 0:
            kept.append(Part(part.name, taken))
            num_tokens -= taken
    return kept
