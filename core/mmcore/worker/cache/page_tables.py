"""Page tables that stay on the device, so that a step uploads only the entries that are new."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmcore.worker.transfers import InputBuffer


class TableRows:
    """Gives a run the same row of every page table for as long as it keeps coming."""

    def __init__(self, count: int) -> None:
        self._rows: dict[int, int] = {}  # by run id
        self._last_used = np.zeros(count, np.int64)
        self._steps = 0

    def of(self, run_ids: Sequence[int]) -> list[int]:
        """A new run takes the row that has been unused for longest."""
        self._steps += 1
        rows = [self._rows.get(run_id, -1) for run_id in run_ids]
        if -1 in rows:
            self._last_used[[row for row in rows if row >= 0]] = self._steps
            taken = self._last_used.argsort(kind="stable")[: rows.count(-1)].tolist()
            free = iter(taken)
            rows = [row if row >= 0 else next(free) for row in rows]
            lost = {*taken}
            kept = {run_id: row for run_id, row in self._rows.items() if row not in lost}
            self._rows = kept | dict(zip(run_ids, rows, strict=True))
        self._last_used[rows] = self._steps
        return rows


class PageTables(InputBuffer):
    """A group's page tables: one for each of an entry's `parts`, with `columns` pages in a row.

    Each step's blocks are compared with those that the row holds. So it does not matter whose the
    row was, or whether an earlier step was rolled back. A block gives a page at each of `offsets`
    from its first, which is `stride` times its number.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        stride: int,
        *,
        parts: int = 1,
        offsets: Sequence[int] = (0,),
    ) -> None:
        rows, columns = shape
        super().__init__((parts * rows, columns), device)
        self.by_part = self.host.reshape(parts, rows, columns)
        self.on_device = self.device.view(parts, rows, columns).unbind()
        self._stride, self._offsets = stride, np.array(offsets, np.int32)
        self._most_blocks = columns // len(offsets) * parts
        self._held: list[list[int]] = [[] for _ in range(rows)]
        self._is_remote = device.type != "cpu"
        self._unsent: list[NDArray[np.int64]] = []  # places in the flattened tables

    def hold(self, rows: Sequence[int], views: Sequence[Sequence[int]]) -> None:
        """Afterwards each row begins with its view's blocks, which list each entry's parts."""
        held = self._held
        for row, view in zip(rows, views, strict=True):
            if view != held[row]:
                self._update(row, [*view[: self._most_blocks]])

    def _update(self, row: int, blocks: list[int]) -> None:
        old = self._held[row]
        if old[: len(blocks)] == blocks:
            return
        same = len(old) if blocks[: len(old)] == old else 0
        self._held[row] = []  # in case the step is interrupted here
        parts, rows, columns = self.by_part.shape
        firsts = np.array(blocks[same:], np.int32).reshape(-1, parts).T * self._stride
        pages = (firsts[:, :, None] + self._offsets).reshape(parts, -1)
        start = same // parts * len(self._offsets)
        stop = start + pages.shape[1]
        self.by_part[:, row, start:stop] = pages
        if self._is_remote:
            lines = np.arange(row * columns, self.host.size, rows * columns)
            self._unsent.append(lines[:, None] + np.arange(start, stop))
        self._held[row] = blocks

    def outgoing(self) -> NDArray[np.int32]:
        if not self._unsent:
            return self.host[:0]
        places = np.concatenate(self._unsent, axis=None)
        return np.array([places, self.host.take(places)], np.int32)

    def receive(self, values: Tensor) -> None:
        self.device.view(-1).index_copy_(0, values[0].long(), values[1])
        self._unsent = []  # only now, since the upload may fail
