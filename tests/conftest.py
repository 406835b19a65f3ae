import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tracekit
from tests.support.paper import one_stall
from tracekit.cli import main

ROOT = Path(__file__).parent.parent
LONG_ENGINE_FILES = {"test_fast_paths.py", "test_generation.py", "test_gpu_command.py", "test_triton_compiles.py"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Where the engine's tests run: cpu, or cuda.")
    parser.addoption(
        "--thorough",
        action="store_true",
        help="Run the tests marked thorough, and trace every architecture with Dynamo.",
    )


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]  # Or the tests' spans would go to the developer's own backend.
    os.environ["TRACEKIT_PROGRESS"] = "0"  # Or what is on standard error would rest on the machine's pace.
    if config.getoption("numprocesses", None):  # The workers inherit these, and so have them before numpy loads.
        config.option.loadscopereorder = False  # It would start last the files of a few long tests.
        os.environ["OMP_NUM_THREADS"] = "1"  # Threads that spin for one another are slow on cores that are shared.
        os.environ.setdefault("TRACEKIT_MEMORY_GB", "0.44")  # The most at which DuckDB, too, keeps to one thread.
    elif "tcmalloc" in os.environ.get("LD_PRELOAD", ""):
        del os.environ["LD_PRELOAD"]  # The programs that a test starts run as they would for a user.
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
        return
    import torch

    logging.getLogger("instrumented_engine.model.fast_paths").setLevel(logging.DEBUG)  # A fallback's whole error.
    if not torch.cuda.is_available():
        raise pytest.UsageError(f"the GPU tests need a CUDA device, and torch {torch.__version__} sees none")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    if "PYTEST_XDIST_WORKER" in os.environ:  # Short files go last, so that the workers finish together.
        items.sort(key=lambda item: item.path.parent.name == "engine" and item.path.name not in LONG_ENGINE_FILES)


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside this clone")
    return folder


@pytest.fixture(scope="session")
def default_model(device):
    import instrumented_engine as ie
    from instrumented_engine.errors import ModelUnavailable

    try:
        return ie.load_model(device=device, dtype="float32")
    except ModelUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def tiny_model(device):
    import instrumented_engine as ie

    return ie.load_model("tiny-random", device=device, dtype="float32")


@pytest.fixture
def stall_file(tmp_path):
    return one_stall().write(tmp_path / "stall.jsonl")


@pytest.fixture(scope="module")
def _opened_files():
    return {}


@pytest.fixture
def open_once(monkeypatch, _opened_files):
    """For many commands on one file: it is read once, and each `tracekit.open` gets a new selection of all of it."""
    really_open = tracekit.open

    def open_file(path, **options):
        given = {name: option for name, option in options.items() if option}
        key = Path(path).absolute(), Path(path).read_bytes(), repr(given)
        if key not in _opened_files:
            _opened_files[key] = really_open(path, **options)
        return _opened_files[key].select()

    monkeypatch.setattr(tracekit, "open", open_file)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `tracekit` in this process. An exception that a user would see as a traceback fails the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tracekit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        document = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(code=stop.value.code, out=out, err=err, json=document, words=" ".join(out.split()))

    return run
