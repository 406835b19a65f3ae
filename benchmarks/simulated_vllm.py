"""The plug-in around a stand-in for vLLM's scheduler, on a virtual clock, so that the truth is known."""

import os
import random
import sys
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace as Bag
from typing import Any, Self
from unittest import mock

from benchmarks import stand_in_vllm
from benchmarks.stand_in_vllm import Request
from instrumented_engine.config import Detail, TraceConfig
from instrumented_engine.records import Record
from instrumented_engine.telemetry.span_file import write_records
from instrumented_engine.vllm_plugin import TracedScheduler, hooks, observer, start

MS = 10**6
_EPOCH_NS = 1_790_000_000_000_000_000
_HOST_NS, _POLL_NS = MS // 20, MS


def chat(count: int, per_s: float, seed: int = 0, *, prompt: int = 200, output: int = 100) -> list[Request]:
    """Poisson arrivals, with lengths from half to one and a half times those given."""
    rng, time_s, made = random.Random(seed), 0.0, []
    for number in range(count):
        time_s += rng.expovariate(per_s)
        tokens = rng.choices(range(50_000), k=round(prompt * rng.uniform(0.5, 1.5)))
        length = round(output * rng.uniform(0.5, 1.5))
        made.append(Request(request_id=f"r{number}", arrival_time=time_s, prompt_token_ids=tokens, max_tokens=length))
    return made


