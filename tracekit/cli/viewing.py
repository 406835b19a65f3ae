"""The commands that show the walk: as a file, and in JupyterLab."""

import hashlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

import tracekit
from instrumented_engine.errors import install_hint
from tracekit.cli import options
from tracekit.cli.samples import bundled_folder, copy_bundled
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_json, warn
from tracekit.errors import TracekitError
from tracekit.lake.place import is_url
from tracekit.store.files import PathLike, is_trace

_FIRST_NOTEBOOK = "1-diagnose-a-trace.ipynb"


@with_selection
def report(
    trace: options.TracePath,
    selection: Selection,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")],
    slo_ttft_ms: options.TtftTarget = None,
    slo_tpot_ms: options.TpotTarget = None,
    slo_itl_ms: options.ItlTarget = None,
    baseline: options.Baseline = None,
    baseline_run: options.BaselineRun = None,
    test_advice: options.TestAdvice = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the diagnosis, with its charts, as one self-contained HTML file."""
    if out.is_file() and (is_trace(out) or out.resolve() == Path(trace).resolve()):
        raise TracekitError(f"{out} is a trace; the report would overwrite it")
    selection.open(trace).report(
        out,
        slo_ttft_ms=slo_ttft_ms,
        slo_tpot_ms=slo_tpot_ms,
        slo_itl_ms=slo_itl_ms,
        baseline=options.open_baseline(trace, baseline, baseline_run),
        test_advice=test_advice,
    )
    if as_json:
        show_json({"report": str(out)})
    else:
        say(f"Wrote {out}.")


def lab(
    trace: Annotated[str | None, typer.Argument(metavar="[TRACE]", help="Default: a sample.")] = None,
    run: options.Run = None,
    all_runs: options.AllRuns = False,
    folder: Annotated[Path, typer.Option(help="Where your copies of the notebooks go.")] = Path("tracekit-lab"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 8888,
    browser: Annotated[bool, typer.Option(help="Open a browser.")] = True,
) -> None:
    """Open copies of the notebooks in JupyterLab. Copies that you have already are kept."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise TracekitError(f"this needs JupyterLab: {install_hint('lab')}. `tracekit samples` and `report` do not")
    if trace:
        with tracekit.open(trace, run=run, all_runs=all_runs) as opened:
            run = opened.runs if run or all_runs else None
    notebook = prepare_lab(folder, trace, run[0] if run and len(run) == 1 else run)
    warn(f"The notebooks are in {notebook.parent}.")
    command = [sys.executable, "-m", "jupyterlab", f"--notebook-dir={folder.absolute()}"]
    # Unlike a file to open, this is also in the URL that is printed.
    command += [f"--LabApp.default_url=/lab/tree/{quote(notebook.relative_to(folder).as_posix())}"]
    command += ["--ip=127.0.0.1", f"--port={port}"]
    # JupyterLab would otherwise ask the internet for news, updates and extensions.
    command += [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command += [] if browser else ["--no-browser"]
    command += ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    os.execv(sys.executable, command)


def prepare_lab(folder: Path, trace: PathLike | None, run: str | list[str] | None) -> Path:
    """Copies what is not there yet, and returns the notebook to open first."""
    copy_bundled("notebooks/*.ipynb", folder)
    copy_bundled("sample_traces/**/*.*", folder)
    if trace is None:
        return folder / "notebooks" / _FIRST_NOTEBOOK
    try:
        return _notebook_for(
            bundled_folder() / "notebooks" / _FIRST_NOTEBOOK, folder / "notebooks", os.fspath(trace), run
        )
    except OSError as error:
        raise TracekitError(f"cannot copy the notebooks to {folder}: {error.strerror}") from error


def _notebook_for(template: Path, folder: Path, trace: str, run: str | list[str] | None) -> Path:
    """A copy whose first cell names the trace. An earlier copy for the same trace is used again."""
    notebook = json.loads(template.read_text(encoding="utf-8"))
    first_cell = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    place = trace if is_url(trace) else str(Path(trace).resolve())
    first_cell["source"] = [f"TRACE = {place!r}\n", f"RUN = {run!r}"]
    stem = "".join(letter if letter.isalnum() else "-" for letter in Path(place).name.partition(".")[0])
    digest = hashlib.sha256("".join(first_cell["source"]).encode()).hexdigest()[:6]
    path = folder / f"diagnose-{stem}-{digest}.ipynb"
    if not path.exists():
        path.write_text(json.dumps(notebook, indent=1), encoding="utf-8")
    return path
