"""Turns a step's members into one packed forward pass and the tokens it yields."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Segment
from instrumented_engine.attention.kv_cache import KVCache, PagedStep
from instrumented_engine.config import SamplingParams
from instrumented_engine.errors import EngineError, first_line
from instrumented_engine.loop import Execution
from instrumented_engine.model.capture import CannotCapture, cpu_capture, cuda_capture
from instrumented_engine.model.device import off_thread
from instrumented_engine.model.forward import packed_logits
from instrumented_engine.model.graphs import DecodeGraphs, graph_sizes
from instrumented_engine.model.loading import Model
from instrumented_engine.model.memory import explaining_shortage, free_bytes
from instrumented_engine.model.sampling import sample
from instrumented_engine.model.timing import CpuTimer, CudaTimer, StepTimer
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.sequence import Sequence

_WARM_UP_PROMPT_TOKENS = {"cpu": 8, "cuda": 2048}

_logger = logging.getLogger(__name__)


class ModelExecutor:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._graphs: DecodeGraphs | None = None
        # One block more than the scheduler knows of, for padding and warming up.
        self._spare_block = limits.num_blocks
        self._advice = (
            f"lower num_blocks (now {limits.num_blocks}) to leave more room for steps, or make steps smaller with "
            f"token_budget (now {limits.token_budget}) or max_seqs (now {limits.max_seqs})"
        )
        self._set_up()

    @property
    def uses_graphs(self) -> bool:
        return self._graphs is not None

    def __call__(self, plan: Plan) -> Execution:
        members = zip(plan.seqs, plan.context_tokens, plan.new_tokens, plan.samples, strict=True)
        segments = [
            Segment(context, seq.token_ids[context : context + new_tokens], seq.block_table, samples)
            for seq, context, new_tokens, samples in members
        ]
        with explaining_shortage(self._model.device, "in a step", self._advice), self._on_device():
            return self._execute(segments, list(compress(plan.seqs, plan.samples)))

    @torch.inference_mode()
    def _execute(self, segments: list[Segment], sampling: list[Sequence]) -> Execution:
        graphs = self._graphs if self._graphs and self._graphs.covers(segments) else None
        run = graphs.load(segments) if graphs else self._load(segments)
        self._timer.start()
        logits = run()
        self._timer.forward_issued()
        return Execution(*self._timer.finish(sample(logits, sampling)))

    def _load(self, segments: list[Segment]) -> Callable[[], Tensor]:
        return partial(self._forward, Batch.build(segments, self._limits.block_size, self._model.device))

    def _forward(self, batch: Batch) -> Tensor:
        return packed_logits(self._model.network, batch, PagedStep(self.cache, batch, self._model.attention))

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton, events and graphs all go by the thread's current device."""
        device = self._model.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    @off_thread
    def _set_up(self) -> None:
        model, on_gpu = self._model, self._model.device.type == "cuda"
        with explaining_shortage(model.device, "while warming up", self._advice), self._on_device():
            self.cache = _allocate_cache(model, self._limits)
            self._timer: StepTimer = CudaTimer() if on_gpu else CpuTimer()
            self._warm_up()
            if model.can_replay:
                self._capture_graphs()

    def _warm_up(self) -> None:
        """Every kind of step once, so that no request waits for a kernel to be compiled or loaded."""
        limits, kind = self._limits, self._model.device.type
        prompt_tokens = min(limits.token_budget, limits.max_context_tokens, _WARM_UP_PROMPT_TOKENS[kind])
        table = [self._spare_block] * limits.blocks_for(prompt_tokens)
        prompt, decode = Segment(0, [0] * prompt_tokens, table), Segment(0, [0], table[:1])
        seq = Sequence(-1, [0], SamplingParams(temperature=1, top_p=0.9))
        most_decodes = graph_sizes(limits, self._model.device)[-1]
        try:
            for segments in ([prompt], [decode], [decode] * most_decodes):
                self._execute(segments, [seq] * len(segments))
        except torch._dynamo.exc.TorchDynamoException as error:
            raise EngineError(
                f"the model could not be compiled; load it without compile: {first_line(error)}"
            ) from error

    @torch.inference_mode()
    def _capture_graphs(self) -> None:
        device = self._model.device
        capture = cuda_capture() if device.type == "cuda" else cpu_capture
        try:
            self._graphs = DecodeGraphs(self._forward, capture, self._limits, self._spare_block, device)
        except CannotCapture as reason:
            _logger.warning("decode steps will be slower, as they cannot be replayed: %s", reason)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            advice = "load the model without fast_paths (--no-fast-paths)"
            raise EngineError(f"decode steps could not be captured; {advice}: {first_line(error)}") from error


def _allocate_cache(model: Model, limits: Limits) -> KVCache:
    needed_bytes = (limits.num_blocks + 1) * limits.block_size * model.kv_bytes_per_token
    available_bytes = free_bytes(model.device)
    if needed_bytes > available_bytes:
        raise EngineError(
            f"{limits.num_blocks} KV blocks of {limits.block_size} tokens need {needed_bytes / 2**30:,.1f} GiB, "
            f"and {model.device} has {available_bytes / 2**30:,.1f} GiB free: lower num_blocks or block_size"
        )
    return KVCache(model.layers, limits.num_blocks + 1, limits.block_size, model.dtype, model.device)
