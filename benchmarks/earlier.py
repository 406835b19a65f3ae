"""An earlier commit's code, to be measured in the same run as today's."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.reporting import OUT


def checked_out(commit: str) -> Path:
    """A folder to import its two packages from."""
    folder = OUT / "earlier"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = ["git", "archive", f"--output={folder}.tar", commit, "instrumented_engine", "tracekit"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    shutil.unpack_archive(f"{folder}.tar", folder)
    return folder
