"""`tracekit samples`: the traces that ship with the package, on any install."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

import tracekit
from tracekit.cli.terminal import say, show_command
from tracekit.errors import TracekitError


def samples(folder: Annotated[Path, typer.Option(help="Where sample_traces/ and monitoring/ go.")] = Path()) -> None:
    """Copy out the sample traces, and the dashboard and alert rules. Files that you have already are kept."""
    copy_bundled("sample_traces/**/*.*", folder)
    copy_bundled("monitoring/*.*", folder)
    say(f"A Grafana dashboard and Prometheus rules for tracekit watch are in {folder / 'monitoring'}.")
    say(f"The samples are in {folder / 'sample_traces'}, with a README. Try:")
    show_command(f"tracekit diagnose {shlex.quote(str(folder / 'sample_traces' / 'prefill_interference.jsonl.gz'))}")


def bundled_folder() -> Path:
    package = Path(tracekit.__file__).parent
    return package / "bundled" if (package / "bundled").is_dir() else package.parent


def copy_bundled(pattern: str, folder: Path) -> None:
    try:
        for source in bundled_folder().glob(pattern):
            copy = folder / source.relative_to(bundled_folder())
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
    except OSError as error:
        raise TracekitError(f"cannot copy files to {folder}: {error.strerror}") from error
