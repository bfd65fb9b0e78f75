"""Captures the decode step for each batch size, and proves each graph against an eager run."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mmcore.layers import Decoder
from mmcore.step import UNENDING, Capacity, Chunk, CrossKeys
from mmcore.worker.batch import BatchBuffers
from mmcore_kernels import CaptureError, Graph, Kernels


def batch_sizes(declared: Sequence[int] | None, most: int) -> list[int]:
    if declared is None:
        declared = [*(2**power for power in range(most.bit_length())), most]
    return sorted({size for size in declared if 0 < size <= most})


def check_replay(replayed: Tensor, eager: Tensor, what: str) -> None:
    if not torch.allclose(replayed, eager, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise CaptureError(
            f"{what} differ from eager by {float((replayed - eager).abs().max()):.3g}"
        )


class DecodeGraphs:
    """Raises if any size fails to be captured or to replay as it runs eagerly.

    With cross-attention each size has two graphs, so that a batch without images skips its layers.
    """

    def __init__(
        self,
        kernels: Kernels,
        decoder: Decoder,
        buffers: BatchBuffers,
        sizes: Sequence[int],
        capacity: Capacity,
    ) -> None:
        self._decoder, self._buffers, self._sizes, self._capacity = (
            decoder,
            buffers,
            sizes,
            capacity,
        )
        self._random = random.Random(0)
        self._graphs: dict[tuple[int, bool], Graph] = {}
        buffers.cache.clear(max(sizes) + 1)
        for cross in (False, True) if buffers.takes_cross else (False,):
            for size in reversed(sizes):
                buffers.fill(self._made_up(1, cross), size)
                self._graphs[size, cross] = kernels.capture(partial(self._eager, size, cross), size)
            for smaller, size in zip([0, *sizes], sizes, strict=False):
                self._prove(size, (smaller + size + 1) // 2, cross)

    def size_for(self, rows: int) -> int | None:
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, rows: int, *, cross: bool) -> Tensor:
        return self._graphs[size, cross].replay(rows)[:rows]

    def _eager(self, rows: int, cross: bool) -> Tensor:
        token_ids, batch = self._buffers.batch(rows, longest_run=1, cross=cross)
        return self._decoder.logits(self._decoder.forward(self._decoder.embed(token_ids), batch))

    def _made_up(self, rows: int, cross: bool) -> list[Chunk]:
        """Every other row attends to a made-up image, in a block that no row writes to."""
        draw, capacity, chunks = self._random.randrange, self._capacity, []
        image = CrossKeys([max(self._sizes)], [(range(UNENDING), range(capacity.block_size))])
        if cross:
            features = torch.randn(
                capacity.block_size, self._decoder.width, generator=self._noise()
            )
            write = self._buffers.cross_slots(image.blocks, range(capacity.block_size))
            self._decoder.write_cross(features.to(write.device), self._buffers.cache.layers, write)
        for row in range(rows):
            position = draw(min(capacity.context, capacity.block_size))
            chunks.append(Chunk(row, position, [draw(self._decoder.output_vocab_size)], [row]))
            chunks[-1].regime = draw(len(capacity.regime_lengths) + 1)
            chunks[-1].shift = -draw(position + 1)
            chunks[-1].cross = image if cross and row % 2 == 0 else None
        return chunks

    def _noise(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._random.getrandbits(32))

    def _prove(self, size: int, live: int, cross: bool) -> None:
        self._buffers.fill(self._made_up(live, cross), size)
        replayed = self.replay(size, live, cross=cross).clone()
        # A GPU picks its kernels by the number of rows, and each rounds in its own way.
        eager = self._eager(live if replayed.is_cpu else size, cross)[:live]
        check_replay(replayed, eager, f"at batch size {size}, replayed logits")
