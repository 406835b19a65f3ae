"""A small fleet behind a router, with hooks for planting faults. Times are in milliseconds.

A step takes 10 ms, and 0.25 ms more for each request and 0.02 ms for each prompt token.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from tests.support.paper import EPOCH_NS, MS, Paper


@dataclass(eq=False)
class Sent:
    at_ms: float
    prompt: int = 100
    output: int = 30
    labels: dict = field(default_factory=dict)
    replica: int | None = None
    held_ms: float = 0
    extra_ms: float = 0
    """In its first step."""
    cached: int = 0
    patience_ms: float | None = None
    tokens_ms: list = field(default_factory=list)
    admitted_ms: float | None = None


def traffic(per_s, until_s, since_s=0, seed=0, **fields):
    rng, at_ms, sent = random.Random(seed), 1000 * since_s, []
    while (at_ms := at_ms + rng.expovariate(per_s / 1000)) < 1000 * until_s:
        lengths = {"prompt": rng.randint(50, 150), "output": rng.randint(15, 45)}
        sent.append(Sent(at_ms, **lengths | fields))
    return sent


def at_s(ns):
    return (ns - EPOCH_NS) / 1e9


@dataclass
class Fleet:
    replicas: int = 1
    slots: int = 16
    step_ms: object = None
    """Given the replica, the time in seconds, the batch and the sound time."""
    hold_reason: str | None = None
    drafts: tuple = (0, 0)
    """How many, and the chance that each is accepted."""
    resources: dict = field(default_factory=dict)

    def run(self, sent):
        self.sent, self.steps = defaultdict(list), defaultdict(list)
        for number, request in enumerate(sorted(sent, key=lambda one: one.at_ms)):
            self.sent[number % self.replicas if request.replica is None else request.replica].append(request)
        for replica, own in self.sent.items():
            self._serve(replica, own)
        return self

    def write(self, path, without_steps=()):
        for replica, own in self.sent.items():
            paper = self._paper(replica)
            for key, one in enumerate(own):
                usage = {"gen_ai.usage.input_tokens": one.prompt, "gen_ai.usage.cache_read.input_tokens": one.cached}
                paper.request(
                    key, one.at_ms, one.tokens_ms[-1], queue=(one.at_ms, one.admitted_ms), out=one.output,
                    request_id=f"{replica}-{key}", **usage, **one.labels,
                )  # fmt: skip
                if one.patience_ms:
                    self._add_client(paper, f"{replica}-{key}", one)
            for start_ms, end_ms, members, facts in () if replica in without_steps else self.steps[replica]:
                paper.step(start_ms, end_ms, *members, **facts)
            paper.write(path)
        return path

    def write_as_vllm(self, path):
        for replica, own in self.sent.items():
            paper = self._paper(replica)
            for key, one in enumerate(own):
                first_ms, last_ms = one.tokens_ms[0], one.tokens_ms[-1]
                times_ms = {"time_to_first_token": first_ms - one.at_ms, "e2e": last_ms - one.at_ms}
                times_ms["time_in_queue"] = one.admitted_ms - one.at_ms
                attributes = {f"gen_ai.latency.{name}": ms / 1000 for name, ms in times_ms.items()}
                attributes |= {"gen_ai.usage.prompt_tokens": one.prompt, "gen_ai.usage.completion_tokens": one.output}
                paper.add("llm_request", one.at_ms, last_ms, attributes | {"gen_ai.request.id": f"r{replica}-{key}"})
            paper.write(path)
        return path

    def _paper(self, replica):
        paper = Paper(instance=f"id-{replica}", max_seqs=self.slots, token_budget=4096)
        paper.resource |= {"host.name": f"node-{replica}", **self.resources.get(replica, {})}
        return paper

    def _add_client(self, paper, request_id, one):
        seen_ms = [ms - one.at_ms for ms in one.tokens_ms if ms - one.at_ms <= one.patience_ms]
        has_all = len(seen_ms) == one.output
        attributes = {
            "gen_ai.response.id": request_id,
            "tracekit.request.status": "ok" if has_all else "aborted",
            "tracekit.client.token_offsets_ns": [round(ms * MS) for ms in seen_ms],
        }
        paper.add("client_request", one.at_ms, one.at_ms + (seen_ms[-1] if has_all else one.patience_ms), attributes)

    def _serve(self, replica, own):
        rng, keys = random.Random(replica), {one: key for key, one in enumerate(own)}
        now_ms, pending, running = 0, list(own), []
        while pending or running:
            if not running:
                now_ms = max(now_ms, min(one.at_ms + one.held_ms for one in pending[:50]))
            waiting = list(takewhile(lambda one, now_ms=now_ms: one.at_ms <= now_ms, pending))
            for one in [one for one in waiting if one.at_ms + one.held_ms <= now_ms][: self.slots - len(running)]:
                one.admitted_ms = now_ms
                running.append(one)
                pending.remove(one)
            left = [one for one in waiting if one.admitted_ms is None]
            reason = "none" if not left else "max_seqs" if len(running) == self.slots else self.hold_reason
            members = [self._member(keys[one], one, rng) for one in running]
            starting = [one for one in running if not one.tokens_ms]
            step_ms = (
                10 + 0.25 * len(running) + sum(0.02 * (one.prompt - one.cached) + one.extra_ms for one in starting)
            )
            step_ms = self.step_ms(replica, now_ms / 1000, len(running), step_ms) if self.step_ms else step_ms
            end_ms = now_ms + step_ms * rng.lognormvariate(0, 0.02)
            facts = {"num_waiting": len(left), "wait_reason": reason}
            self.steps[replica].append((now_ms, end_ms, members, facts))
            for one, member in zip(running, members, strict=True):
                one.tokens_ms += [end_ms] * member[-1]
            now_ms, running = end_ms + 0.05, [one for one in running if len(one.tokens_ms) < one.output]

    def _member(self, key, one, rng):
        if not one.tokens_ms:
            return key, "prefill", one.prompt - one.cached, one.cached, 1
        (drafts, chance), made = self.drafts, 1
        while made <= drafts and rng.random() < chance:
            made += 1
        done = len(one.tokens_ms)
        return key, "decode", 1 + drafts, one.prompt + done - 1, min(made, one.output - done)


def one_bad_minute(path, per_s=0.6):
    """Four replicas for twenty minutes. From 12:10 to 12:40 in, tenant `bulk` floods node-2 with long prompts."""
    tenants = ("acme", "globex", "initech")
    usual = [traffic(per_s / 3, 1200, seed=seed, labels={"user.id": name}) for seed, name in enumerate(tenants)]
    usual.append(traffic(2, 790, 700, seed=5, labels={"user.id": "acme"}))
    flood = traffic(9, 760, 730, seed=9, prompt=4000, output=60, replica=2, labels={"user.id": "bulk"})
    return Fleet(replicas=4).run([*(one for own in usual for one in own), *flood]).write(path)
