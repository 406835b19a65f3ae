import json

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import ROOT
from tracekit.cli.viewing import prepare_lab

NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_shows_a_widget(name, tmp_path, request):
    folder = prepare_lab(tmp_path, None, None).parent
    notebook = nbformat.read(folder / name, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without their outputs"
    if name == "6-run-the-engine.ipynb":
        request.getfixturevalue("default_model")
    else:
        notebook.cells.insert(0, nbformat.v4.new_code_cell("import sys; sys.modules['torch'] = None"))
    NotebookClient(notebook, timeout=600, store_widget_state=False, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)


def test_lab_works_on_copies_and_keeps_edits(tmp_path, stall_file):
    first = prepare_lab(tmp_path / "lab", None, None)
    first.write_text("my edits")
    mine = prepare_lab(tmp_path / "lab", stall_file, "it's")
    assert first.read_text() == "my edits"
    names = {}
    exec("".join(json.loads(mine.read_text())["cells"][0]["source"]), names)
    assert (names["TRACE"], names["RUN"]) == (str(stall_file), "it's")
