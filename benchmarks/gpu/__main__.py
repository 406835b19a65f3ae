"""Runs the stages, each in a process of its own with a deadline. It needs only the standard library."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import wheels
from benchmarks.reporting import OUT

STAGES = {"1": "main_job", "2": "speed", "3": "variants"}
DEADLINE_S = 465
_GRACE_S = 10
_ROOT = Path(__file__).parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help="any of 1, 2 and 3; by default, all")
    parser.add_argument("--out", type=Path, help=f"where the results go; by default, {OUT}/gpu")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny shape, in Triton's interpreter")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; there are {', '.join(STAGES)}")
    out = (options.out or OUT / ("rehearsal" if options.rehearse else "gpu")).resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tracekit-gpu-", ignore_cleanup_errors=True) as scratch:
        environment = _environment(Path(scratch), options.rehearse)
        if subprocess.run([sys.executable, "-m", "benchmarks.gpu.preflight"], env=environment, cwd=_ROOT).returncode:
            return 2
        outcomes = {}
        for number in options.stages or STAGES:
            command = [sys.executable, "-m", f"benchmarks.gpu.{STAGES[number]}", str(out / f"stage-{number}.md")]
            outcomes[number] = run_stage(command, environment, out / f"stage-{number}.md", DEADLINE_S)
    for number, outcome in outcomes.items():
        print(f"Stage {number} {outcome}: {out / f'stage-{number}.md'}")
    return int(not all(outcome.startswith("passed") for outcome in outcomes.values()))


def run_stage(command: list[str], environment: dict[str, str], report: Path, deadline_s: float) -> str:
    """The stage adds to `report` as it goes, so whatever it has done is kept however it ends."""
    report.write_text("")
    print(f"Running {command[-2]}; its log is {report.with_suffix('.log')}", flush=True)
    start_s = time.monotonic()
    with report.with_suffix(".log").open("w") as log:
        stage = subprocess.Popen(command, env=environment, cwd=_ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        code = stage.wait(deadline_s)
        outcome = "passed" if code == 0 else f"failed with status {code}"
    except subprocess.TimeoutExpired:
        outcome = "ran out of time"
        os.killpg(stage.pid, signal.SIGINT)  # So that it says where it was, and completes its trace.
        with suppress(subprocess.TimeoutExpired):
            stage.wait(_GRACE_S)
    finally:
        with suppress(ProcessLookupError):  # Whatever it left running would hold the GPU's memory.
            os.killpg(stage.pid, signal.SIGKILL)
    outcome += f" after {time.monotonic() - start_s:.0f} s"
    with report.open("a") as file:
        print(f"The stage {outcome}.", file=file)
    print(report.read_text(), flush=True)
    return outcome


def _environment(scratch: Path, rehearse: bool) -> dict[str, str]:
    paths = [str(_ROOT), *wheels.unpack(scratch / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # No backend is sent a span, and no model is fetched or found.
    return {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")} | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(scratch / "hub"),
        "TRITON_INTERPRET": str(int(rehearse)),
        "COLUMNS": "120",
    }


if __name__ == "__main__":
    sys.exit(main())
