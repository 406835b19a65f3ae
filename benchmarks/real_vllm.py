"""Starts a real vLLM on loopback, for the tests and the samples that need one."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from instrumented_engine.config import DEFAULT_MODEL

PLUGIN = ("--scheduler-cls", "instrumented_engine.vllm_plugin.TracedScheduler")

_ROOT = Path(__file__).parent.parent
_START_S = 600
# Without the first four, vLLM contacts outside addresses.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "OTEL_BSP_SCHEDULE_DELAY": "200",
}


@contextmanager
def serving_vllm(folder: Path, *flags: str, **variables: str) -> Iterator[str]:
    """Yields its URL. Its log, and the plug-in's spans, go to `folder`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", DEFAULT_MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", "2048"]
    command += ["--enforce-eager", "--block-size", "32", "--enable-prompt-tokens-details", *flags]
    ours = {"PYTHONPATH": str(_ROOT), "TRACEKIT_SPANS_DIR": str(folder / "spans")}
    url, log = f"http://127.0.0.1:{port}", folder / "vllm.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | VARIABLES | ours | variables)
    try:
        for _ in range(_START_S):
            if process.poll() is not None:
                sys.exit(f"vLLM did not start: {log.read_text()[-2000:]}")
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/health", timeout=10).raise_for_status()
                break
            time.sleep(1)
        yield url
    finally:
        process.terminate()
        process.wait()
