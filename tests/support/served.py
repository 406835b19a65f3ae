"""A toy server, and what its clients see of it. Times are in milliseconds."""

import random
from dataclasses import dataclass, field

from tests.support.paper import MS, Paper

STEP_MS, TOKENS_PER_MS = 10, 20


@dataclass
class Call:
    sent: float | None
    """None if it is sent when another ends."""
    prompt: int = 100
    output: int = 40
    name: str = ""
    admitted: float | None = None
    done: int = 0
    tokens: list = field(default_factory=list)


def arrivals(number, gap_ms, seed=0):
    rng, now = random.Random(seed), 0
    return [
        Call(now := now + rng.expovariate(1 / gap_ms), rng.randint(50, 200), rng.randint(30, 90)) for _ in range(number)
    ]


def closed_loop(number, clients):
    calls = arrivals(number, 1)
    for call in calls[clients:]:
        call.sent = None
    return calls


def serve(calls, *, slots=1000, pool=10**9, budget=10**9, pauses=(), prompts_first=False):
    """`pool` is in tokens. Each pause is a time and a length."""
    now, running, pauses = 0, [], sorted(pauses)
    coming = sorted((call for call in calls if call.sent is not None), key=lambda call: call.sent)
    unsent = [call for call in calls if call.sent is None]
    while coming or running:
        now = now if running else max(now, coming[0].sent)
        while coming and coming[0].sent <= now and len(running) < slots:
            if sum(call.prompt + call.output for call in [*running, coming[0]]) > pool:
                break
            coming[0].admitted = now
            running.append(coming.pop(0))
        prompts, spent = [call for call in running if not call.tokens], 0
        for call in prompts:
            new = min(call.prompt - call.done, budget - spent)
            call.done, spent = call.done + new, spent + new
        now += STEP_MS + spent / TOKENS_PER_MS + (pauses.pop(0)[1] if pauses and pauses[0][0] <= now else 0)
        for call in list(prompts if prompts_first and prompts else running):
            call.tokens += [now] * (call.done == call.prompt)
            if len(call.tokens) == call.output:
                running.remove(call)
                if unsent:
                    unsent[0].sent = now + 0.1
                    coming.append(unsent.pop(0))
    return calls


def write_clients(path, calls, *, seen=lambda tokens: tokens, has_lengths=True, timings=()):
    """`seen` says when the tokens arrive. `timings` names the stages that the server reports."""
    paper = Paper(run="client", instance="client")
    for number, call in enumerate(calls):
        times = seen(call.tokens)
        stages = {
            "queue": call.admitted - call.sent,
            "prefill": call.tokens[0] - call.admitted,
            "decode": call.tokens[-1] - call.tokens[0],
        }
        attributes = {
            "gen_ai.response.id": call.name or f"r{number}",
            "tracekit.client.token_offsets_ns": [round((time - call.sent) * MS) for time in times],
            **({"gen_ai.usage.input_tokens": call.prompt} if has_lengths else {}),
            **{f"tracekit.client.server_{stage}_ns": round(stages[stage] * MS) for stage in timings},
        }
        paper.add("client_request", call.sent, times[-1] + 0.05, attributes)
    return paper.write(path)
