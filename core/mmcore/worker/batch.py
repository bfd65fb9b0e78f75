"""Turns a plan's chunks into the tensors that the decoder reads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mmcore.layers import Batch
from mmcore.step import Chunk, CrossKeys
from mmcore.worker.cache import KVCache
from mmcore_kernels import Visibility
from mmcore_kernels.capture_safety import upload

_FIELDS = 9
_TOKEN, _POSITION, _SLOT, _SEQUENCE, _REGIME, _START, _STOP, _CROSS_START, _CROSS_STOP = range(
    _FIELDS
)


class BatchBuffers:
    """Inputs at fixed addresses, as graphs need. Rows past the live ones write and see nothing."""

    def __init__(
        self, cache: KVCache, tokens: int, sequences: int, context: int, cross_blocks: int = 0
    ) -> None:
        self.cache = cache
        pages = -(-context // cache.page_size)
        cross_pages = cross_blocks * cache.cross_block_rows // cache.page_size
        shapes = (_FIELDS, tokens), (sequences, pages), (sequences, cross_pages)
        self._host = [np.zeros(shape, np.int32) for shape in shapes]
        self._device = [torch.from_numpy(array).to(cache.device) for array in self._host]
        self.token_ids = self._device[0][_TOKEN]
        self.takes_cross = cross_pages > 0

    def fill(self, chunks: Sequence[Chunk], padded_rows: int = 0) -> None:
        fields, table, _ = self._host
        size, row = self.cache.page_size, 0
        for index, chunk in enumerate(chunks):
            table[index, : len(chunk.blocks)] = chunk.blocks
            start, stop, first = chunk.start, chunk.stop, row
            row += stop - start
            if stop - start == 1:
                slot = chunk.blocks[start // size] * size + start % size
                fields[:, first] = (
                    chunk.token_ids[0],
                    start + chunk.shift,
                    slot,
                    index,
                    chunk.regime,
                    0,
                    stop,
                    0,
                    0,
                )
            else:
                own, positions = fields[:, first:row], np.arange(start, stop)
                own[:] = np.array([0, 0, 0, index, chunk.regime, 0, 0, 0, 0])[:, None]
                own[_TOKEN], own[_STOP] = chunk.token_ids, positions + 1
                own[_POSITION] = positions + chunk.shift
                own[_SLOT] = table[index, positions // size] * size + positions % size
            if chunk.cross:
                self._fill_cross(index, chunk, chunk.cross, first)
        if padded_rows > row:
            fields[:, row:padded_rows] = 0
            fields[_SLOT, row:padded_rows] = -1
        if self.cache.device.type != "cpu":
            self._send(chunks, max(row, padded_rows))

    def _send(self, chunks: Sequence[Chunk], rows: int) -> None:
        """One copy, of only what this step reads: a page table is as wide as the context."""
        pages = max(len(chunk.blocks) for chunk in chunks)
        cross_blocks = max(len(chunk.cross.blocks) if chunk.cross else 0 for chunk in chunks)
        cross_pages = cross_blocks * self.cache.cross_block_rows // self.cache.page_size
        used = (_FIELDS, rows), (len(chunks), pages), (len(chunks), cross_pages)
        parts = [
            host[:down, :across] for host, (down, across) in zip(self._host, used, strict=True)
        ]
        packed = upload(np.concatenate([part.ravel() for part in parts]), self.cache.device)
        arrived = packed.split([part.size for part in parts])
        for device, values, (down, across) in zip(self._device, arrived, used, strict=True):
            if across:
                device[:down, :across] = values.view(down, across)

    def _fill_cross(self, index: int, chunk: Chunk, cross: CrossKeys, first: int) -> None:
        fields, _, table = self._host
        pages = self.cache.cross_pages(cross.blocks)
        table[index, : len(pages)] = pages
        for span, rows in cross.places:
            start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
            if start < stop:
                own = fields[:, first + start - chunk.start : first + stop - chunk.start]
                own[_CROSS_START, own[_CROSS_STOP] == 0] = rows.start  # the first of a group
                own[_CROSS_STOP] = rows.stop

    def batch(
        self, rows: int, longest_run: int, *, cross: bool, runs: int = 0
    ) -> tuple[Tensor, Batch]:
        """Views of the first `rows` rows: the token ids, and the rest.

        `runs` counts the chunks, unless rows are padded or their number is to change.
        """
        fields, table, cross_table = self._device
        own = fields[:, :rows].unbind()
        images = Visibility(
            cross_table, own[_SEQUENCE], own[_CROSS_START], own[_CROSS_STOP], longest_run, runs
        )
        return own[_TOKEN], Batch(
            positions=own[_POSITION],
            slots=own[_SLOT],
            seen=Visibility(
                table, own[_SEQUENCE], own[_START], own[_STOP], longest_run, runs, causal=runs > 0
            ),
            caches=self.cache.layers,
            regimes=own[_REGIME],
            cross=images if cross else None,
        )

    def coordinates(self, chunks: Sequence[Chunk]) -> Tensor | None:
        """`Batch.coordinates` for the chunks that were last filled in."""
        axes = min((len(chunk.coordinates) for chunk in chunks if chunk.coordinates), default=0)
        if not axes:
            return None
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        table = np.repeat(self._host[0][_POSITION, : ends[-1], None], axes, axis=1)
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.coordinates:
                table[end - len(chunk.token_ids) : end] = np.transpose(chunk.coordinates[:axes])
        return upload(table, self.cache.device)

    def cross_slots(self, blocks: Sequence[int], rows: range) -> Tensor:
        numbers, size = np.arange(rows.start, rows.stop), self.cache.page_size
        slots = self.cache.cross_pages(blocks)[numbers // size] * size + numbers % size
        return upload(slots.astype(np.int32), self.cache.device)
