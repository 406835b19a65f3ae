"""Turns any workload into one with conversations, tenants, or a tenant that sends a burst."""

import random
from dataclasses import replace
from itertools import count
from typing import Any

from tracekit.errors import TracekitError
from tracekit.experiments.calibration import prose
from tracekit.formats.workloads.request import MAX_TOKENS, Request, Workload

_QUESTION_TOKENS = 16


def with_turns(workload: Workload, num_turns: int, gap_ns: int) -> Workload:
    """Each request opens a conversation. A later turn is the one before it, a made-up answer, and a question."""
    if num_turns == 1:
        return workload
    if any(request.conversation_id for request in workload):
        raise TracekitError("--turns makes conversations, and this workload has its own already")
    turns = []
    for row, opening in enumerate(workload):
        request = replace(opening, conversation_id=f"conversation-{row + 1}")
        turns.append(request)
        for turn in range(2, num_turns + 1):
            request_id = opening.request_id and f"{opening.request_id}-turn-{turn}"
            request = _continued(request, random.Random(f"{row} {turn}"))
            request = replace(request, request_id=request_id, arrival_ns=request.arrival_ns + gap_ns)
            turns.append(request)
    return _in_order(turns)


def with_tenants(workload: Workload, num_tenants: int) -> Workload:
    """Requests that have no user are dealt out evenly, a conversation at a time."""
    rng = random.Random(0)
    hand: list[int] = []
    owners: dict[str | int, str] = {r.conversation_id: r.user for r in workload if r.conversation_id and r.user}
    dealt = []
    for row, request in enumerate(workload):
        if not request.user and (request.conversation_id or row) not in owners:
            # Shuffled, or a router that takes turns as well would give each tenant a replica of its own.
            hand = hand or rng.sample(range(num_tenants), min(num_tenants, len(workload)))
            owners[request.conversation_id or row] = f"tenant-{hand.pop() + 1}"
        dealt.append(request if request.user else replace(request, user=owners[request.conversation_id or row]))
    return dealt


def with_burst(workload: Workload, num_requests: int) -> Workload:
    """One more tenant sends that many at once, with the middle arrival. They are as long as the workload's own."""
    users = {request.user for request in workload}
    user = next(name for number in count(len(users - {None}) + 1) if (name := f"tenant-{number}") not in users)
    at_ns = workload[len(workload) // 2].arrival_ns
    burst = [
        replace(request, request_id=f"burst-{index}", arrival_ns=at_ns, user=user, conversation_id=None)
        for index, request in enumerate(random.Random(0).choices(workload, k=num_requests))
    ]
    return _in_order(workload + burst)


def _continued(request: Request, rng: random.Random) -> Request:
    num_tokens = request.output_tokens + _QUESTION_TOKENS
    prompt: Any = request.prompt
    if prompt is None:
        assert request.input_tokens is not None
        if request.input_tokens + num_tokens >= MAX_TOKENS:
            raise TracekitError(f"--turns would make a prompt of {MAX_TOKENS:,} tokens or more")
        return replace(request, input_tokens=request.input_tokens + num_tokens)
    if isinstance(prompt, str):
        return replace(request, prompt=f"{prompt}\n{prose(num_tokens, rng)}")
    if prompt and isinstance(prompt[0], dict):
        answer = {"role": "assistant", "content": prose(request.output_tokens, rng)}
        return replace(request, prompt=[*prompt, answer, {"role": "user", "content": prose(_QUESTION_TOKENS, rng)}])
    prompt = prompt + rng.choices(prompt or [0], k=num_tokens)  # Its own ids are the ones known to be valid.
    return replace(request, prompt=prompt, input_tokens=len(prompt))


def _in_order(workload: Workload) -> Workload:
    return sorted(workload, key=lambda request: request.arrival_ns)
