"""Cross-attention's inputs: where an image's keys go, and which of them each token sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmcore.layers import Decoder
from mmcore.step import UNENDING, CacheGroup, CacheOp, Capacity, CrossKeys, CrossWrite
from mmcore.worker.cache.base import GroupInputs, TokenRows
from mmcore.worker.cache.page_tables import PageTables
from mmcore.worker.cache.storage import KVCache, dummy_block
from mmcore.worker.transfers import InputBuffer
from mmcore_kernels import Visibility
from mmcore_kernels.capture_safety import upload


class CrossInputs(GroupInputs):
    """A chunk's view is its request's `CrossKeys`, or None if it attends to no image."""

    def __init__(self, group: CacheGroup, cache: KVCache, capacity: Capacity) -> None:
        super().__init__(group, cache, capacity)
        pages_per_block = group.block_rows // cache.page_size
        # From a block's number to its pages, in any one layer of the group.
        self._offsets = np.arange(pages_per_block, dtype=np.int32) * len(group.layers)
        self._stride = cache.layout.pages_per_block(group.layer_state)
        pages = capacity.request_image_blocks * pages_per_block
        shape, offsets = (capacity.sequences, pages), self._offsets.tolist()
        self._table = PageTables(shape, cache.device, self._stride, offsets=offsets)
        self._ranges = InputBuffer((2, capacity.step_rows), cache.device)
        self.buffers = self._table, self._ranges

    def fill(self, rows: TokenRows) -> None:
        views: list[CrossKeys | None] = [chunk.cache[self.group.index] for chunk in rows.chunks]
        self.in_use = any(views)
        self._table.hold(rows.table_rows, [keys.blocks if keys else [] for keys in views])
        starts, stops = [0] * rows.padded, [0] * rows.padded
        for chunk, keys, first in zip(rows.chunks, views, rows.firsts.tolist(), strict=True):
            begin, end, offset = chunk.start, chunk.stop, first - chunk.start
            for span, image_rows in keys.places if keys else ():
                for row in range(max(span.start, begin) + offset, min(span.stop, end) + offset):
                    if not stops[row]:  # adjacent images form one range
                        starts[row] = image_rows.start
                    stops[row] = image_rows.stop
        self._ranges.write(2, rows.padded)[:] = starts, stops

    def batch_fields(self, sequences: Tensor, longest_run: int, runs: int) -> dict[str, Any]:
        if not self.in_use:
            return {}
        starts, stops = self._ranges.device[:, : len(sequences)].unbind()
        return {
            "cross": Visibility(self._table.device, sequences, starts, stops, longest_run, runs)
        }

    def dummy(
        self, token_entries: Sequence[int], image_entries: Sequence[int], image_rows: int
    ) -> tuple[object, list[CacheOp]]:
        if not image_rows:
            return None, []
        image_blocks = [dummy_block(self.cache.layout, entry) for entry in image_entries]
        write = CrossWrite(0, self.group.index, None, image_blocks, range(image_rows))
        return CrossKeys(image_blocks, [(range(UNENDING), write.rows)]), [write]

    def run(self, op: CacheOp, decoder: Decoder, features: Tensor | None) -> None:
        assert isinstance(op, CrossWrite) and features is not None
        rows, size = np.arange(op.rows.start, op.rows.stop), self.cache.page_size
        slots = (self._pages(op.blocks)[rows // size] * size + rows % size).astype(np.int32)
        decoder.write_cross(features, self.cache.layers, upload(slots, self.cache.device))

    def _pages(self, blocks: Sequence[int]) -> NDArray[np.int32]:
        return (np.array(blocks, np.int32)[:, None] * self._stride + self._offsets).ravel()
