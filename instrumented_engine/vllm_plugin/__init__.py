"""Gives a stock vLLM our spans: --scheduler-cls instrumented_engine.vllm_plugin.TracedScheduler."""

from importlib import import_module
from typing import Any

from instrumented_engine.vllm_plugin.hooks import Hooks

_CLASS_MODULES = {"Scheduler": "scheduler", "AsyncScheduler": "async_scheduler"}


class TracedScheduler:
    """Stands for whichever scheduler vLLM would have chosen by itself, with our hooks around it."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        name = "AsyncScheduler" if vllm_config.scheduler_config.async_scheduling else "Scheduler"
        module = _CLASS_MODULES[name]
        if getattr(vllm_config, "diffusion_config", None) is not None:
            module, name = "diffusion_scheduler", f"Diffusion{name}"
        stock = getattr(import_module(f"vllm.v1.core.sched.{module}"), name)
        return type(f"Traced{name}", (Hooks, stock), {})(vllm_config, *args, **kwargs)
