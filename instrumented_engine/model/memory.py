"""How much of a device's memory the KV pool may take, and what to say when memory runs out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from instrumented_engine.errors import EngineError
from instrumented_engine.scheduling.limits import Limits

_CPU_KV_BYTES = 2 * 2**30
# The rest is for CUDA graphs, libraries' workspaces and fragmentation.
_USABLE_SHARE = 0.9
# The most that is alive at once, generously: six fp32 tensors as wide as the widest layer, and a sort of the logits.
_BYTES_PER_ACTIVATION = 24
_BYTES_PER_LOGIT = 48


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        release_cached(device)
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def release_cached(device: torch.device) -> None:
    """Hands back to the driver what nothing uses and torch's allocator has kept."""
    if device.type == "cuda":
        gc.collect()  # A compiled model refers to itself, and so outlives its last user.
        with suppress(RuntimeError):  # After a fault of the device, which has been reported already.
            torch.cuda.empty_cache()


def require_room_for_pool(limits: Limits, kv_bytes_per_token: int, device: torch.device) -> None:
    needed_bytes, available_bytes = (limits.num_blocks + 1) * limits.block_size * kv_bytes_per_token, free_bytes(device)
    if needed_bytes > available_bytes:
        raise EngineError(
            f"{limits.num_blocks} KV blocks of {limits.block_size} tokens need {needed_bytes / 2**30:,.1f} GiB, "
            f"and {device} has {available_bytes / 2**30:,.1f} GiB free: lower num_blocks or block_size"
        )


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
