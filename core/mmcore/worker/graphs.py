"""Captures the decode step for each batch size, and checks each graph against an eager run."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mmcore.checkpoint.adaptable import NO_SLOT
from mmcore.layers import Decoder
from mmcore.step import Capacity, Chunk, Phase
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore_kernels import CaptureError, Graph, Kernels

_FEW_ROWS = 5  # enough for chunks of several lengths, and as quick as one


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

    If some layers hold images, each size has two graphs, so that a batch without any skips them.
    A graph that computes only the rows in use serves for all the smaller sizes too.
    If these graphs `passed_before`, at an earlier start, each is checked on only two rows.
    A chunk of a replay may have `longest_run` tokens; or any number, if no layer is sequential.
    """

    def __init__(
        self,
        kernels: Kernels,
        decoder: Decoder,
        buffers: BatchBuffers,
        sizes: Sequence[int],
        capacity: Capacity,
        *,
        passed_before: bool = False,
        longest_run: int = 1,
    ) -> None:
        self._decoder, self._buffers, self._longest_run = decoder, buffers, longest_run
        self._sizes, self._capacity = sizes, capacity
        self._random, self._adapters = random.Random(0), AdapterSlots(decoder)
        self._graphs: dict[tuple[int, tuple[bool, ...]], Graph] = {}
        self._most_chunks = min(max(sizes), capacity.sequences)
        buffers.cache.clear(self._most_chunks + 1)
        for images in (False, True) if capacity.request_image_blocks else (False,):
            self._fill(1, 1, images)
            self._eager(1)  # so that what a layer sets up at its first call is not recorded
            for size in reversed(sizes):
                self._fill(1, size, images)
                graph = kernels.capture(partial(self._eager, size), size)
                self._graphs[size, buffers.groups_in_use] = graph
                if getattr(graph, "skips_padding", False) and not capacity.request_image_blocks:
                    self._sizes = [larger for larger in sizes if larger >= size]
                    break
            for smaller, size in zip([0, *self._sizes], self._sizes, strict=False):
                live = min(size, 2) if passed_before else (smaller + size + 1) // 2
                self._verify(size, live if smaller else min(live, _FEW_ROWS), images)

    @property
    def most_rows(self) -> int:
        return self._sizes[-1]

    def size_for(self, rows: int) -> int | None:
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, rows: int) -> Tensor:
        """The logits of the step that was last filled in, padded to `size`."""
        return self._graphs[size, self._buffers.groups_in_use].replay(rows)[:rows]

    def _eager(self, rows: int) -> Tensor:
        token_ids, batch = self._buffers.batch(rows, self._longest_run, decoding=True)
        decoder = self._decoder
        with self._adapters.by_row(self._buffers.adapter_slots[:rows], None):
            return decoder.logits(decoder.forward(decoder.embed(token_ids), batch))

    def _fill(self, live: int, size: int, images: bool) -> None:
        chunks, slots = self._dummy_chunks(live, images), None
        if layers := self._adapters.layers:
            slots = [self._random.randrange(NO_SLOT, layers.slots) for _ in chunks]
        self._buffers.fill(chunks, size, slots)

    def _dummy_chunks(self, rows: int, images: bool) -> list[Chunk]:
        """With `images`, every other chunk has one, in a block that no chunk writes to."""
        pick, capacity, buffers = self._random.randrange, self._capacity, self._buffers
        image = ([self._most_chunks], capacity.block_size) if images else ([], 0)
        for op in buffers.dummy_views([0], *image)[1]:
            noise = torch.Generator().manual_seed(self._random.getrandbits(32))
            features = torch.randn(capacity.block_size, self._decoder.width, generator=noise)
            buffers.groups[op.group].run(op, self._decoder, features.to(buffers.cache.device))
        count = min(self._most_chunks, rows if self._longest_run == 1 else -(-rows // 2))
        chunks = []
        for run in range(count):
            views, _ = buffers.dummy_views([run]) if run % 2 else buffers.dummy_views([run], *image)
            tokens = [pick(self._decoder.output_vocab_size) for _ in range(run, rows, count)]
            position = pick(min(capacity.context, capacity.block_size) + 1 - len(tokens))
            chunk = Chunk(run, Phase.DECODE, position, tokens, views)
            chunk.regime, chunk.shift = pick(len(capacity.regime_lengths) + 1), -pick(position + 1)
            chunks.append(chunk)
        return chunks

    def _verify(self, size: int, live: int, images: bool) -> None:
        self._fill(live, size, images)
        replayed = self.replay(size, live).clone()
        # A GPU picks its kernels by the number of rows, and each rounds in its own way.
        eager = self._eager(live if replayed.is_cpu else size)[:live]
        check_replay(replayed, eager, f"at batch size {size}, replayed logits")
