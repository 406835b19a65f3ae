"""Why a vLLM step left requests waiting. vLLM does not say, so it is read from the limits and from the requests."""

from collections import Counter
from typing import Any

from instrumented_engine.records import Kind, WaitReason

_BY_STATUS: dict[str, WaitReason] = {
    "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR": "grammar",
    "WAITING_FOR_REMOTE_KVS": "remote_kv",
}


def most_running(scheduler: Any) -> int:
    return int(getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs))


class WaitingRoom:
    """Our own list, since vLLM's queues change with each version."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._requests: dict[str, Any] = {}
        self._unanswered: set[str] = set()
        """Those that the KV connector could not yet answer for, in this step."""

    def __bool__(self) -> bool:
        return bool(self._requests)

    def enter(self, request: Any) -> None:
        self._requests[request.request_id] = request

    def leave(self, request: Any) -> None:
        self._requests.pop(request.request_id, None)

    def note_lookup(self, request: Any) -> None:
        self._unanswered.add(request.request_id)

    def forget_lookups(self) -> None:
        self._unanswered.clear()

    def reason(self, output: Any, kinds: list[Kind], *, lacked_blocks: bool) -> WaitReason | None:
        """None if we have no name for it. A limit comes first: vLLM stops there, and looks at no request behind."""
        scheduler = self._scheduler
        if lacked_blocks:
            return "kv_blocks"
        if len(scheduler.running) >= most_running(scheduler):
            return "max_seqs"
        if (budget_left := self._budget_left(output)) <= 0:
            return "token_budget"
        # In a pipeline, vLLM may lower the budget for one step, to spread the waiting prompts over the stages.
        may_be_capped = getattr(scheduler, "pp_microbatch_cap", None) and any(kind != "decode" for kind in kinds)
        is_chunked, adapters = scheduler.scheduler_config.enable_chunked_prefill, self._only_adapters()
        holds = Counter[WaitReason]()
        for request in self._requests.values():
            if hold := self._hold(request, adapters):
                holds[hold] += 1
            elif may_be_capped or (not is_chunked and request.num_tokens > budget_left):
                return "token_budget"
        return holds.most_common(1)[0][0] if holds else None

    def _budget_left(self, output: Any) -> int:
        scheduler, used = self._scheduler, output.total_num_scheduled_tokens
        left: int = scheduler.max_num_scheduled_tokens - used
        if speculation := getattr(scheduler.vllm_config, "speculative_config", None):
            # A drafter has places of its own in the batch.
            places = getattr(speculation, "max_num_new_slots_for_drafting", 0) * (len(output.num_scheduled_tokens) + 1)
            left = min(left, scheduler.scheduler_config.max_num_batched_tokens - used - places)
        return left

    def _only_adapters(self) -> set[int] | None:
        """Those that are running, if they leave no place for another."""
        if not (config := getattr(self._scheduler, "lora_config", None)):
            return None
        running = {request.lora_request.lora_int_id for request in self._scheduler.running if request.lora_request}
        return running if len(running) >= config.max_loras else None

    def _hold(self, request: Any, adapters: set[int] | None) -> WaitReason | None:
        if by_status := _BY_STATUS.get(request.status.name):
            return by_status
        if adapters and request.lora_request and request.lora_request.lora_int_id not in adapters:
            return "adapters"
        return "remote_kv" if request.request_id in self._unanswered else None
