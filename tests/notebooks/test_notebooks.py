import json
import shutil
from contextlib import contextmanager

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import ROOT
from tests.support.thorough import only_some
from tracekit.cli.viewing import prepare_lab

NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
NEEDS_THE_ENGINE = "6-run-the-engine.ipynb"
FOR_VLLM = "7-diagnose-your-vllm.ipynb"
WIDGET = "application/vnd.jupyter.widget-view+json"


@contextmanager
def kernel_in(lab, prelude=""):
    """Yields a function that runs a notebook of the lab in an empty namespace, and returns its outputs' types."""
    folder = prepare_lab(lab, None, None).parent
    client = NotebookClient(
        nbformat.v4.new_notebook(), timeout=600, store_widget_state=False, resources={"metadata": {"path": folder}}
    )

    def run(name):
        client.nb = nbformat.read(folder / name, as_version=4)
        cells = client.nb.cells
        assert not any(cell.get("outputs") for cell in cells), "commit notebooks without their outputs"
        cells.insert(0, nbformat.v4.new_code_cell(f"{prelude}\n%reset -f"))
        for index, cell in enumerate(cells):
            client.execute_cell(cell, index)
        return {kind for cell in cells for output in cell.get("outputs", []) for kind in output.get("data", {})}

    with client.setup_kernel():
        yield run


@pytest.fixture(scope="module")
def run_without_torch(tmp_path_factory):
    with kernel_in(tmp_path_factory.mktemp("lab"), "import sys; sys.modules['torch'] = None") as run:
        yield run


@pytest.mark.parametrize("name", only_some([name for name in NOTEBOOKS if name != NEEDS_THE_ENGINE]))
def test_a_notebook_runs_and_shows_a_widget(name, run_without_torch):
    assert WIDGET in run_without_torch(name)


@pytest.mark.thorough
def test_the_engines_notebook_runs_and_shows_a_widget(default_model, tmp_path):
    with kernel_in(tmp_path) as run:
        assert WIDGET in run(NEEDS_THE_ENGINE)


def run_here(name, **settings):
    """Runs a notebook's code in this process, with other values in the cells that set one. Returns its names."""
    names = {}
    for cell in nbformat.read(ROOT / "notebooks" / name, as_version=4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
            names |= settings
    return names


def test_the_vllm_notebook_needs_only_vllms_own_spans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where no sample is within reach.
    shutil.copy(ROOT / "sample_traces" / "vllm" / "own-spans.jsonl.gz", "mine.jsonl.gz")
    names = run_here(FOR_VLLM, SPANS="mine.jsonl.gz")
    assert names["own"].blame().interference_ns.max() > 0
    assert "full" not in names


@pytest.mark.thorough
def test_the_vllm_notebook_sets_step_spans_beside_the_estimates(monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    seconds = run_here(FOR_VLLM, STEPS="../sample_traces/vllm/plug-in.jsonl.gz")["seconds"]
    assert seconds.shape == (5, 2)
    assert seconds.iloc[0].min() > 0


def test_lab_works_on_copies_and_keeps_edits(tmp_path, stall_file):
    first = prepare_lab(tmp_path / "lab", None, None)
    first.write_text("my edits")
    mine = prepare_lab(tmp_path / "lab", stall_file, "it's")
    assert first.read_text() == "my edits"
    names = {}
    exec("".join(json.loads(mine.read_text())["cells"][0]["source"]), names)
    assert (names["TRACE"], names["RUN"]) == (str(stall_file), "it's")