@dataclass(kw_only=True)
class SimulatedVllm:
    token_budget: int = 2048
    max_seqs: int = 64
    num_blocks: int = 20_000
    max_adapters: int = 1
    is_async: bool = False
    drafts: int = 0
    draft_chance: float = 1
    """Below 1, drafts are looked up in the text, as n-grams are, and need no model of their own."""
    acceptance: float = 0.8
    stage_shares: tuple[float, ...] = (1,)
    """Of a step's time, what each stage of the pipeline takes."""
    seed: int = 0

    def run(self, requests: list[Request]) -> Self:
        self.now_ns, self._rng = 0, random.Random(self.seed)
        self.batches: list[Any] = []
        self.records: list[Record] = []
        self.token_times_ns: dict[str, list[int]] = defaultdict(list)
        modules = {f"vllm.v1.core.sched.{name}": stand_in_vllm for name in ("scheduler", "async_scheduler")}
        with (
            mock.patch.dict(sys.modules, modules, vllm=Bag(__version__=start.TESTED_VERSIONS[0])),
            mock.patch.dict(os.environ, TRACEKIT_DETAIL="steps"),
            mock.patch.object(start, "Tracer", self._tracer),
            mock.patch.object(hooks, "now_ns", clock := lambda: _EPOCH_NS + self.now_ns),
            mock.patch.multiple(observer, now_ns=clock, time=Bag(time_ns=lambda: self.now_ns)),
        ):
            self._serve(TracedScheduler(self._config(), self), deque(requests))
        return self

    def write(self, path: Path, detail: Detail = "steps") -> Path:
        version = {"tracekit.schema.version": 1 + (detail == "changes")}
        write_records(self.records, TraceConfig(path, detail=detail), self.resource | version)
        return path

    def draft(self) -> int:
        return self.drafts * (self._rng.random() < self.draft_chance)

    @property
    def interference_ns(self) -> float:
        """How much sooner the streams would have gone by, were the same batches run in order without their prompts."""
        free_ns, ends_ns = [0.0] * len(self.stage_shares), [0.0] * self._depth
        first_ns: dict[Request, float] = {}
        last_ns: dict[Request, float] = {}
        for batch in self.batches:
            streams = [work.request for work in batch.work if work.is_decode]
            ready_ns = max([ends_ns[-self._depth], *(last_ns[request] for request in streams if not self.is_async)])
            ends_ns.append(self._through_stages(free_ns, ready_ns + _HOST_NS, batch.decode_ns * bool(streams)))
            for work in batch.work:
                last_ns[work.request] = ends_ns[-1]
            for request in streams:  # It may have begun after a pause that is no part of this.
                first_ns.setdefault(request, ends_ns[-1] - batch.decode_ns - _HOST_NS)
        alone_ns = sum(last_ns[request] - since_ns for request, since_ns in first_ns.items())
        return sum(times_ns[-1] - times_ns[0] for times_ns in self.token_times_ns.values()) - alone_ns

    @property
    def _depth(self) -> int:
        return len(self.stage_shares) + self.is_async

    def _serve(self, scheduler: Any, pending: deque[Request]) -> None:
        in_flight: deque[Any] = deque()
        free_ns = [0.0] * len(self.stage_shares)
        while pending or in_flight or any(scheduler.get_request_counts()):
            if not in_flight and not any(scheduler.get_request_counts()):
                self.now_ns = max(self.now_ns, round(pending[0].arrival_time * 1e9))
            while pending and round(pending[0].arrival_time * 1e9) <= self.now_ns:
                scheduler.add_request(pending.popleft())
            self.now_ns += _HOST_NS
            batch = scheduler.schedule()
            if batch.work:
                batch.decode_ns, whole_ns = self._costs_ns(batch.work)
                batch.end_ns = round(self._through_stages(free_ns, self.now_ns, whole_ns))
                in_flight.append(batch)
                self.batches.append(batch)
            elif not in_flight:
                scheduler.update_from_output(batch, [])
                self.now_ns += _POLL_NS
            has_room = len(in_flight) < self._depth
            is_listening = len(free_ns) > 1 and has_room and in_flight and pending and not batch.work
            if is_listening and (arrival_ns := round(pending[0].arrival_time * 1e9)) < in_flight[0].end_ns:
                self.now_ns = max(self.now_ns, arrival_ns)  # A pipeline with a free place takes it at once.
            elif in_flight and not (has_room and batch.work):
                self._finish(scheduler, in_flight.popleft())

    def _through_stages(self, free_ns: list[float], at_ns: float, whole_ns: float) -> float:
        for stage, share in enumerate(self.stage_shares):
            at_ns = free_ns[stage] = max(at_ns, free_ns[stage]) + whole_ns * share
        return at_ns

    def _costs_ns(self, works: list[Any]) -> tuple[float, float]:
        """Without its prompts, and with them."""
        has_drafter = self.drafts and self.draft_chance == 1
        decoding = sum(0.1 + 0.03 * work.drafts + 1e-4 * work.context for work in works if work.is_decode)
        prompts = sum(0.05 * work.new * (1 + work.context / 30_000) for work in works if not work.is_decode)
        base, pace = 10 + self.drafts * has_drafter + decoding, MS * self._rng.lognormvariate(0, 0.02)
        return base * pace, (base + prompts) * pace

    def _finish(self, scheduler: Any, batch: Any) -> None:
        self.now_ns = max(self.now_ns, batch.end_ns)
        made_tokens = []
        for work in batch.work:
            made = int(work.samples)
            while 0 < made <= work.drafts and self._rng.random() < self.acceptance:
                made += 1
            made_tokens.append(made)
            kept = min(made, work.request.max_tokens - work.request.num_output_tokens)
            self.token_times_ns[work.request.request_id] += [self.now_ns] * kept
        scheduler.update_from_output(batch, made_tokens)

    def _tracer(self, trace: TraceConfig, resource: dict[str, Any], **_: Any) -> Any:
        self.resource = resource
        return Bag(record=self.records.append, close=None)

    def _config(self) -> Any:
        limits = {"max_num_batched_tokens": self.token_budget, "max_num_seqs": self.max_seqs}
        method = "eagle" if self.draft_chance == 1 else "ngram"
        speculation = Bag(method=method, num_speculative_tokens=self.drafts, max_num_new_slots_for_drafting=0)
        return Bag(
            scheduler_config=Bag(async_scheduling=self.is_async, policy="fcfs", enable_chunked_prefill=True, **limits),
            model_config=Bag(model="simulated", dtype="torch.bfloat16", max_model_len=32_768),
            cache_config=Bag(enable_prefix_caching=True),
            parallel_config=Bag(pipeline_parallel_size=len(self.stage_shares), data_parallel_size=1),
            lora_config=Bag(max_loras=self.max_adapters),
            speculative_config=speculation if self.drafts else None,
        )
