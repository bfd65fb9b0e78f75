"""Random chunks on the cache's first blocks, for capturing graphs and for proving them."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.checkpoint.adaptable import NO_SLOT
from mmcore.layers import Decoder
from mmcore.step import Capacity, Chunk, Phase
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers


class DummyChunks:
    """They may use `entries` dummy entries. One more holds an image. Every rank makes the same."""

    def __init__(
        self, decoder: Decoder, buffers: BatchBuffers, capacity: Capacity, entries: int
    ) -> None:
        self._decoder, self._buffers, self._capacity = decoder, buffers, capacity
        self._image = [entries], capacity.block_size
        self._random, self._adapters = random.Random(0), AdapterSlots(decoder).layers
        self.pick = self._random.randrange
        buffers.cache.clear(entries + 1)

    def noise(self, rows: int, columns: int) -> Tensor:
        generator = torch.Generator().manual_seed(self._random.getrandbits(32))
        return torch.randn(rows, columns, generator=generator).to(self._buffers.cache.device)

    def write_image(self) -> None:
        """Gives the layers that hold images a new one."""
        buffers, decoder = self._buffers, self._decoder
        for op in buffers.dummy_views([0], *self._image)[1]:
            features = self.noise(self._capacity.block_size, decoder.width)
            buffers.groups[op.group].run(op, decoder, features)

    def chunk(
        self, run_id: int, phase: Phase, tokens: int, entries: Sequence[int], *, image: bool
    ) -> Chunk:
        """It lies anywhere in its `entries`. With `image`, it attends to the written one."""
        pick, capacity, views = self.pick, self._capacity, self._buffers.dummy_views
        token_ids = [pick(self._decoder.output_vocab_size) for _ in range(tokens)]
        start = pick(min(capacity.context, len(entries) * capacity.block_size) + 1 - tokens)
        cache, _ = views(entries, *self._image) if image else views(entries)
        regime, shift = pick(len(capacity.regime_lengths) + 1), -pick(start + 1)
        return Chunk(run_id, phase, start, token_ids, cache, regime=regime, shift=shift)

    def slots(self, chunks: Sequence[Chunk]) -> list[int] | None:
        """An adapter's slot for each, if adapters are enabled."""
        adapters = self._adapters
        return [self.pick(NO_SLOT, adapters.slots) for _ in chunks] if adapters else None
