"""Groups the layers by the state that they declare, and holds the memory of the block pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from mmcore.errors import StartupError
from mmcore.layer_state import KVState, PagedState
from mmcore.step import CacheGroup
from mmcore_kernels import Kernels


def cache_groups(states: Sequence[KVState], page_size: int) -> tuple[CacheGroup, ...]:
    """A block is one page for each layer of the largest group.

    Images draw on the same blocks, so no memory is set aside for images that may never come. Their
    group usually has fewer layers, and a block then gives each of those several pages.
    """
    layers: dict[KVState, list[int]] = {}
    for layer, state in enumerate(_with_one_window(states)):
        layers.setdefault(state, []).append(layer)
    pages, groups = max(map(len, layers.values())), []
    for index, state in enumerate(sorted(layers, key=lambda state: state.holds_images)):
        per_layer = pages // len(layers[state]) if state.holds_images else 1
        groups.append(CacheGroup(index, state, tuple(layers[state]), per_layer * page_size))
    return tuple(groups)


def _with_one_window(states: Sequence[KVState]) -> list[KVState]:
    """A `Batch` has one block table for text, which must serve the layer that sees furthest."""
    windows = [state.window or 0 for state in states if isinstance(state, PagedState)]
    widest = max(windows) if windows and all(windows) else None
    return [replace(s, window=widest) if isinstance(s, PagedState) else s for s in states]


class KVCache:
    """One tensor of pages. Page `block + n * blocks` is a block's page number n."""

    def __init__(
        self, kernels: Kernels, states: Sequence[KVState], dtype: torch.dtype, blocks: int
    ) -> None:
        shapes = sorted({(state.heads, state.head_dim) for state in states})
        if len(shapes) > 1:
            raise StartupError(
                f"The decoder's layers keep keys of different shapes, {shapes} as (heads, size), "
                f"which one cache cannot hold. Build them all with the same kv_heads and head_dim."
            )
        self.groups = cache_groups(states, kernels.page_size)
        pages = max(len(group.layers) for group in self.groups)
        storage = kernels.new_cache(pages * blocks, *shapes[0], dtype)
        self._planes = storage.split(blocks)
        places = {layer: n for group in self.groups for n, layer in enumerate(group.layers)}
        self.layers = [storage[places[layer] * blocks :] for layer in range(len(states))]
        self.page_size, self.blocks, self.device = kernels.page_size, blocks, storage.device
        self.block_bytes = storage.nbytes // blocks

    def clear(self, blocks: int) -> None:
        """Zero the first blocks, for dummy steps that read slots which nothing has written."""
        for plane in self._planes:
            plane[:blocks].zero_()
