"""The wheel, unpacked outside the clone, where torch and transformers cannot be imported."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT

_LAUNCH = """
import sys
sys.modules.update(torch=None, transformers=None, jupyterlab=None)
import tracekit.cli
assert tracekit.__file__.startswith(sys.argv.pop(1))
tracekit.cli.main()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("tracekit_llm-*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def base_install(site, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-c", _LAUNCH, site, *arguments]
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_help_and_analysis_need_no_torch(base_install, stall_file):
    assert "diagnose" in base_install("--help").stdout
    assert "prefill_interference" in base_install("diagnose", stall_file).stdout


@pytest.mark.parametrize("command", [["demo"], ["demo", "--fleet"], ["serve", "--port", "0"]])
def test_a_command_that_needs_the_engine_says_how_to_get_it(base_install, command):
    result = base_install(*command)
    assert result.returncode == 2
    assert f'{sys.executable} -m pip install "tracekit-llm[engine]"' in result.stderr


def test_the_samples_need_no_extra(base_install):
    assert "tracekit samples" in base_install("lab").stderr
    suggestion = base_install("samples").stdout.split()[-2:]
    assert "prefill_interference" in base_install(*suggestion).stdout


def test_the_report_and_the_notebooks_ship_in_the_wheel(base_install, site, stall_file, tmp_path):
    assert base_install("report", stall_file, "--out", tmp_path / "report.html").returncode == 0
    assert "froze 1 stream" in (tmp_path / "report.html").read_text()
    for folder in ("notebooks", "sample_traces", "monitoring"):
        shipped = {path.name for path in (site / "tracekit" / "bundled" / folder).iterdir()}
        assert shipped >= {
            path.name for path in (ROOT / folder).iterdir() if path.suffix in (".ipynb", ".gz", ".json", ".yml")
        }
