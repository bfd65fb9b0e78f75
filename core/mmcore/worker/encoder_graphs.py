"""Captures the encoder for pieces of fixed shapes, and checks each graph against an eager run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcore.layers import Encoder, Stages
from mmcore.layers.model import run_to_end
from mmcore.plugin import Pixels
from mmcore.worker.graphs import check_replay
from mmcore_kernels import Graph, Kernels

_Format = tuple[torch.Size, torch.dtype]


@dataclass(frozen=True)
class _Batch:
    """The graph for one number of pieces of one format."""

    graph: Graph
    inputs: Tensor
    rows: list[int]  # of each piece's result

    def encode(self, pieces: list[Tensor]) -> Sequence[Tensor]:
        torch.stack(pieces, out=self.inputs)
        return torch.split(self.graph.replay(len(pieces)).clone(), self.rows)


class EncoderGraphs:
    """An encoder that replays graphs. Raises if any fails to be captured or to equal eager.

    A tile costs too much to pad a batch with, so a job is split into the captured sizes. What is
    left over, or has another format, runs eagerly.
    """

    def __init__(
        self, kernels: Kernels, encoder: Encoder, examples: Sequence[Pixels], sizes: Sequence[int]
    ) -> None:
        self._kernels, self._encoder = kernels, encoder
        self._random = torch.Generator().manual_seed(0)
        self._batches: dict[_Format, list[_Batch]] = {}  # largest first
        for example in map(torch.tensor, examples):
            inputs = self._noise((max(sizes), *example.shape), example.dtype)
            self._batches[example.shape, example.dtype] = [
                self._capture(inputs[:size]) for size in sorted(sizes, reverse=True)
            ]
        for batches in self._batches.values():
            for batch in batches:
                self._verify(batch)

    def __call__(self, pieces: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        waiting: dict[_Format, list[int]] = defaultdict(list)
        for index, piece in enumerate(pieces):
            waiting[piece.shape, piece.dtype].append(index)
        encoded: dict[int, Tensor] = {}
        for piece_format, queue in waiting.items():
            for batch in self._batches.get(piece_format, ()):
                while len(queue) >= (size := len(batch.inputs)):
                    if encoded:
                        yield
                    taken, queue = queue[:size], queue[size:]
                    rows = batch.encode([pieces[index] for index in taken])
                    encoded.update(zip(taken, rows, strict=True))
        if rest := [index for index in range(len(pieces)) if index not in encoded]:
            rows = yield from self._encoder([pieces[index] for index in rest])
            encoded.update(zip(rest, rows, strict=True))
        return [encoded[index] for index in range(len(pieces))]

    def _eager(self, inputs: Tensor) -> list[Tensor]:
        return list(run_to_end(self._encoder(inputs.unbind())))

    def _capture(self, inputs: Tensor) -> _Batch:
        rows = [len(result) for result in self._eager(inputs)]  # also makes the encoder's constants
        graph = self._kernels.capture(lambda: torch.cat(self._eager(inputs)), len(inputs))
        return _Batch(graph, inputs, rows)

    def _noise(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        values = torch.randint(256, tuple(shape), generator=self._random, dtype=torch.uint8)
        return values.to(self._kernels.device, dtype)

    def _verify(self, batch: _Batch) -> None:
        others = self._noise(batch.inputs.shape, batch.inputs.dtype)
        replayed = torch.cat([*batch.encode([*others.unbind()])])
        what = f"for pieces of shape {tuple(others.shape)}, replayed rows"
        rounding = torch.float32 if replayed.is_cpu else replayed.dtype
        check_replay(replayed, torch.cat(self._eager(others)), what, rounding)
