"""From what a user names, to the files that it stands for."""

import atexit
import functools
import glob
import itertools
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.formats.sniffing import SniffedFile, sniff

STANDARD_INPUT = Path("-")

_logger = logging.getLogger(__name__)


def span_files(path: Path, listed: list[SniffedFile] | None = None) -> list[SniffedFile]:
    """A file; or the span files in a folder, or that match a pattern. Others are passed over, with a warning.

    `listed` is those to choose from, if the path has been looked at already.
    """
    files = named_files(path) if listed is None else listed
    if path == STANDARD_INPUT or (path.exists() and not path.is_dir()):
        return files
    where = f"the folder {path}" if path.is_dir() else f"what {path} matches"
    if not (found := [file for file in files if file.holds_spans]):
        raise TracekitError(f"{where} holds no span files")
    if others := [file.path.name for file in files if not file.holds_spans and file.path.stat().st_size]:
        _logger.warning("passed over in %s, as they hold no spans: %s", where, ", ".join(others))
    return found


def named_files(path: Path) -> list[SniffedFile]:
    """Whatever they hold."""
    if path == STANDARD_INPUT or path.is_fifo():
        return [sniff(_copy_of_stream(path))]
    if path.is_dir():
        files = [child for child in path.iterdir() if not child.name.startswith(".")]
    elif path.exists():
        return [sniff(path)]
    elif glob.has_magic(str(path)):
        files = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    else:
        raise TracekitError(f"{path} does not exist")
    return [sniff(file) for file in sorted(files) if file.is_file()]


def folder_names(paths: Iterable[Path]) -> dict[Path, str]:
    """For each file: its folder's name, or if another's has that too, as much of its path as tells them apart."""
    folders = {path: path.resolve().parent.parts for path in paths}
    distinct = set(folders.values())
    depth = next(n for n in itertools.count(1) if len({parts[-n:] for parts in distinct}) == len(distinct))
    return {path: "-".join(parts[-depth:]) for path, parts in folders.items()}


@functools.cache
def _copy_of_stream(path: Path) -> Path:
    """A stream can be read only once, and its start is needed twice."""
    if path == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
        raise TracekitError("- stands for standard input, and nothing is piped to it")
    folder = tempfile.TemporaryDirectory(prefix="tracekit-")
    atexit.register(folder.cleanup)
    copy = Path(folder.name) / ("standard input" if path == STANDARD_INPUT else path.name)
    try:
        with copy.open("wb") as file, sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as stream:
            shutil.copyfileobj(stream, file)
    except OSError as error:
        raise TracekitError(f"cannot read {copy.name}: {error.strerror}") from error
    return copy
