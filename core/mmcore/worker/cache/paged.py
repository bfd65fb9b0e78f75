"""Self-attention's inputs: where each token's keys go, and which keys it sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmcore.layer_state import PagedState
from mmcore.layers.batch import BlockTable
from mmcore.step import CacheGroup, CacheOp, Capacity
from mmcore.worker.cache.base import GroupInputs, TokenRows
from mmcore.worker.cache.page_tables import PageTables
from mmcore.worker.cache.storage import KVCache, dummy_block
from mmcore.worker.transfers import InputBuffer
from mmcore_kernels import Visibility

# The CPU's attention sums keys in segments at multiples of this, and must do so in any chunk.
_SEGMENT = 256
_STARTS, _STOPS, _SLOTS = range(3)


class PagedInputs(GroupInputs):
    """A chunk's view is its request's block table. Each block of an entry has a page table.

    Where the layers are of several kinds, a window's page table leaves out what lies well behind
    it, and its keys are counted from there.
    """

    def __init__(self, group: CacheGroup, cache: KVCache, capacity: Capacity) -> None:
        super().__init__(group, cache, capacity)
        state, layout, size = group.layer_state, cache.layout, cache.page_size
        assert isinstance(state, PagedState)
        self._window = state.window or 0
        paged = sum(isinstance(other.layer_state, PagedState) for other in cache.groups)
        self._is_only_table = paged == group.entry_blocks == 1 and not group.two_way
        self._skips = bool(self._window) and not self._is_only_table
        self._unit = max(_SEGMENT, size)
        tokens = capacity.context
        if self._skips:
            tokens = min(tokens, self._window + capacity.step_rows + self._unit)
        shape = capacity.sequences, -(-tokens // size)
        stride, parts = layout.pages_per_block(state), group.entry_blocks
        self._tables = PageTables(shape, cache.device, stride, parts=parts)
        self._fields = InputBuffer((_SLOTS + parts, capacity.step_rows), cache.device)
        self.buffers = self._tables, self._fields
        self._parts = {layer: layout.page_of(group, layer)[0] for layer in group.layers}
        self._parts |= {n: self._parts[s] for n, s in layout.sources.items() if s in self._parts}
        self._has_spans = False
        self._last_rows = self._lengths = np.zeros(0, np.int64)  # of the chunks

    def fill(self, rows: TokenRows) -> None:
        size, live, parts = self.cache.page_size, len(rows.indices), self.group.entry_blocks
        index, indices = self.group.index, rows.indices
        views = [chunk.cache[index] for chunk in rows.chunks]
        self._last_rows, self._lengths = rows.firsts + rows.lengths - 1, rows.lengths
        if self._skips:
            behind = np.maximum(indices[rows.firsts] + 1 - self._window, 0)
            skipped = behind // self._unit * self._unit
            firsts, stops = skipped // size * parts, (indices[self._last_rows] // size + 1) * parts
            cuts = map(slice, firsts.tolist(), stops.tolist())
            views = [view[cut] for view, cut in zip(views, cuts, strict=True)]
            indices = indices - skipped.repeat(rows.lengths)
        self._tables.hold(rows.table_rows, views)
        columns, offsets = np.divmod(indices, size)
        fields = self._fields.write(_SLOTS + parts, rows.padded)
        fields[_SLOTS:, :live] = self._tables.by_part[:, rows.sequences, columns] * size + offsets
        fields[_STOPS, :live] = indices + 1
        fields[_SLOTS:, live:], fields[_STOPS, live:] = -1, 0
        if self.group.two_way:
            self._open_spans(rows, fields)

    def _open_spans(self, rows: TokenRows, fields: NDArray[np.int32]) -> None:
        """The kernels count a window back from a range's end, so here it is given as the start."""
        with_images = [
            pair for pair in zip(rows.chunks, rows.firsts, strict=True) if pair[0].images
        ]
        self._has_spans = rows.mixed or bool(with_images)
        starts, stops = fields[_STARTS], fields[_STOPS]
        starts[:] = np.maximum(stops - self._window, 0) if self._has_spans and self._window else 0
        for chunk, first in with_images:
            left_out = chunk.start + 1 - stops[first]
            for span in (span for image in chunk.images for span in image.unbroken_spans):
                start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
                if start < stop:
                    stops[first + start - chunk.start : first + stop - chunk.start] = (
                        stop - left_out
                    )

    def batch_fields(self, sequences: Tensor, longest_run: int, runs: int) -> dict[str, Any]:
        starts, stops, *slots = self._fields.device[:, : len(sequences)].unbind()
        ranges, causal = (sequences, starts, stops), runs > 0 and not self._has_spans
        host_runs = self._host_runs() if causal and longest_run > 1 else ()
        tables = [
            BlockTable(
                own,
                Visibility(pages, *ranges, longest_run, runs, causal, host_runs=host_runs),
                two_way=self.group.two_way,
                windowed=self._has_spans,
            )
            for pages, own in zip(self._tables.on_device, slots, strict=True)
        ]
        fields = {"slots": tables[0].slots, "seen": tables[0].seen}
        if self._is_only_table:
            return fields
        return {**fields, "tables": {layer: tables[part] for layer, part in self._parts.items()}}

    def _host_runs(self) -> list[tuple[int, int]]:
        stops = self._fields.host[_STOPS, self._last_rows]
        return [*zip(self._lengths.tolist(), stops.tolist(), strict=True)]

    def dummy(
        self, token_entries: Sequence[int], image_entries: Sequence[int], image_rows: int
    ) -> tuple[object, list[CacheOp]]:
        firsts = (dummy_block(self.cache.layout, entry, self.group) for entry in token_entries)
        return [first + part for first in firsts for part in range(self.group.entry_blocks)], []
