"""Captures the decode step for each batch size, and proves each graph against an eager run."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.layers import Decoder
from mmcore.worker.batch import BatchBuffers, KVCache
from mmcore.worker.step import Chunk
from mmcore_kernels import CaptureError, Graph, Kernels


def batch_sizes(declared: Sequence[int] | None, most: int) -> list[int]:
    if declared is None:
        declared = [*(2**power for power in range(most.bit_length())), most]
    return sorted({size for size in declared if 0 < size <= most})


class DecodeGraphs:
    """Raises if any size fails to be captured or to replay as it runs eagerly."""

    def __init__(
        self,
        kernels: Kernels,
        decoder: Decoder,
        cache: KVCache,
        buffers: BatchBuffers,
        sizes: Sequence[int],
        context: int,
    ) -> None:
        self._decoder, self._cache, self._buffers = decoder, cache, buffers
        self._sizes = sizes
        self._length = min(context, cache.page_size)
        self._random = random.Random(0)
        self._graphs: dict[int, Graph] = {}
        # Made-up tokens attend to slots that nothing has written, which must hold numbers.
        for layer in cache.layers:
            layer[: max(sizes, default=0)].zero_()
        for size in reversed(sizes):
            buffers.fill(self._made_up(1), size)
            self._graphs[size] = kernels.capture(lambda rows=size: self._eager(rows), size)  # type: ignore[misc]
        for smaller, size in zip([0, *sizes], sizes, strict=False):
            self._prove(size, live=(smaller + size + 1) // 2)

    def size_for(self, rows: int) -> int | None:
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, rows: int) -> Tensor:
        return self._graphs[size].replay(rows)[:rows]

    def _eager(self, rows: int) -> Tensor:
        token_ids, batch = self._buffers.batch(rows, longest_run=1)
        return self._decoder.logits(self._decoder.forward(self._decoder.embed(token_ids), batch))

    def _made_up(self, rows: int) -> list[Chunk]:
        draw, vocabulary = self._random.randrange, self._decoder.output_vocab_size
        return [Chunk(row, draw(self._length), [draw(vocabulary)], [row]) for row in range(rows)]

    def _prove(self, size: int, live: int) -> None:
        self._buffers.fill(self._made_up(live), size)
        replayed = self.replay(size, live).clone()
        eager = self._eager(live)
        if not torch.allclose(replayed, eager, rtol=1e-3, atol=1e-3, equal_nan=True):
            gap = (replayed - eager).abs().max()
            raise CaptureError(
                f"at batch size {size}, replayed logits differ from eager by {gap:.3g}"
            )
