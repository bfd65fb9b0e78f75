"""Self-attention's inputs: where each token's keys go, and which keys it sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmcore.step import CacheGroup, CacheOp, Capacity
from mmcore.worker.cache.base import GroupInputs, TokenRows
from mmcore.worker.cache.storage import KVCache
from mmcore.worker.transfers import InputBuffer
from mmcore_kernels import Visibility


class PagedInputs(GroupInputs):
    """A chunk's view is its request's block table."""

    def __init__(self, group: CacheGroup, cache: KVCache, capacity: Capacity) -> None:
        super().__init__(group, cache, capacity)
        pages = -(-capacity.context // cache.page_size)
        self._table = InputBuffer((capacity.sequences, pages), cache.device)
        self._fields = InputBuffer((3, capacity.step_tokens), cache.device)
        self.buffers = self._table, self._fields

    def fill(self, rows: TokenRows) -> None:
        tables = [chunk.cache[self.group.index] for chunk in rows.chunks]
        table = self._table.write(len(tables), max(map(len, tables)))
        for row, blocks in zip(table, tables, strict=True):
            row[: len(blocks)] = blocks
        slots, _, key_stops = self._fields.write(3, rows.padded)  # the keys always start at 0
        size, live = self.cache.page_size, len(rows.indices)
        slots[:live] = table[rows.sequences, rows.indices // size] * size + rows.indices % size
        key_stops[:live] = rows.indices + 1
        slots[live:], key_stops[live:] = -1, 0

    def batch_fields(self, sequences: Tensor, longest_run: int, runs: int) -> dict[str, Any]:
        slots, starts, stops = self._fields.device[:, : len(sequences)].unbind()
        table = self._table.device
        seen = Visibility(table, sequences, starts, stops, longest_run, runs, causal=runs > 0)
        return {"slots": slots, "seen": seen}

    def dummy(
        self, token_blocks: Sequence[int], image_blocks: Sequence[int], image_rows: int
    ) -> tuple[object, list[CacheOp]]:
        return token_blocks, []
