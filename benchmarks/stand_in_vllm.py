"""A small scheduler with the names that the plug-in reads in vLLM's, and its habits where they matter to a trace."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace as Bag
from typing import Any

Status = Enum("Status", "WAITING WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR WAITING_FOR_REMOTE_KVS RUNNING")


@dataclass(eq=False, kw_only=True)
class Request:
    request_id: str
    arrival_time: float
    prompt_token_ids: list[int]
    max_tokens: int
    grammar_ns: int = 0
    """How long its grammar takes to compile."""
    local_tokens: int = 0
    """What the prefix cache has of its prompt."""
    remote_tokens: int = 0
    """What a connector has beyond that."""
    lookup_ns: int = 0
    """How long after its arrival the connector knows that."""
    fetch_ns: int = 0
    lora_request: Any = None
    sampling_params: Any = None
    structured_output_request: Any = None
    kv_transfer_params: Any = None
    trace_headers: Any = None
    session_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    mm_features: Any = None

    status: Status = Status.WAITING
    ready_ns: int = 0
    prefill_stats: Any = None
    num_computed_tokens: int = 0
    num_output_placeholders: int = 0
    num_drafts: int = 0
    num_stale_steps: int = 0
    steps_in_flight: int = 0
    output_token_ids: list[int] = field(default_factory=list)

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt_token_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.output_token_ids)

    @property
    def num_tokens(self) -> int:
        return self.num_prompt_tokens + self.num_output_tokens

    def get_finished_reason(self) -> str:
        return "length"


class Scheduler:
    """A request that cannot start for a reason of its own is passed over, and those behind it go on."""

    block_size, is_async = 16, False

    def __init__(self, vllm_config: Any, model: Any) -> None:
        """`model` has the clock `now_ns`, and says what it drafts."""
        self.vllm_config, self.scheduler_config, self._model = vllm_config, vllm_config.scheduler_config, model
        self.max_num_scheduled_tokens = self.scheduler_config.max_num_batched_tokens
        self.max_num_running_reqs = self.scheduler_config.max_num_seqs
        self.lora_config, self.connector = vllm_config.lora_config, Bag(get_num_new_matched_tokens=self._look_up)
        self.kv_cache_config = Bag(num_blocks=model.num_blocks + 1, kv_cache_groups=[Bag(page_size_bytes=128)])
        self.kv_cache_manager = Bag(usage=0.0, allocate_slots=self._allocate)
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self._blocks: dict[Request, int] = {}

    def add_request(self, request: Request) -> None:
        if request.grammar_ns:
            request.status = Status.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
            request.ready_ns = self._model.now_ns + request.grammar_ns
        self.waiting.append(request)

    def get_request_counts(self) -> tuple[int, int]:
        return len(self.running), len(self.waiting)

    def schedule(self) -> Any:
        output = Bag(num_scheduled_tokens={}, total_num_scheduled_tokens=0, work=[])
        num_waiting = len(self.waiting)
        for request in list(self.running):
            if request.status == Status.RUNNING and (new := self._next_tokens(request, output)):
                while request.status == Status.RUNNING and self.kv_cache_manager.allocate_slots(request, new) is None:
                    self._preempt_request(self.running.pop())
                if request.status == Status.RUNNING:
                    self._add(request, new, output)
        for request in list(self.waiting) if len(self.waiting) == num_waiting else ():
            if len(self.running) == self.max_num_running_reqs or not self._try_admit(request, output):
                break
        return output

    def update_from_output(self, output: Any, made_tokens: list[int]) -> None:
        for work, made in zip(output.work, made_tokens, strict=True):
            request = work.request
            request.steps_in_flight -= 1
            if request.num_stale_steps:
                request.num_stale_steps -= 1
            elif made:
                request.num_computed_tokens -= work.drafts - (made - 1)
                request.num_output_placeholders -= (1 + work.drafts) * self.is_async
            if made and (left := request.max_tokens - request.num_output_tokens):
                request.output_token_ids += [7] * min(made, left)
                if made >= left:
                    self._free_request(request)
                elif not self.is_async and request.status == Status.RUNNING:
                    request.num_drafts = self._model.draft()

    def shutdown(self) -> None:
        pass

    def _next_tokens(self, request: Request, output: Any) -> int:
        if (
            request.num_output_placeholders
            and request.num_output_tokens + request.steps_in_flight >= request.max_tokens
        ):
            return 0
        known = request.num_tokens + request.num_output_placeholders + request.num_drafts
        budget = self.max_num_scheduled_tokens - output.total_num_scheduled_tokens
        return min(max(known - request.num_computed_tokens, 0), budget)

    def _try_admit(self, request: Request, output: Any) -> bool:
        """Whether admission can go on."""
        if output.total_num_scheduled_tokens == self.max_num_scheduled_tokens:
            return False
        adapters = {other.lora_request.lora_int_id for other in self.running if other.lora_request}
        lacks_place = (
            request.lora_request and len(adapters | {request.lora_request.lora_int_id}) > self.lora_config.max_loras
        )
        if request.ready_ns > self._model.now_ns or lacks_place or request.num_stale_steps:
            return True
        if request.prefill_stats is None:
            local, (remote, _) = request.local_tokens, self.connector.get_num_new_matched_tokens(request)
            if remote is None:
                return True
            request.prefill_stats = Bag(num_local_cached_tokens=local, num_external_cached_tokens=remote)
            request.num_computed_tokens = min(local + remote, request.num_tokens - 1)
            if request.fetch_ns:
                request.status, request.ready_ns = Status.WAITING_FOR_REMOTE_KVS, self._model.now_ns + request.fetch_ns
                return True
        if self.kv_cache_manager.allocate_slots(request, request.num_tokens - request.num_computed_tokens) is None:
            return False
        self.waiting.remove(request)
        self.running.append(request)
        request.status = Status.RUNNING
        self._add(request, self._next_tokens(request, output), output)
        return True

    def _add(self, request: Request, new: int, output: Any) -> None:
        context, known = request.num_computed_tokens, request.num_tokens + request.num_output_placeholders
        drafts, samples = max(context + new - known, 0), context + new >= known
        is_decode = context >= max(known - 1, request.num_prompt_tokens)
        output.work.append(
            Bag(request=request, new=new, context=context, drafts=drafts, samples=samples, is_decode=is_decode)
        )
        output.num_scheduled_tokens[request.request_id] = new
        output.total_num_scheduled_tokens += new
        request.num_computed_tokens += new
        request.steps_in_flight += 1
        request.num_drafts = self._model.draft() if samples and self.is_async else 0
        request.num_output_placeholders += (1 + drafts) * (samples and self.is_async)

    def _look_up(self, request: Request) -> tuple[int | None, bool]:
        is_known = self._model.now_ns >= round(request.arrival_time * 1e9) + request.lookup_ns
        return request.remote_tokens if is_known else None, bool(request.fetch_ns)

    def _allocate(self, request: Request, new: int) -> list[int] | None:
        needed = max(-((request.num_computed_tokens + new) // -self.block_size), self._blocks.get(request, 0))
        used = sum(self._blocks.values()) - self._blocks.get(request, 0) + needed
        if used > self._model.num_blocks:
            return None
        self._blocks[request], self.kv_cache_manager.usage = needed, used / self._model.num_blocks
        return []

    def _preempt_request(self, request: Request) -> None:
        del self._blocks[request]
        request.status, request.num_stale_steps = Status.WAITING, request.steps_in_flight
        request.num_computed_tokens = request.num_output_placeholders = request.num_drafts = 0
        self.waiting.appendleft(request)

    def _free_request(self, request: Request) -> None:
        (self.running if request.status == Status.RUNNING else self.waiting).remove(request)
        self._blocks.pop(request, None)


class AsyncScheduler(Scheduler):
    """It schedules a stream's next step before the last has come back, as if every draft had been accepted."""

    is_async = True
