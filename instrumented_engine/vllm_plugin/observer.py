"""Turns what a vLLM scheduler does into our engine's records. It only reads."""

import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from instrumented_engine.clock import now_ns
from instrumented_engine.labels import Labels
from instrumented_engine.records import Arrival, Departure, Fetch, Kind, Preemption, Recorder, Status, Step
from instrumented_engine.vllm_plugin.waiting import WaitingRoom

# Inside, an id gains a sample's number in front, and a prompt's number and a random suffix behind.
_INNER_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*)-\d+|(.*))-[0-9a-f]{8}", re.DOTALL)
_STATUSES: dict[str, Status] = {"abort": "aborted", "error": "failed"}
# So that a long wait shows while it lasts.
_LONGEST_STANDSTILL_NS = 1_000_000_000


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

    def __init__(self, scheduler: Any, record: Recorder, labels_of: Callable[[Any], Labels]) -> None:
        self._scheduler = scheduler
        self._record = record
        self._labels_of = labels_of
        self._waiting = WaitingRoom(scheduler)
        self._standstill: Step | None = None
        self._keys, self._step_ids = itertools.count(), itertools.count()
        self._followed: dict[str, _Followed] = {}
        self._in_flight: dict[int, tuple[Step, list[_Followed]]] = {}
        self._preemptions: list[Preemption] = []
        self._refused_key: int | None = None
        self._inbox_read_ns = self._executed_ns = 0
        self._least_handoff_ns = 2**63

    def arrived(self, request: Any) -> None:
        if request.request_id in self._followed:  # More input for an open session.
            return
        self._end_standstill(seen_ns := now_ns())
        self._waiting.enter(request)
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
                labels=self._labels_of(request),
                is_text=is_text,
            )
        )

    def refused_blocks(self, request: Any) -> None:
        self._refused_key = self._followed[request.request_id].key

    def looked_up(self, request: Any, answer: tuple[int | None, bool]) -> None:
        if answer[0] is None:
            self._waiting.note_lookup(request)

    def preempted(self, request: Any) -> None:
        self._waiting.enter(request)
        victim = self._followed[request.request_id]
        victim.recomputes_until = max(victim.recomputes_until, victim.computed_tokens)
        by_key = victim.key if self._refused_key is None else self._refused_key
        self._preemptions.append(Preemption(victim.key, by_key, request.num_computed_tokens))

    def scheduled(self, output: Any, start_ns: int) -> None:
        self._inbox_read_ns = start_ns
        if output.num_scheduled_tokens or self._preemptions:
            self._end_standstill(start_ns)
            members = [self._followed[request_id] for request_id in output.num_scheduled_tokens]
            self._in_flight[id(output)] = self._describe(output, members, start_ns), members
        elif self._waiting and not self._in_flight:
            self._stand_still(self._describe(output, [], start_ns))
        self._preemptions, self._refused_key = [], None
        self._waiting.forget_lookups()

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
        self._end_standstill(now_ns())
        self._waiting.leave(request)
        followed = self._followed.pop(request.request_id)
        reason, output = str(request.get_finished_reason()), list(request.output_token_ids)
        status = _STATUSES.get(reason, "ok")
        # The frontend finds stop strings, and ends the request as it would for a client that had left.
        if status == "aborted" and output and request.sampling_params and request.sampling_params.stop:
            status, reason = "ok", "stop_or_abort"
        followed.departure = Departure(followed.key, now_ns(), status, reason, output)
        self._depart_if_done(followed)

    def _stand_still(self, step: Step) -> None:
        """With nothing that can run, vLLM tries again every millisecond. That time becomes one empty step."""
        if (ongoing := self._standstill) and (
            ongoing.wait_reason != step.wait_reason or step.start_ns - ongoing.start_ns > _LONGEST_STANDSTILL_NS
        ):
            self._end_standstill(step.start_ns)
        self._standstill = self._standstill or step

    def _end_standstill(self, end_ns: int) -> None:
        if self._standstill:
            self._record(self._standstill._replace(step_id=next(self._step_ids), end_ns=end_ns))
            self._standstill = None

    def _note_fetch(self, followed: _Followed, context_tokens: int) -> None:
        """By what it really starts with, since a fetch can fail in part."""
        stats = getattr(followed.request, "prefill_stats", None)
        if stats and stats.num_external_cached_tokens and context_tokens > stats.num_local_cached_tokens:
            self._record(Fetch(followed.key, context_tokens - stats.num_local_cached_tokens))

    def _depart_if_done(self, followed: _Followed) -> None:
        """A request's last record must follow every step that it was in."""
        if followed.departure and not followed.steps_in_flight:
            self._record(followed.departure)

    def _queued_ns(self, arrival_ns: int, seen_ns: int) -> int:
        """An estimate. vLLM reads its inbox only between steps, and does not say when a request was put there."""
        least_ns = self._least_handoff_ns = min(seen_ns - arrival_ns, self._least_handoff_ns)
        if self._executed_ns <= max(arrival_ns, self._inbox_read_ns):  # It waited out no step.
            return seen_ns
        return min(max(arrival_ns + least_ns, self._inbox_read_ns), seen_ns)

    def _describe(self, output: Any, members: list[_Followed], start_ns: int) -> Step:
        scheduler, new_tokens = self._scheduler, list(output.num_scheduled_tokens.values())
        kinds: list[Kind] = []
        context_tokens = []
        for member, num_new in zip(members, new_tokens, strict=True):
            request = member.request
            context_tokens.append(context := request.num_computed_tokens - num_new)  # vLLM has added this step's.
            if not member.computed_tokens:
                self._note_fetch(member, context)
            self._waiting.leave(request)
            member.computed_tokens = context + num_new
            member.steps_in_flight += 1
            # What it had computed may have ended in drafts, which were thrown away.
            is_repeat = context < member.recomputes_until and context < request.num_tokens - 1
            kinds.append("recompute" if is_repeat else "prefill" if context < request.num_prompt_tokens else "decode")
        num_waiting = scheduler.get_request_counts()[1]
        reason = (
            self._waiting.reason(output, kinds, lacked_blocks=self._refused_key is not None) if num_waiting else "none"
        )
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
            wait_reason=reason,
            kv_blocks_used=round(scheduler.kv_cache_manager.usage * (scheduler.kv_cache_config.num_blocks - 1)),
            schedule_ns=now_ns() - start_ns,
        )


def callers_id(inner_id: str) -> str:
    found = _INNER_ID.fullmatch(inner_id)
    return found[1] or found[2] if found else inner_id
