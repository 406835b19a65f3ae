"""A text file's lines, whatever its encoding and compression."""

import io
from collections.abc import Iterator

from tracekit.errors import TracekitError
from tracekit.formats.sniffing import SniffedFile
from tracekit.formats.unpacking import BrokenCompression, Unpacker

# No line of statistics or settings comes near this. A longer one is handed on in pieces.
_LONGEST_LINE = 2**18


def text_lines(file: SniffedFile, problems: list[str]) -> Iterator[str]:
    """With their line ends. If the compression is damaged, those before the damage."""
    try:
        with Unpacker(file.path).open() as stream, io.TextIOWrapper(stream, file.encoding, errors="replace") as text:
            while line := text.readline(_LONGEST_LINE):
                yield line.removeprefix("\ufeff").replace("\xa0", " ")  # As copied from a web page.
    except (EOFError, BrokenCompression):
        problems.append(f"{file.path.name} is cut off or damaged, and was read up to there.")
    except OSError as error:
        raise TracekitError(f"cannot read {file.path}: {error.strerror}") from error
