"""Lines of a file in Arrow's layout, which is how DuckDB takes them without a copy."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise

import nanoarrow as na
from nanoarrow.c_array_stream import CArrayStream

from tracekit.formats.lines import Line, LineReader

PIECE_BYTES = 2**20  # DuckDB gives each piece to one thread.
_PIECE_SCHEMA = na.c_schema(na.struct({"line": na.int64(), "text": na.large_string()}))


class Piece:
    """Consecutive lines, laid out as Arrow has them, so that DuckDB reads them where they are."""

    def __init__(self) -> None:
        self.numbers, self.offsets, self.text = array("q"), array("q", [0]), bytearray()

    def append(self, line: Line) -> None:
        self.text += line.text
        self.numbers.append(line.number)
        self.offsets.append(len(self.text))

    def lines(self) -> Iterator[Line]:
        for number, (start, end) in zip(self.numbers, pairwise(self.offsets), strict=True):
            yield Line(number, bytes(self.text[start:end]))

    def as_arrow(self) -> object:
        size = len(self.numbers)
        line = na.c_array_from_buffers(na.int64(), size, [None, self.numbers])
        text = na.c_array_from_buffers(na.large_string(), size, [None, self.offsets, self.text])
        return na.c_array_from_buffers(_PIECE_SCHEMA, size, [None], children=[line, text])


class Lent:
    """DuckDB keeps whatever is registered until the transaction ends, so the list is emptied after use."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        arrays = [piece.as_arrow() for piece in self._pieces]
        return CArrayStream.from_c_arrays(arrays, _PIECE_SCHEMA).__arrow_c_stream__()


def in_pieces(lines: Iterable[Line]) -> Iterator[Piece]:
    piece = Piece()
    for line in lines:
        piece.append(line)
        if len(piece.text) >= PIECE_BYTES:
            yield piece
            piece = Piece()
    if piece.numbers:
        yield piece


def as_utf8(piece: Piece, reader: LineReader) -> Piece:
    """DuckDB takes Arrow's text on trust."""
    if _is_utf8(piece.text):
        return piece
    mended = Piece()
    for line in piece.lines():
        for saved in [line] if _is_utf8(line.text) else reader.salvage(line):
            mended.append(saved)
    return mended


def _is_utf8(text: bytes | bytearray) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True
