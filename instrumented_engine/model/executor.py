"""Turns a step's members into one packed forward pass and the tokens it yields."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Members, Segment, Shape
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.interface import Backend
from instrumented_engine.attention.kv_cache import KVCache
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.config import SamplingParams
from instrumented_engine.loop import Execution
from instrumented_engine.model.device import off_thread, using_device
from instrumented_engine.model.fast_paths import FastPath, FastPaths
from instrumented_engine.model.forward import packed_logits
from instrumented_engine.model.graphs import GraphSizes, StepGraphs, check_graphs
from instrumented_engine.model.loading import Model
from instrumented_engine.model.memory import explaining_shortage, release_cached, require_room_for_pool
from instrumented_engine.model.sampling import sample
from instrumented_engine.model.self_checks import check_attention
from instrumented_engine.model.throttle import cpu_timer
from instrumented_engine.model.timing import CudaTimer, StepTimer
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.sequence import Sequence

_WARM_UP_PROMPT_TOKENS = {"cpu": 8, "cuda": 2048}
_WARM_UP_DECODES = {"cpu": 16, "cuda": 512}


class ModelExecutor:
    def __init__(self, model: Model, limits: Limits) -> None:
        self.fast_paths = FastPaths(model.fast_paths)
        self._model = model
        self._limits = limits
        self._device = model.device
        self._graphs: list[StepGraphs] = []
        self._advice = (
            f"lower num_blocks (now {limits.num_blocks}) to leave more room for steps, or make steps smaller with "
            f"token_budget (now {limits.token_budget}) or max_seqs (now {limits.max_seqs})"
        )
        try:
            self._set_up()
        except BaseException:
            self.close()  # A notebook keeps the traceback, and through it this object.
            raise

    @property
    def cache(self) -> KVCache:
        return self._encoder.cache

    def describe(self) -> dict[str, Any]:
        return {
            **self._model.describe(),
            **self.fast_paths.describe(),
            "tracekit.model.attention": self._encoder.backend.name,
            "tracekit.engine.graphs": "decode_graphs" in self.fast_paths.in_use,
        }

    def __call__(self, plan: Plan) -> Execution:
        with explaining_shortage(self._device, "in a step", self._advice), using_device(self._device):
            return self._execute(members_of(plan), list(compress(plan.seqs, plan.samples)))

    def close(self) -> None:
        """Gives up the pool, the graphs and the weights now, whoever still refers to this."""
        self._graphs = []
        for name in ("_encoder", "_model"):
            vars(self).pop(name, None)
        release_cached(self._device)

    @torch.inference_mode()
    def load(self, members: Members) -> tuple[Callable[[], Tensor], bool]:
        """Sends a step to the device. Returns the function that gives its logits, and whether that is a replay."""
        shape = members.shape()
        for graphs in self._graphs:
            if replay := graphs.load(members, shape):
                return replay, True
        return partial(_forward, self._model.network, self._encoder, self._encoder.build(members, shape)), False

    @torch.inference_mode()
    def _execute(self, members: Members, sampling: list[Sequence]) -> Execution:
        run, is_replay = self.load(members)
        self._timer.start()
        logits = run()
        self._timer.forward_issued()
        token_ids, times = self._timer.finish(sample(logits, sampling))
        return Execution(token_ids, times._replace(replayed=is_replay))

    @off_thread
    def _set_up(self) -> None:
        model, limits = self._model, self._limits
        with explaining_shortage(model.device, "while warming up", self._advice), using_device(model.device):
            require_room_for_pool(limits, model.kv_bytes_per_token, model.device)
            backend = self._checked_attention()
            self._encoder = BatchEncoder(
                KVCache(model.layers, limits.num_blocks, limits.block_size, model.dtype, model.device),
                *(backend, limits.most_members, limits.longest_table),
            )
            self._timer: StepTimer = CudaTimer() if model.device.type == "cuda" else cpu_timer()
            self._warm_up()
            if model.graphs and backend.can_replay:
                self._capture("decode_graphs", model.graphs, model.graphs.decode_shapes(limits))
                # A model that one kind of graph cannot hold defeats the other too, and one warning is enough.
                if self._graphs:
                    self._capture("prompt_graphs", model.graphs, model.graphs.prompt_shapes(limits))

    def _checked_attention(self) -> type[Backend]:
        model = self._model
        if model.attention is not SdpaAttention:
            with self.fast_paths.trying("attention_kernel"):
                layers = zip(model.layers, model.layer_options, strict=True)
                check_attention(model.attention, layers, self._limits.block_size, model.dtype, model.device)
                return model.attention
        return SdpaAttention

    def _warm_up(self) -> None:
        """Every kind of step once, so that no request waits for a kernel to be compiled or loaded."""
        limits, kind, spare = self._limits, self._device.type, [self.cache.spare_block]
        tokens = min(limits.token_budget, limits.longest_table * limits.block_size, limits.max_context_tokens)
        tokens = min(tokens, _WARM_UP_PROMPT_TOKENS[kind])
        prompt, decode = Segment(0, [0] * tokens, spare * limits.blocks_for(tokens)), Segment(0, [0], spare)
        settings = (SamplingParams(temperature=1), SamplingParams(temperature=1, top_p=0.9))
        seqs = [Sequence(-1, [0], params) for params in settings] * _WARM_UP_DECODES[kind]
        for segments in ([prompt], [decode], [decode] * min(limits.most_members, _WARM_UP_DECODES[kind])):
            self._execute(Members.of(*segments), seqs[: len(segments)])

    @torch.inference_mode()
    def _capture(self, path: FastPath, sizes: GraphSizes, shapes: list[Shape]) -> None:
        if not shapes:
            return
        forward = partial(_forward, self._model.network, self._encoder)
        with self.fast_paths.trying(path):
            graphs = StepGraphs(forward, self._encoder, sizes.new_capture(), shapes)
            check_graphs(graphs, forward, self._encoder, self._limits, self._model.vocab_size)
            self._graphs.append(graphs)
        if path in self.fast_paths.fallbacks:
            self.cache.clear()


def members_of(plan: Plan) -> Members:
    seqs, contexts = plan.seqs, plan.context_tokens
    if plan.new_tokens.count(1) == len(seqs):
        token_ids = [seq.token_ids[context] for seq, context in zip(seqs, contexts, strict=True)]
    else:
        token_ids = []
        for seq, context, new_tokens in zip(seqs, contexts, plan.new_tokens, strict=True):
            token_ids += seq.token_ids[context : context + new_tokens]
    return Members(token_ids, contexts, plan.new_tokens, plan.samples, [seq.block_table for seq in seqs])


def _forward(network: torch.nn.Module, encoder: BatchEncoder, batch: Batch) -> Tensor:
    return packed_logits(network, batch.tokens, encoder.attention(batch))
