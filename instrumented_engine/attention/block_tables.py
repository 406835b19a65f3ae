"""The running sequences' block tables, kept on the device, so that a step sends only the blocks that are new."""

from array import array
from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch

from instrumented_engine.attention.batch import Ints, upload


class BlockTables:
    """A row for each table, which is known by its identity. A table may grow, but must not otherwise change."""

    def __init__(self, num_rows: int, longest_table: int, spare_block: int, device: torch.device) -> None:
        self._width = longest_table
        self.padding_start = num_rows * longest_table
        self.blocks = torch.empty(self.padding_start + 1, dtype=torch.int64, device=device)
        self.blocks[-1] = spare_block
        self._row_of_id: dict[int, int] = {}
        self._tables: list[Sequence[int] | None] = [None] * num_rows  # Held, or their ids could be used again.
        self._num_sent = np.zeros(num_rows, np.int64)
        self._last_step = np.zeros(num_rows, np.int64)
        self._step = 0
        self._placed: Ints = np.empty(0, np.int64)

    def place(self, tables: Sequence[Sequence[int]]) -> Ints:
        """Gives each of a step's tables a row, and returns where each begins in `blocks`."""
        self._step += 1
        rows = np.fromiter(map(self._row_of_id.get, map(id, tables), repeat(-1)), np.int64, len(tables))
        is_known = rows >= 0
        self._last_step[rows[is_known]] = self._step
        for index in (~is_known).nonzero()[0].tolist():
            rows[index] = self._claim_row(tables[index])
        self._placed = rows
        return rows * self._width

    def extend(self, tables: Sequence[Sequence[int]], last_needed: Ints) -> None:
        """Sends each of the tables that were last placed as far as its entry `last_needed`, at least."""
        (behind,) = (self._num_sent[self._placed] <= last_needed).nonzero()
        if not len(behind):
            return
        rows, places, blocks, lengths = self._placed[behind], array("q"), array("q"), []
        for index, row, sent in zip(behind.tolist(), rows.tolist(), self._num_sent[rows].tolist(), strict=True):
            table, start = tables[index], row * self._width
            places.extend(range(start + sent, start + len(table)))
            blocks.extend(table[sent:])
            lengths.append(len(table))
        assert max(lengths) <= self._width
        self._num_sent[rows] = lengths
        changes = upload(torch.frombuffer(places + blocks, dtype=torch.int64), self.blocks.device)
        self.blocks.index_copy_(0, *changes.chunk(2))

    def _claim_row(self, table: Sequence[int]) -> int:
        """Takes the row that has been idle longest. If its sequence does come back, it is sent again."""
        if id(table) not in self._row_of_id:
            row = int(self._last_step.argmin())
            assert self._last_step[row] < self._step, "a step has more members than there are rows"
            self._row_of_id.pop(id(self._tables[row]), None)
            self._row_of_id[id(table)], self._tables[row] = row, table
            self._num_sent[row], self._last_step[row] = 0, self._step
        return self._row_of_id[id(table)]
