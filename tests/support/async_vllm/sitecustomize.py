"""vLLM's CPU platform turns asynchronous scheduling off. On the path of a test's server, this turns it back on."""

import sys

if "instrumented_engine.telemetry.writer" not in sys.orig_argv:
    from vllm.platforms.cpu import CpuPlatform

    stock = CpuPlatform.check_and_update_config

    def keep_async(config):
        stock(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(keep_async)
