"""Takes the table `change_lists` through the decoder, into `decoded_pieces` and `unreadable_steps`."""

from array import array

import nanoarrow as na
from nanoarrow.c_array_stream import CArrayStream

from tracekit.store.database import Connection, value
from tracekit.store.digest.change_lists import PIECE_COLUMNS, ChangeDecoder

_STEPS_PER_FETCH = 20_000
_VALUES_PER_INSERT = 2**21


def decode_change_lists(db: Connection) -> None:
    db.execute(f"""
        CREATE TEMP TABLE decoded_pieces ({", ".join(f"{name} BIGINT" for name in PIECE_COLUMNS)});
        CREATE TEMP TABLE unreadable_steps (no BIGINT);
    """)
    decoder, num_steps = ChangeDecoder(), value(db, "SELECT count(*) FROM change_lists")
    for first in range(0, num_steps, _STEPS_PER_FETCH):
        page = f"no >= {first} AND no < {first + _STEPS_PER_FETCH}"
        for step in db.execute(
            f"SELECT no, is_next, is_full, text FROM change_lists WHERE {page} ORDER BY no"
        ).fetchall():
            decoder.read(*step)
            if len(decoder.pieces) > _VALUES_PER_INSERT:
                _move(db, decoder.pieces, "decoded_pieces", len(PIECE_COLUMNS))
    decoder.interrupt(num_steps)
    _move(db, decoder.pieces, "decoded_pieces", len(PIECE_COLUMNS))
    _move(db, decoder.unreadable_nos, "unreadable_steps", 1)


def _move(db: Connection, rows: "array[int]", table: str, width: int) -> None:
    """DuckDB keeps whatever is registered until the transaction ends, so it is lent only what is then emptied."""
    if rows:
        db.register("lent_rows", _Rows(rows, width))
        db.execute(f"INSERT INTO {table} FROM lent_rows; DROP VIEW lent_rows")
        del rows[:]


class _Rows:
    def __init__(self, rows: "array[int]", width: int) -> None:
        self._rows, self._width = rows, width

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        size, columns = len(self._rows) // self._width, range(self._width)
        schema = na.c_schema(na.struct({f"column_{n}": na.int64() for n in columns}))
        children = [na.c_array_from_buffers(na.int64(), size, [None, self._rows[n :: self._width]]) for n in columns]
        batch = na.c_array_from_buffers(schema, size, [None], children=children)
        return CArrayStream.from_c_arrays([batch], schema).__arrow_c_stream__()
