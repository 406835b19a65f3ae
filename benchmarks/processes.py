"""What a whole new Python process costs, imports included."""

import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

TRACEKIT = "import tracekit.cli; tracekit.cli.main()"
# Linux reports this for the program alone; the usual figure includes whatever started it.
_PEAK = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); "


class Cost(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mb: float
    output: str


def cost_of(program: str, *arguments: str | Path, code: Path | None = None) -> Cost:
    """`code` is a folder to import from before anywhere else."""
    start_s, start_cpu_s = time.perf_counter(), _children_cpu_s()
    command = [sys.executable, "-c", _PEAK + program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=code)
    if done.returncode:
        sys.exit(done.stderr)
    peak_kib = int(done.stderr.split("VmHWM:")[1].split()[0])
    return Cost(time.perf_counter() - start_s, _children_cpu_s() - start_cpu_s, peak_kib * 1024 / 1e6, done.stdout)


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
