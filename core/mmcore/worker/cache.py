"""The KV cache's storage."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

from mmcore.layers.attention import KVLayout
from mmcore_kernels import Kernels


def cross_pages_per_block(layout: KVLayout) -> int:
    cross = layout.kinds.count("cross")
    return max(1, layout.kinds.count("self") // cross) if cross else 0


class KVCache:
    """A block is one page in each self-attention layer.

    Cross-attention draws on the same blocks. It has fewer layers, so there a block gives each layer
    several pages, and no memory is set aside for images that may never come.
    """

    def __init__(self, kernels: Kernels, layout: KVLayout, dtype: torch.dtype, blocks: int) -> None:
        planes = max(layout.kinds.count("self"), layout.kinds.count("cross"))
        storage = kernels.new_cache(planes * blocks, layout.heads, layout.head_dim, dtype)
        self._planes = storage.split(blocks)
        numbering = {kind: count() for kind in layout.kinds}
        self.layers = [storage[next(numbering[kind]) * blocks :] for kind in layout.kinds]
        stride = layout.kinds.count("cross") * blocks
        self._cross_offsets = np.arange(cross_pages_per_block(layout), dtype=np.int32) * stride
        self.page_size, self.blocks, self.device = kernels.page_size, blocks, storage.device
        self.block_bytes = storage.nbytes // blocks
        self.cross_block_rows = len(self._cross_offsets) * self.page_size

    def cross_pages(self, blocks: Sequence[int]) -> NDArray[np.int32]:
        return (np.array(blocks, np.int32)[:, None] + self._cross_offsets).ravel()

    def clear(self, blocks: int) -> None:
        """Zero the first blocks, for made-up steps that read slots which nothing has written."""
        for plane in self._planes:
            plane[:blocks].zero_()
