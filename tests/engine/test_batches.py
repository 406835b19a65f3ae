"""What the host tells the device about a step: its tokens, its new blocks, and how to divide attention."""

import random
from array import array
from unittest import mock

import numpy as np
import pytest
import torch

from instrumented_engine.attention import block_tables
from instrumented_engine.attention.batch import Extents, Members, Segment, Shape
from instrumented_engine.attention.block_tables import BlockTables
from instrumented_engine.attention.cpu import CpuAttention
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.kv_cache import KVCache, LayerShape
from instrumented_engine.attention.tiles import PIECE_WORDS, choose_tiling

CPU = torch.device("cpu")
H100_TILING = choose_tiling(frozenset([LayerShape(32, 8, 128)]), 2, 132)


def test_a_batch_says_where_each_token_goes_and_pads_into_the_spare_block():
    encoder = BatchEncoder(KVCache([LayerShape(1, 1, 4)], 9, 4, torch.float32, CPU), CpuAttention, 2, 2)
    members = Members.of(Segment(3, [7, 8], [5, 2], samples=False), Segment(0, [9], [1]))
    batch = encoder.build(members, Shape(4, 2, 2, 1))
    assert [tensor.tolist() for tensor in batch.tokens] == [[7, 8, 9, 0], [3, 4, 0, 0], [2, 0]]
    assert batch.block_tables[batch.table_starts + batch.tokens.positions // 4].tolist() == [5, 2, 1, 9]
    assert batch.layout.tolist() == [0, 2, 3, 4, 4]


def test_a_step_sends_only_the_blocks_that_are_new(monkeypatch):
    sent = []
    monkeypatch.setattr(block_tables, "upload", lambda changes, _: sent.append(len(changes) // 2) or changes)
    on_device, tables = BlockTables(3, 600, 0, CPU), [array("q", range(500)) for _ in range(3)]
    for grown in ([], [], [1], [0, 2]):
        for index in grown:
            tables[index].append(7)
        on_device.place(tables)
        on_device.extend(tables, np.array([len(table) - 1 for table in tables]))
    assert sent == [1500, 1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_the_devices_tables_match_as_sequences_grow_pause_and_are_replaced(seed):
    rng = random.Random(seed)
    on_device, tables = BlockTables(4, 200, 0, CPU), [array("q", [0]) for _ in range(7)]
    for _ in range(60):
        tables[rng.randrange(7)] = array("q", rng.choices(range(99), k=rng.randint(1, 5)))
        members = rng.sample(tables, rng.randint(1, 4))
        for table in members:
            table.extend(rng.choices(range(99), k=rng.randint(0, 2)))
        starts = on_device.place(members)
        on_device.extend(members, np.array([len(table) - 1 for table in members]))
        found = [on_device.blocks[start:][: len(table)].tolist() for start, table in zip(starts, members, strict=True)]
        assert found == [list(table) for table in members]


def test_a_step_like_the_last_is_not_laid_out_again_and_says_the_same():
    def read(batch):
        blocks = batch.block_tables[batch.table_starts + batch.tokens.positions // 4]
        return [tensor.tolist() for tensor in (*batch.tokens, blocks, batch.layout)]

    cache, tables = KVCache([LayerShape(1, 1, 4)], 99, 4, torch.float32, CPU), [array("q", [0]), array("q", [1])]
    steady = BatchEncoder(cache, mock.Mock(wraps=CpuAttention), 2, 9)
    for position in range(20):
        if position == 10:  # As after a preemption.
            tables[1] = array("q", [70, 71, 72])
        for index, table in enumerate(tables):
            table.extend([2 * position + index] * (position // 4 >= len(table)))
        members, shape = Members.of(*(Segment(position, [position + 1], table) for table in tables)), Shape(4, 4, 4, 0)
        assert read(steady.build(members, shape)) == read(BatchEncoder(cache, CpuAttention, 2, 9).build(members, shape))
    assert steady.backend.lay_out.call_count == 2


def divide(lengths):
    """`lengths` are (context, new) tokens. Returns each row's splits, its first partial, and all pieces in use."""
    contexts, new = np.array(lengths).T
    shape = Members.of(*(Segment(context, [0] * tokens, []) for context, tokens in lengths)).shape()
    layout = H100_TILING.lay_out(Extents(new.cumsum() - new, new, contexts + new), shape)
    splits, first_partials, *pieces = np.split(layout, np.cumsum(H100_TILING.sizes(shape))[:-1])
    pieces = np.concatenate(pieces).reshape(-1, PIECE_WORDS)
    return shape, splits, first_partials, pieces[pieces[:, 1] > 0]


@pytest.mark.parametrize("chunk", [[], [(0, 300)]], ids=["decodes", "mixed"])
def test_one_long_context_is_spread_over_many_programs_and_short_ones_are_not(chunk):
    _, splits, _, _ = divide([*[(500, 1)] * 255, (100_000, 1), *chunk])
    assert 100_000 / splits[255] < 2000
    assert set(np.delete(splits, 255)) == {1}


def test_a_small_chunk_behind_a_long_context_is_split_too():
    _, splits, _, _ = divide([(10, 1), (100_000, 32)])
    assert splits.tolist() == [1] + [32] * 32


@pytest.mark.parametrize("seed", range(100))
def test_every_split_of_every_token_is_done_once_within_the_room_that_a_graph_has(seed):
    rng = random.Random(seed)
    lengths = [(int(10 ** rng.uniform(0, 5)), rng.choice([1, 1, 1, 2, 33, 500])) for _ in range(rng.randint(1, 30))]
    shape, splits, first_partials, pieces = divide(lengths)
    done = sorted((first + token, split) for first, tokens, split in pieces for token in range(tokens))
    assert done == [(row, split) for row in range(shape.tokens) for split in range(splits[row])]
    assert splits.min() >= 1
    partials = [first_partials[row] + split for row, split in done if splits[row] > 1]
    assert partials == list(range(len(partials)))
    assert len(partials) <= H100_TILING.num_partials(shape)
