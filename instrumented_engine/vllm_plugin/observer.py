"""Turns what a vLLM scheduler does into our engine's records. It only reads."""

import itertools
import re
import time
from dataclasses import dataclass
from typing import Any

from instrumented_engine.clock import now_ns
from instrumented_engine.labels import ADAPTER, MAX_VALUE_CHARACTERS, PRIORITY, Labels
from instrumented_engine.records import Arrival, Departure, Kind, Preemption, Recorder, Status, Step, WaitReason

# Inside, an id gains a sample's number in front, and a prompt's number and a random suffix behind.
_INNER_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*)-\d+|(.*))-[0-9a-f]{8}", re.DOTALL)
_STATUSES: dict[str, Status] = {"abort": "aborted", "error": "failed"}


@dataclass
class _Followed:
    request: Any
    key: int
    computed_tokens: int = 0
    recomputes_until: int = 0
    counted_tokens: int = 0
    steps_in_flight: int = 0
    departure: Departure | None = None


class Observer:
    """With asynchronous scheduling several steps are in flight. Each is recorded when its output comes back."""

    def __init__(self, scheduler: Any, record: Recorder) -> None:
        self._scheduler = scheduler
        self._record = record
        self._keys, self._step_ids = itertools.count(), itertools.count()
        self._followed: dict[str, _Followed] = {}
        self._in_flight: dict[int, tuple[Step, list[_Followed]]] = {}
        self._preemptions: list[Preemption] = []
        self._refused_key: int | None = None
        self._inbox_read_ns = self._executed_ns = 0
        self._least_handoff_ns: int | None = None

    def arrived(self, request: Any) -> None:
        if request.request_id in self._followed:  # More input for an open session.
            return
        seen_ns = now_ns()
        arrival_ns = seen_ns - max(time.time_ns() - round(request.arrival_time * 1e9), 0)
        followed = self._followed[request.request_id] = _Followed(request, next(self._keys))
        # Equal token ids need not mean equal KV, nor does every kind of cache reuse whatever is equal.
        has_embeddings = getattr(request, "prompt_embeds", None) is not None
        is_text = request.prompt_token_ids is not None and not (request.mm_features or has_embeddings)
        is_plain = is_text and not request.lora_request
        self._record(
            Arrival(
                followed.key,
                callers_id(request.request_id),
                arrival_ns,
                None,
                self._queued_ns(arrival_ns, seen_ns),
                list(request.prompt_token_ids or [0] * request.num_prompt_tokens),
                request.cache_salt,
                (request.trace_headers or {}).get("traceparent"),
                explains_cache=is_plain and len(self._scheduler.kv_cache_config.kv_cache_groups) == 1,
                labels=self._labels(request),
                is_text=is_text,
            )
        )

    def refused_blocks(self, request: Any) -> None:
        self._refused_key = self._followed[request.request_id].key

    def preempted(self, request: Any) -> None:
        victim = self._followed[request.request_id]
        victim.recomputes_until = max(victim.recomputes_until, victim.computed_tokens)
        by_key = victim.key if self._refused_key is None else self._refused_key
        self._preemptions.append(Preemption(victim.key, by_key, request.num_computed_tokens))

    def scheduled(self, output: Any, start_ns: int) -> None:
        self._inbox_read_ns = start_ns
        if output.num_scheduled_tokens or self._preemptions:
            members = [self._followed[request_id] for request_id in output.num_scheduled_tokens]
            self._in_flight[id(output)] = self._describe(output, members, start_ns), members
        self._preemptions, self._refused_key = [], None

    def executed(self, output: Any) -> None:
        step, members = self._in_flight.pop(id(output), (None, []))
        if step is None:
            return
        self._executed_ns = now_ns()
        new_outputs = []
        for member in members:
            made_tokens = member.request.num_output_tokens
            new_outputs.append(max(made_tokens - member.counted_tokens, 0))
            member.counted_tokens = made_tokens
            member.steps_in_flight -= 1
        self._record(step._replace(step_id=next(self._step_ids), end_ns=self._executed_ns, output_tokens=new_outputs))
        for member, made_tokens in zip(members, new_outputs, strict=True):
            if member.departure and made_tokens:
                member.departure = member.departure._replace(end_ns=self._executed_ns)
            self._depart_if_done(member)

    def finished(self, request: Any) -> None:
        followed = self._followed.pop(request.request_id)
        reason, output = str(request.get_finished_reason()), list(request.output_token_ids)
        status = _STATUSES.get(reason, "ok")
        # The frontend finds stop strings, and ends the request as it would for a client that had left.
        if status == "aborted" and output and request.sampling_params and request.sampling_params.stop:
            status, reason = "ok", "stop_or_abort"
        followed.departure = Departure(followed.key, now_ns(), status, reason, output)
        self._depart_if_done(followed)

    def _labels(self, request: Any) -> Labels:
        """All that reaches the scheduler: vLLM's API server keeps `user` and the headers to itself."""
        labels: dict[str, str] = {}
        if request.lora_request:
            labels[ADAPTER] = request.lora_request.lora_name[:MAX_VALUE_CHARACTERS]
        if self._scheduler.scheduler_config.policy == "priority":
            labels[PRIORITY] = str(request.priority)[:MAX_VALUE_CHARACTERS]
        return tuple(labels.items())

    def _depart_if_done(self, followed: _Followed) -> None:
        """A request's last record must follow every step that it was in."""
        if followed.departure and not followed.steps_in_flight:
            self._record(followed.departure)

    def _queued_ns(self, arrival_ns: int, seen_ns: int) -> int:
        """An estimate. vLLM reads its inbox only between steps, and does not say when a request was put there."""
        least_ns = self._least_handoff_ns = min(seen_ns - arrival_ns, self._least_handoff_ns or seen_ns)
        if self._executed_ns <= max(arrival_ns, self._inbox_read_ns):  # It waited out no step.
            return seen_ns
        return min(max(arrival_ns + least_ns, self._inbox_read_ns), seen_ns)

    def _describe(self, output: Any, members: list[_Followed], start_ns: int) -> Step:
        scheduler, new_tokens = self._scheduler, list(output.num_scheduled_tokens.values())
        kinds: list[Kind] = []
        context_tokens = []
        for member, num_new in zip(members, new_tokens, strict=True):
            member.computed_tokens = member.request.num_computed_tokens  # vLLM has already added this step's.
            member.steps_in_flight += 1
            context_tokens.append(context := member.computed_tokens - num_new)
            is_prompt = context < member.request.num_prompt_tokens
            kinds.append("recompute" if context < member.recomputes_until else "prefill" if is_prompt else "decode")
        num_waiting = scheduler.get_request_counts()[1]
        return Step(
            step_id=-1,
            start_ns=start_ns,
            end_ns=start_ns,
            keys=[member.key for member in members],
            kinds=kinds,
            new_tokens=new_tokens,
            context_tokens=context_tokens,
            output_tokens=[],
            preemptions=self._preemptions,
            num_waiting=num_waiting,
            wait_reason=self._wait_reason(output) if num_waiting else "none",
            kv_blocks_used=round(scheduler.kv_cache_manager.usage * (scheduler.kv_cache_config.num_blocks - 1)),
            schedule_ns=now_ns() - start_ns,
        )

    def _wait_reason(self, output: Any) -> WaitReason | None:
        """None for those that we have no name for, such as a grammar being compiled or KV being fetched."""
        scheduler = self._scheduler
        if self._refused_key is not None:
            return "kv_blocks"
        if len(scheduler.running) >= getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs):
            return "max_seqs"
        budget_left = scheduler.max_num_scheduled_tokens - output.total_num_scheduled_tokens
        if not scheduler.scheduler_config.enable_chunked_prefill and scheduler.waiting:
            budget_left -= scheduler.waiting.peek_request().num_tokens - 1
        return "token_budget" if budget_left <= 0 else None


def callers_id(inner_id: str) -> str:
    found = _INNER_ID.fullmatch(inner_id)
    return found[1] or found[2] if found else inner_id
