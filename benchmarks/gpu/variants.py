"""Stage 3: the engine's own tests on the device, for the kernels' variants and the other architectures."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.report import Report
from benchmarks.gpu.rig import DEVICE, describe_rig

_FILES = [f"tests/engine/test_{name}.py" for name in ("attention", "fast_paths", "generation", "executor", "sampling")]
# What runs the same with or without a GPU is left to `make test`.
_LEFT_OUT = "not c_kernel and not default_model"
_MOST_WORKERS = 12
_MOST_TEST_S = 200


def main(path: Path) -> bool:
    report = Report(path, "Stage 3: kernel variants and other architectures")
    report.add(describe_rig())
    # Nearly all of the time is compilation, which many processes can do side by side on one GPU.
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    for title, options in (
        (f"In {workers} processes", ["-m", "not whole_gpu", f"--numprocesses={workers}", "--dist=worksteal"]),
        ("With the GPU to themselves", ["-m", "whole_gpu"]),
    ):
        with report.part(title):
            _run_tests(report, options)
    return not report.has_failed


def _run_tests(report: Report, options: list[str]) -> None:
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", f"--device={DEVICE.type}", "-k", _LEFT_OUT]
    command += ["--thorough"]
    # A hung kernel ends its own process and no other.
    command += [f"--timeout={_MOST_TEST_S}", "--timeout-method=thread"]
    # The machine's own plug-ins may not suit the pytest that came with us.
    command += ["-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider", *options, *_FILES]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    num_passed, line = 0, ""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as tests:
        try:
            for line in tests.stdout or ():
                print(line, end="")
                num_passed += "PASSED" in line
                if " FAILED " in line or " ERROR " in line:
                    report.add(f"`{line.strip()}`")
        except KeyboardInterrupt:
            report.add(f"{num_passed} had passed when the time ran out.")
            print(tests.communicate()[0])
            raise
    report.add(line.strip("= \n"))
    assert tests.returncode == 0, "the log has each failure"


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
