"""Finds span files and reads their lines, whether or not they are compressed."""

import codecs
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracekit.errors import TracekitError

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_LINE_BYTES = 256 * 2**20

_logger = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    text: bytes


def span_files(path: Path) -> list[Path]:
    """The file itself, or a folder's span files. Other files there are passed over, with a warning."""
    if not path.exists():
        raise TracekitError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = sorted(child for child in path.iterdir() if child.is_file() and not child.name.startswith("."))
    found = [file for file in files if holds_spans(file)]
    if not found:
        raise TracekitError(f"the folder {path} holds no span files")
    if others := [file.name for file in files if file not in found and file.stat().st_size]:
        _logger.warning("passed over in %s, as they hold no spans: %s", path, ", ".join(others))
    return found


class LineReader:
    """Iterates over a file's non-blank lines. Afterwards, `problem` says whether its end was cut off."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None

    def __iter__(self) -> Iterator[Line]:
        number = 0
        try:
            with _open(self.path) as file:
                while text := file.readline(_MAX_LINE_BYTES):
                    number += 1
                    if len(text) == _MAX_LINE_BYTES:
                        raise TracekitError(f"{self.path}, line {number}: longer than the limit of 256 MiB")
                    text = text.removeprefix(codecs.BOM_UTF8)
                    if _is_cut_off(text):
                        self.problem = f"{self.path.name} ends part-way through line {number}"
                    elif not text.isspace():
                        yield Line(number, text)
        except EOFError:
            self.problem = f"{self.path.name} is a gzip file that is cut off after line {number}"
        except (gzip.BadGzipFile, zlib.error) as error:
            raise TracekitError(f"{self.path} is a damaged gzip file: {error}") from error
        except OSError as error:
            raise TracekitError(f"cannot read {self.path}: {error.strerror}") from error


def _open(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        is_gzip = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if is_gzip else path.open("rb")


def holds_spans(path: Path) -> bool:
    try:
        with _open(path) as file:
            return b'"resourceSpans"' in file.read1(4096)
    except (OSError, EOFError, zlib.error):
        return True  # Reading it for real will say what is wrong.


def _is_cut_off(text: bytes) -> bool:
    """Only a last line can lack its newline, and only one that began as a request counts as cut off."""
    opening = b'{"resourceSpans"'
    if text.endswith(b"\n") or not text.strip() or not opening.startswith(text.lstrip()[: len(opening)]):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return True
    return False
