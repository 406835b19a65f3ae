"""Which device or cores each worker gets, where the user has not said."""

import os
from collections.abc import Mapping
from typing import Any

from instrumented_engine.config import LOAD_OPTIONS, EngineConfig, Pools, Role, worker_config
from instrumented_engine.errors import EngineError

ROLES: tuple[Role, Role] = ("prefill", "decode")


def place(
    shared_options: Mapping[str, Any], config: EngineConfig, pools: Pools, num_gpus: int
) -> list[tuple[dict[str, Any], EngineConfig, list[int] | None]]:
    """For each of `ROLES`: its options for `load_model`, its settings, and its cores."""
    own = [pools.prefill, pools.decode]
    options = [{**shared_options, **{name: o[name] for name in LOAD_OPTIONS if name in o}} for o in own]
    configs = [worker_config(config, role, settings) for role, settings in zip(ROLES, own, strict=True)]
    if configs[0].block_size != configs[1].block_size:
        raise EngineError("blocks move whole, so both workers need the same block_size")
    for index, chosen in enumerate(options):
        if chosen.get("device", "auto") in ("auto", "cuda") and num_gpus:
            chosen["device"] = f"cuda:{index % num_gpus}"
    devices = [str(chosen.get("device")) for chosen in options]
    if devices[0] == devices[1] and devices[0].startswith("cuda") and not all(c.num_blocks for c in configs):
        raise EngineError(f"both workers would be on {devices[0]}, so give num_blocks: each would take all its memory")
    available = (
        sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    )
    half = len(available) // 2
    cores = [
        settings.get("cores", default)
        for settings, default in zip(own, (available[:half] or available, available[half:]), strict=True)
    ]
    for role, chosen_cores in zip(ROLES, cores, strict=True):
        if not isinstance(chosen_cores, list) or not chosen_cores or not set(chosen_cores) <= set(available):
            raise EngineError(f"the {role} worker's cores must be a list from {available}, not {chosen_cores!r}")
    return list(zip(options, configs, cores, strict=True))
