"""Divides a step's attention into pieces of about equal work for a GPU.

A tile is some new tokens of one sequence. One that must read far more keys than its share is split, so that several
programs each read a part and a second kernel merges their results. One long context then does not hold up the step.
"""

import functools
from typing import NamedTuple

import numpy as np

from instrumented_engine.attention.batch import Extents, Ints, Shape
from instrumented_engine.attention.kv_cache import LayerShape

MIN_TILE_SIDE = 16  # The least that a tensor core multiplies.
PIECE_WORDS = 3
"""A piece is its tile's first row, the tile's number of tokens, and which split of the tile it is."""


class Cut(NamedTuple):
    """How one kind of segment is divided."""

    tile_tokens: int
    most_splits: int
    """Over all of a step's tiles that are split. It bounds the launch and the partial results, as a graph needs."""
    least_keys: int
    """A split with fewer would cost more to merge than it saves."""


class Tiling(NamedTuple):
    """Singles and chunks are launched apart, as a decode would leave most of a prompt's tile empty."""

    single: Cut
    chunk: Cut

    def num_pieces(self, shape: Shape) -> tuple[int, int]:
        """The most that a step of this shape can have: of singles, and of chunks."""
        chunk_tiles = shape.tokens // self.chunk.tile_tokens + shape.chunks
        return (
            shape.singles and shape.singles + self.single.most_splits,
            shape.chunks and chunk_tiles + self.chunk.most_splits,
        )

    def num_partials(self, shape: Shape) -> int:
        """The most partial results, each of one token and one split."""
        return self.single.most_splits + (shape.chunks and self.chunk.most_splits * self.chunk.tile_tokens)

    def sizes(self, shape: Shape) -> list[int]:
        """Of the layout's parts: each row's splits, each row's first partial result, and the two lists of pieces."""
        return [shape.tokens, shape.tokens, *(PIECE_WORDS * count for count in self.num_pieces(shape))]

    def lay_out(self, extents: Extents, shape: Shape) -> Ints:
        """Rows of padding have no splits, and pieces past the last have no tokens."""
        layout = np.zeros(sum(sizes := self.sizes(shape)), np.int64)
        row_splits, first_partials = layout[: 2 * shape.tokens].reshape(2, -1)
        pieces = layout[2 * shape.tokens :].reshape(-1, PIECE_WORDS)
        singles = extents
        if shape.chunks:
            is_single = extents.new_tokens == 1
            singles = Extents(*(column[is_single] for column in extents))
            tiles = _tiles(Extents(*(column[~is_single] for column in extents)), self.chunk.tile_tokens)
            splits = _split(tiles, self.chunk, pieces[sizes[2] // PIECE_WORDS :])
            rows = tiles.first_rows.repeat(tiles.new_tokens) + _counting_up(tiles.new_tokens)
            row_splits[rows] = splits.repeat(tiles.new_tokens)
        row_splits[singles.first_rows] = _split(singles, self.single, pieces)
        first_partials[1:] = (row_splits * (row_splits > 1))[:-1].cumsum()
        return layout


@functools.cache
def choose_tiling(layers: frozenset[LayerShape], itemsize: int, multiprocessors: int) -> Tiling:
    """One for all layers. A multiprocessor holds a few programs of singles at once, or one of chunks."""
    kv_heads = min(layer.num_kv_heads for layer in layers)
    tile_tokens = min(_chunk_rows(layer.head_dim, itemsize) * layer.num_kv_heads // layer.num_heads for layer in layers)
    return Tiling(
        single=Cut(1, most_splits=max(8 * multiprocessors // kv_heads, 2), least_keys=128),
        chunk=Cut(max(tile_tokens, 1), most_splits=max(2 * multiprocessors // kv_heads, 2), least_keys=512),
    )


def _chunk_rows(dim: int, itemsize: int) -> int:
    """Pairs of a token and a head in one program: the most that stay in registers."""
    if itemsize == 4:
        return MIN_TILE_SIDE
    return 128 if dim <= 128 else 32


def _tiles(chunks: Extents, tile_tokens: int) -> Extents:
    counts = -(-chunks.new_tokens // tile_tokens)
    first_rows, new_tokens, kv_tokens = (column.repeat(counts) for column in chunks)
    offsets = _counting_up(counts) * tile_tokens
    lengths = np.minimum(new_tokens - offsets, tile_tokens)
    return Extents(first_rows + offsets, lengths, kv_tokens - new_tokens + offsets + lengths)


def _split(tiles: Extents, cut: Cut, pieces: Ints) -> Ints:
    """Fills in `pieces`, longest first so that none is left running alone. Returns each tile's number of splits."""
    share = max(-(-int(tiles.kv_tokens.sum()) // cut.most_splits), cut.least_keys)
    splits = np.maximum(tiles.kv_tokens // share, 1)
    order = (tiles.kv_tokens // splits).argsort()[::-1]
    if (num_pieces := splits.sum()) > len(splits):
        pieces[:num_pieces, 2] = _counting_up(splits[order])
        order = order.repeat(splits[order])
    pieces[:num_pieces, 0], pieces[:num_pieces, 1] = tiles.first_rows[order], tiles.new_tokens[order]
    return splits


def _counting_up(counts: Ints) -> Ints:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    starts: Ints = (counts.cumsum() - counts).repeat(counts)
    return np.arange(len(starts), dtype=np.int64) - starts
