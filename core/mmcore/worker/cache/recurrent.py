"""A recurrent layer's inputs: where each chunk's state is read from, and where it is written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmcore.layer_state import RecurrentState
from mmcore.step import CacheGroup, CacheOp, Capacity, StateBlocks
from mmcore.worker.cache.base import GroupInputs, TokenRows
from mmcore.worker.cache.storage import KVCache, dummy_block
from mmcore.worker.transfers import InputBuffer
from mmcore_kernels import StateArray
from mmcore_kernels.capture_safety import upload


class RecurrentInputs(GroupInputs):
    """A chunk's view is its `StateBlocks`."""

    is_sequential = True

    def __init__(self, group: CacheGroup, cache: KVCache, capacity: Capacity) -> None:
        super().__init__(group, cache, capacity)
        assert isinstance(group.layer_state, RecurrentState)
        self._most_runs = capacity.sequences
        shape = capacity.sequences, group.entry_blocks
        self._sources, self._targets = (InputBuffer(shape, cache.device) for _ in range(2))
        self._bounds = InputBuffer((1, capacity.sequences + 1), cache.device)
        self.buffers = self._sources, self._targets, self._bounds
        self._sizes = [size for _, size in group.layer_state.arrays]
        self._places = {
            layer: [
                upload(np.array(places, np.int32), cache.device)
                for places in cache.layout.state_places[layer]
            ]
            for layer in group.layers
        }

    def fill(self, rows: TokenRows) -> None:
        live = len(rows.chunks)
        runs = min(rows.padded, self._most_runs)  # a graph has one for each row
        sources, targets = (b.write(runs, self.group.entry_blocks) for b in self.buffers[:2])
        sources[live:] = targets[live:] = -1
        for run, chunk in enumerate(rows.chunks):
            view: StateBlocks = chunk.cache[self.group.index]
            sources[run], targets[run] = view.source or -1, view.target
        [bounds] = self._bounds.write(1, runs + 1)
        bounds[:live], bounds[live:] = rows.firsts, len(rows.indices)

    def batch_fields(self, sequences: Tensor, longest_run: int, runs: int) -> dict[str, Any]:
        runs = runs or min(len(sequences), self._most_runs)
        tables = self.cache.floats, self._sources.device[:runs], self._targets.device[:runs]
        bounds = self._bounds.device[0, : runs + 1]
        arrays = {
            layer: [
                StateArray(*tables, own, size, bounds, longest_run)
                for own, size in zip(places, self._sizes, strict=True)
            ]
            for layer, places in self._places.items()
        }
        return {"recurrent": arrays}

    def dummy(
        self, token_entries: Sequence[int], image_entries: Sequence[int], image_rows: int
    ) -> tuple[object, list[CacheOp]]:
        """All dummy chunks write the same state, which none of them reads."""
        first, count = dummy_block(self.cache.layout, 0, self.group), self.group.entry_blocks
        blocks = [*range(first, first + 2 * count)]
        return StateBlocks(blocks[:count], blocks[count:]), []
