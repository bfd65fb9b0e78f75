"""Captures the decode step for each batch size, and checks each graph against an eager run."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mmcore.layers import Decoder
from mmcore.step import Capacity, Phase
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.dummy_chunks import DummyChunks
from mmcore_kernels import CaptureError, Graph, Kernels

_FEW_ROWS = 5  # enough for chunks of several lengths, and as quick as one
# A row's error, as a share of the spread of its values. Unrelated rows differ by about 1.4.
_ROUNDING_STEPS, _GROSS_ERROR = 16, 0.5


def batch_sizes(declared: Sequence[int] | None, most: int) -> list[int]:
    if declared is None:
        declared = [*(2**power for power in range(most.bit_length())), most]
    return sorted({size for size in declared if 0 < size <= most})


def decode_sizes(declared: Sequence[int] | None, most: int, device: torch.device) -> list[int]:
    """A GPU computes its padding, so beyond 32 rows that is kept under an eighth of them."""
    if declared is None and device.type != "cpu":
        doublings = (2**power for power in range(5, most.bit_length()))
        eighths = (size for low in doublings for size in range(low, 2 * low, low // 8))
        declared = [1, 2, 4, 8, 16, 24, *eighths, most]
    return batch_sizes(declared, most)


def rounding_of(buffers: BatchBuffers) -> torch.dtype:
    """The dtype in whose last bits a replay may differ. A CPU's bits never depend on the order."""
    cache = buffers.cache
    return torch.float32 if cache.device.type == "cpu" else cache.layout.dtype


def check_replay(replayed: Tensor, eager: Tensor, what: str, dtype: torch.dtype) -> None:
    """`dtype` is the one that the model rounds to, whatever that of the results."""
    if torch.allclose(replayed, eager, rtol=1e-3, atol=1e-3, equal_nan=True):
        return
    if dtype.itemsize > 2 or not _differ_by_rounding(replayed, eager, dtype):
        raise CaptureError(
            f"{what} differ from eager by {float((replayed - eager).abs().max()):.3g}"
        )


def _differ_by_rounding(replayed: Tensor, eager: Tensor, dtype: torch.dtype) -> bool:
    """NCCL may sum in another order in a graph, and each later layer then rounds in its own way.

    A few rows may move further, as when a close vote goes to another expert. A stale input moves
    most rows, or makes one unrelated.
    """
    if not torch.equal(replayed.isfinite(), eager.isfinite()):
        return False
    replayed, eager = (x.flatten(1).float().nan_to_num(0, 0, 0) for x in (replayed, eager))
    errors = replayed.sub_(eager).square_().mean(1).sqrt_() / eager.std(1).clamp_(min=1e-6)
    moved = int((errors > _ROUNDING_STEPS * torch.finfo(dtype).eps).sum())
    return moved <= max(1, len(errors) // 4) and float(errors.max()) <= _GROSS_ERROR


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
        self._sizes, self._adapters = sizes, AdapterSlots(decoder)
        self._graphs: dict[tuple[int, tuple[bool, ...]], Graph] = {}
        self._most_chunks = min(max(sizes), capacity.sequences)
        self._dummies = DummyChunks(decoder, buffers, capacity, self._most_chunks)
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
        logits = self._graphs[size, self._buffers.groups_in_use].replay(rows)
        self._buffers.replays += 1
        return logits[:rows]

    def _eager(self, rows: int) -> Tensor:
        token_ids, batch = self._buffers.batch(rows, self._longest_run, decoding=True)
        decoder = self._decoder
        with self._adapters.by_row(self._buffers.adapter_slots[:rows], None):
            return decoder.logits(decoder.forward(decoder.embed(token_ids), batch))

    def _fill(self, live: int, size: int, images: bool) -> None:
        """With `images`, every other chunk has one."""
        dummies = self._dummies
        if images:
            dummies.write_image()
        count = min(self._most_chunks, live if self._longest_run == 1 else -(-live // 2))
        lengths = (len(range(run, live, count)) for run in range(count))
        chunks = [
            dummies.chunk(run, Phase.DECODE, length, [run], image=images and not run % 2)
            for run, length in enumerate(lengths)
        ]
        self._buffers.fill(chunks, size, dummies.slots(chunks))

    def _verify(self, size: int, live: int, images: bool) -> None:
        self._fill(live, size, images)
        replayed = self.replay(size, live).clone()
        # A GPU picks its kernels by the number of rows, and each rounds in its own way.
        eager = self._eager(live if replayed.is_cpu else size)[:live]
        what = f"at batch size {size}, replayed logits"
        check_replay(replayed, eager, what, rounding_of(self._buffers))
