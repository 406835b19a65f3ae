"""How much of a device's memory the KV pool may take, and what to say when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from instrumented_engine.errors import EngineError

_CPU_KV_BYTES = 2 * 2**30
# The rest is for CUDA graphs, libraries' workspaces and fragmentation.
_USABLE_SHARE = 0.9
# The most that is alive at once, generously: six fp32 tensors as wide as the widest layer, and a sort of the logits.
_BYTES_PER_ACTIVATION = 24
_BYTES_PER_LOGIT = 48


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def step_bytes(*, tokens: int, widest_layer: int, seqs: int, vocab_size: int) -> int:
    """An upper estimate of what the largest step needs while it runs."""
    return tokens * widest_layer * _BYTES_PER_ACTIVATION + seqs * vocab_size * _BYTES_PER_LOGIT


def spare_kv_bytes(device: torch.device, largest_step_bytes: int) -> int:
    free = free_bytes(device)
    if device.type == "cpu":
        return min(free // 2, _CPU_KV_BYTES)
    # With chunking off the largest step is a prompt of the whole context, which few loads hold.
    return round(_USABLE_SHARE * free) - min(largest_step_bytes, free // 2)


@contextmanager
def explaining_shortage(device: torch.device, doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # CUDA's allocator has an error type of its own; cuBLAS, Triton and the CPU's allocator do not.
        signs = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
        if not isinstance(error, (torch.OutOfMemoryError, MemoryError)) and not any(s in str(error) for s in signs):
            raise
        raise EngineError(f"{device} ran out of memory {doing}: {advice}") from error
