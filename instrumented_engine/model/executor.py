"""Turns a step's members into one packed forward pass and the tokens it yields."""

import torch

from instrumented_engine.attention.interface import Backend, Segment
from instrumented_engine.attention.kv_cache import KVCache, PagedStep
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.errors import EngineError
from instrumented_engine.model.device import free_bytes, off_thread
from instrumented_engine.model.forward import packed_logits
from instrumented_engine.model.loading import Model
from instrumented_engine.model.sampling import sample
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Member


class ModelExecutor:
    def __init__(self, model: Model, limits: Limits, backend: type[Backend] = SdpaAttention) -> None:
        self._model = model
        self._backend = backend
        self._cache = _allocate_cache(model, limits)

    def __call__(self, members: list[Member]) -> list[int]:
        token_ids: list[int] = []
        positions: list[int] = []
        sampled_rows = []
        for member in members:
            start, end = member.context_tokens, member.context_tokens + member.new_tokens
            token_ids += member.seq.token_ids[start:end]
            positions += range(start, end)
            if member.samples:
                sampled_rows.append(len(token_ids) - 1)
        segments = [Segment(m.context_tokens, m.new_tokens, m.seq.block_table) for m in members]
        step = PagedStep(self._cache, segments, self._backend)
        logits = packed_logits(self._model.network, token_ids, positions, sampled_rows, step)
        if not sampled_rows and logits.is_cuda:
            # No token is read back, so nothing else would keep this work out of the next step's time.
            torch.cuda.synchronize(logits.device)
        with torch.inference_mode():
            return sample(logits, [member.seq for member in members if member.samples])


@off_thread
def _allocate_cache(model: Model, limits: Limits) -> KVCache:
    needed_bytes = limits.num_blocks * limits.block_size * model.kv_bytes_per_token
    available_bytes = free_bytes(model.device)
    if needed_bytes > available_bytes:
        raise EngineError(
            f"{limits.num_blocks} KV blocks of {limits.block_size} tokens need {needed_bytes / 2**30:,.1f} GiB, "
            f"and {model.device} has {available_bytes / 2**30:,.1f} GiB free: lower num_blocks or block_size"
        )
    return KVCache(model.layers, limits.num_blocks, limits.block_size, model.dtype, model.device)
