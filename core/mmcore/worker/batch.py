"""Turns a plan's chunks into the tensors that the decoder reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmcore.layers import Batch, KVLayout
from mmcore.worker.step import Chunk
from mmcore_kernels import Kernels, Visibility


class KVCache:
    """A block is one page in each layer."""

    def __init__(self, kernels: Kernels, layout: KVLayout, dtype: torch.dtype, blocks: int) -> None:
        self.page_size = kernels.page_size
        self.blocks = blocks
        storage = kernels.new_cache(
            len(layout.kinds) * blocks, layout.heads, layout.head_dim, dtype
        )
        self.layers = storage.split(blocks)
        self.block_bytes = storage.nbytes // blocks
        self.device = storage.device


class BatchBuffers:
    """Inputs at fixed addresses, as graphs need. Rows past the live ones write and see nothing."""

    def __init__(self, cache: KVCache, tokens: int, sequences: int, context: int) -> None:
        self._cache = cache
        pages = -(-context // cache.page_size)
        self._host = np.zeros((6, tokens), np.int32), np.zeros((sequences, pages), np.int32)
        self._device = [torch.from_numpy(array).to(cache.device) for array in self._host]
        self.token_ids = self._device[0][0]

    def fill(self, chunks: Sequence[Chunk], padded_rows: int = 0) -> None:
        per_token, table = self._host
        token_ids, positions, slots, sequences, _, key_stops = per_token
        size, row = self._cache.page_size, 0
        for index, chunk in enumerate(chunks):
            table[index, : len(chunk.blocks)] = chunk.blocks
            rows = slice(row, row := row + len(chunk.token_ids))
            token_ids[rows] = chunk.token_ids
            positions[rows] = (
                chunk.start if chunk.stop - chunk.start == 1 else range(chunk.start, chunk.stop)
            )
            sequences[rows] = index
        live = positions[:row]
        slots[:row] = table[sequences[:row], live // size] * size + live % size
        key_stops[:row] = live + 1
        if padded_rows > row:
            per_token[:, row:padded_rows] = 0
            slots[row:padded_rows] = -1
        if self._cache.device.type != "cpu":
            self._device[0].copy_(torch.from_numpy(per_token))
            self._device[1][: len(chunks)].copy_(torch.from_numpy(table[: len(chunks)]))

    def batch(self, rows: int, longest_run: int) -> tuple[Tensor, Batch]:
        """Views of the first `rows` rows: the token ids, and the rest."""
        per_token, table = self._device
        token_ids, positions, slots, sequences, key_starts, key_stops = per_token[:, :rows]
        seen = Visibility(table, sequences, key_starts, key_stops, longest_run)
        return token_ids, Batch(
            positions=positions, slots=slots, seen=seen, caches=self._cache.layers
        )
