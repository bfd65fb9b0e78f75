"""Runs the decoder on decode chunks of a few tokens each, and gives the logits of every row."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from mmcore.layers import Decoder
from mmcore.step import Chunk
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.graphs import DecodeGraphs

_MOST_EAGER_ROWS = 64  # bounds the memory of the logits


class RunStage:
    """Its result is valid until the next graph is replayed."""

    def __init__(
        self,
        decoder: Decoder,
        buffers: BatchBuffers,
        adapters: AdapterSlots,
        graphs: DecodeGraphs | None,
    ) -> None:
        self._decoder, self._buffers = decoder, buffers
        self._adapters, self._graphs = adapters, graphs
        self.most_rows = graphs.most_rows if graphs else _MOST_EAGER_ROWS

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        lengths, slots = [len(c.token_ids) for c in chunks], self._adapters.slots_of(chunks)
        rows, decoder = sum(lengths), self._decoder
        size = self._graphs.size_for(rows) if self._graphs else None
        self._buffers.fill(chunks, size or 0, slots)
        if self._graphs and size:
            return self._graphs.replay(size, rows)
        token_ids, batch = self._buffers.batch(rows, max(lengths), len(chunks), decoding=True)
        with self._adapters.by_row(self._buffers.adapter_slots[:rows], slots):
            return decoder.logits(decoder.forward(decoder.embed(token_ids), batch))
