"""What `make test-gpu` promises whatever its stages do, and the count of launches. The stages have their rehearsal."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from benchmarks.gpu import wheels
from benchmarks.gpu.__main__ import run_stage
from benchmarks.gpu.report import Report
from tests.conftest import ROOT
from tests.support.waiting import is_running, wait_until


def test_a_part_that_fails_costs_neither_the_parts_before_it_nor_those_after(tmp_path):
    report = Report(tmp_path / "stage.md", "Stage")
    for divisor in (1, 0, 2):
        with report.part(f"Divide by {divisor}"):
            report.add(f"Gives {4 // divisor}.")
    text = (tmp_path / "stage.md").read_text()
    assert report.has_failed
    assert text.index("Gives 4.") < text.index("**Failed:** ZeroDivisionError") < text.index("Gives 2.")


def test_a_stage_that_hangs_is_ended_with_its_children_and_keeps_its_results(tmp_path, monkeypatch):
    def time_is_up_once_written(stage, _):
        while not report.read_text() and stage.poll() is None:
            pass
        raise subprocess.TimeoutExpired("stage", 0)

    report = tmp_path / "stage-1.md"
    script = 'trap "" INT; sleep 600 & echo "child $!" > "$0"; wait'
    monkeypatch.setattr(subprocess.Popen, "wait", time_is_up_once_written)
    assert run_stage(["sh", "-c", script, str(report)], dict(os.environ), report, 0).startswith("ran out of time")
    _, child, *ending = report.read_text().split()
    assert " ".join(ending).startswith("The stage ran out of time")
    wait_until(lambda: not is_running(int(child)))


def test_with_no_gpu_the_command_says_so_and_fails(tmp_path):
    command = ["make", "test-gpu", f"GPU_PYTHON={sys.executable}", f"OUT={tmp_path}"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "sees no CUDA device" in done.stderr
    assert "pip" not in done.stdout


def test_wheels_are_used_without_pip_and_only_by_the_python_that_they_are_for(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "one-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("one.py", "")
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    monkeypatch.setattr(wheels, "PYTHON", (2, 7))
    assert wheels.unpack(tmp_path / "site") == []
    monkeypatch.setattr(wheels, "PYTHON", sys.version_info[:2])
    assert wheels.unpack(tmp_path / "site") == [str(tmp_path / "site")]
    assert (tmp_path / "site" / "one.py").exists()


@pytest.fixture(scope="module")
def on_a_bare_machine():
    """One process for both tests, since starting it is half of their time."""
    pytest.importorskip("triton")
    program = """
import json, sys
sys.modules.update(dict.fromkeys(["pandas", "pyarrow", "altair", "grpc", "fastapi", "aiohttp", "requests"]))
import benchmarks.gpu.main_job, benchmarks.gpu.speed, benchmarks.gpu.variants, tracekit
from benchmarks.launches import count_launches, llama_8b_config
cause = tracekit.open("sample_traces/prefill_interference.jsonl.gz").diagnose().findings[0].cause
launches = [list(count_launches(llama_8b_config(num_hidden_layers=n)).values()) for n in (1, 2)]
print(json.dumps({"cause": cause, "launches": launches}))
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment))


@pytest.mark.thorough
def test_the_stages_and_a_diagnosis_need_nothing_that_is_too_large_to_carry(on_a_bare_machine):
    assert on_a_bare_machine["cause"] == "prefill_interference"


@pytest.mark.thorough
def test_a_tuned_layer_is_a_few_launches_and_the_host_makes_as_many_at_any_depth(on_a_bare_machine):
    (_, tuned, host), (_, tuned_deeper, host_deeper) = on_a_bare_machine["launches"]
    # Four products, two norms, two rotations, an activation, a sum; and to store, attend and merge.
    assert [more - fewer for fewer, more in zip(tuned, tuned_deeper, strict=True)] == [13, 14]
    assert host == host_deeper
    assert max(host) < 10
