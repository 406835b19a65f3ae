"""One row of a workload, and the ways to shrink a workload to fit a small machine."""

import math
import random
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tracekit.errors import TracekitError

MAX_TOKENS = 10_000_000


class Part(NamedTuple):
    """A stretch of a prompt. Parts with equal names hold equal tokens, in whichever request."""

    name: str
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Request:
    """The prompt is `prompt` if given; otherwise it is `parts`, then tokens of its own up to `input_tokens`.

    The turns of a conversation have those tokens in common, so that a longer turn begins with a shorter one.
    """

    arrival_ns: int
    output_tokens: int
    input_tokens: int | None = None
    parts: tuple[Part, ...] = ()
    prompt: str | list[int] | list[dict[str, Any]] | None = None
    request_id: str | None = None
    ignore_eos: bool = True
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    cache_salt: str | None = None
    keep_last_tokens: int | None = None
    user: str | None = None
    conversation_id: str | None = None

    @property
    def labels(self) -> dict[str, str]:
        labels = {"user.id": self.user, "gen_ai.conversation.id": self.conversation_id}
        return {name: value for name, value in labels.items() if value}


Workload = list[Request]


def synthetic_prompt(request: Request, row: int, vocab_size: int) -> list[int]:
    """The same tokens on every run, so that a replay meets the same cache hits."""
    assert request.input_tokens is not None
    seeds = [(f"part {part.name}", part.tokens) for part in request.parts]
    owner = f"conversation {request.conversation_id!a}" if request.conversation_id else f"row {row}"
    seeds.append((owner, request.input_tokens - sum(part.tokens for part in request.parts)))
    return [token for seed, length in seeds for token in random.Random(seed).choices(range(vocab_size), k=length)]


def reshape(
    workload: Workload, *, first: int | None, time_scale: float, input_scale: float, output_scale: float
) -> Workload:
    """Real prompts keep their length: `input_scale` applies to rows that only give one."""
    if first is not None and first < 1:
        raise TracekitError(f"--first must be at least 1, not {first}")
    if not 0 <= time_scale < math.inf:
        raise TracekitError(f"--time-scale must be 0 or more, not {time_scale}")
    for scale in (input_scale, output_scale):
        if not 0 < scale < math.inf:
            raise TracekitError(f"a length scale must be above 0, not {scale}")
    return [
        replace(
            _scale_prompt(request, input_scale),
            arrival_ns=round(request.arrival_ns * time_scale),
            output_tokens=max(1, round(request.output_tokens * output_scale)),
        )
        for request in workload[:first]
    ]


def _scale_prompt(request: Request, scale: float) -> Request:
    if request.prompt is not None or request.input_tokens is None:
        return request
    # Scaling the boundaries, not the parts, keeps shared prefixes equal and the total right.
    boundaries = [round(end * scale) for end in accumulate((part.tokens for part in request.parts), initial=0)]
    parts = (
        Part(part.name, end - start) for part, (start, end) in zip(request.parts, pairwise(boundaries), strict=True)
    )
    input_tokens = max(min(request.input_tokens, 1), round(request.input_tokens * scale))
    return replace(request, parts=tuple(parts), input_tokens=input_tokens)
