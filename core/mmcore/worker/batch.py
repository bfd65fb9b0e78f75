"""Turns a plan's chunks into the tensors that the decoder reads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from torch import Tensor

from mmcore.checkpoint.adaptable import NO_SLOT
from mmcore.layer_state import CrossState, LayerState, PagedState, RecurrentState
from mmcore.layers import Batch
from mmcore.step import CacheOp, Capacity, Chunk
from mmcore.worker.cache.base import GroupInputs, TokenRows
from mmcore.worker.cache.cross import CrossInputs
from mmcore.worker.cache.page_tables import TableRows
from mmcore.worker.cache.paged import PagedInputs
from mmcore.worker.cache.recurrent import RecurrentInputs
from mmcore.worker.cache.storage import KVCache
from mmcore.worker.transfers import InputBuffer, upload_written
from mmcore_kernels.capture_safety import upload

KINDS: dict[type[LayerState], type[GroupInputs]] = {
    PagedState: PagedInputs,
    CrossState: CrossInputs,
    RecurrentState: RecurrentInputs,
}
_FIELDS = 4
_TOKEN, _POSITION, _SEQUENCE, _REGIME = range(_FIELDS)


class BatchBuffers:
    """A step's inputs, at fixed addresses so that graphs can read them."""

    def __init__(self, cache: KVCache, capacity: Capacity) -> None:
        self.cache = cache
        self.groups = [
            KINDS[type(group.layer_state)](group, cache, capacity) for group in cache.groups
        ]
        self._fields = InputBuffer((_FIELDS, capacity.step_rows), cache.device)
        self._adapters = InputBuffer((1, capacity.step_rows), cache.device)
        own = self._fields, self._adapters
        self._buffers = [*own, *(b for group in self.groups for b in group.buffers)]
        self._table_rows = TableRows(capacity.sequences)
        self.token_ids, self.positions = self._fields.device[_TOKEN], self._fields.device[_POSITION]
        self.adapter_slots = self._adapters.device[0]
        self.replays = 0  # of the graphs that read these

    @property
    def groups_in_use(self) -> tuple[bool, ...]:
        """By the step that was last filled in. Each combination needs a graph of its own."""
        return tuple(group.in_use for group in self.groups)

    def fill(
        self,
        chunks: Sequence[Chunk],
        padded_rows: int = 0,
        slots: Sequence[int] | None = None,
        *,
        mixed: bool = False,
    ) -> None:
        """`slots` has that of each chunk's adapter, if any. `mixed` is for a `MixedGraphs`."""
        token_ids = [c.token_ids for c in chunks]
        table_rows = self._table_rows.of([c.run_id for c in chunks])
        columns = [c.start for c in chunks], [c.shift for c in chunks], [c.regime for c in chunks]
        by_chunk = np.array([[*map(len, token_ids)], table_rows, *columns], np.int64)
        lengths = by_chunk[0]
        firsts = lengths.cumsum() - lengths
        by_chunk[2] -= firsts
        sequences, offsets, shifts, regimes = by_chunk[1:].repeat(lengths, axis=1)
        live = len(sequences)
        indices, padded = np.arange(live) + offsets, max(live, padded_rows)
        rows = TokenRows(chunks, firsts, lengths, table_rows, sequences, indices, padded, mixed)
        fields = self._fields.write(_FIELDS, padded)
        fields[_TOKEN, :live] = [*chain.from_iterable(token_ids)]
        fields[_POSITION, :live] = indices + shifts
        fields[_SEQUENCE, :live] = sequences
        fields[_REGIME, :live] = regimes
        fields[:, live:] = 0
        fields[_SEQUENCE, live:] = table_rows[-1]  # so that the padding is no further run
        if slots is not None:
            [by_row] = self._adapters.write(1, rows.padded)
            by_row[:live], by_row[live:] = np.repeat(slots, lengths), NO_SLOT
        for group in self.groups:
            group.fill(rows)
        if self.cache.device.type != "cpu":
            upload_written(self._buffers, self.cache.device)

    @property
    def is_sequential(self) -> bool:
        return any(group.is_sequential for group in self.groups)

    def batch(
        self, rows: int, longest_run: int, runs: int = 0, *, decoding: bool = False
    ) -> tuple[Tensor, Batch]:
        """Views of the first `rows` rows that were filled in: the token ids, and the rest.

        `runs` counts the chunks. A graph leaves it out, since its replays have other counts. When
        `decoding`, a chunk's rows attend as lone rows do, so that drafts change no result.
        """
        token_ids, positions, sequences, regimes = self._fields.device[:, :rows].unbind()
        fields: dict[str, Any] = {"slots": None, "seen": None}  # if no layer has keys
        for group in self.groups:
            longest = 1 if decoding and not group.is_sequential else longest_run
            for name, own in group.batch_fields(sequences, longest, runs).items():
                by_layer = isinstance(own, dict)
                fields[name] = {**fields.get(name, {}), **own} if by_layer else own
        caches = self.cache.layers
        return token_ids, Batch(
            token_ids=token_ids, positions=positions, regimes=regimes, caches=caches, **fields
        )

    def coordinates(self, chunks: Sequence[Chunk]) -> Tensor | None:
        """`Batch.coordinates` for the chunks that were last filled in."""
        axes = min((len(chunk.coordinates) for chunk in chunks if chunk.coordinates), default=0)
        if not axes:
            return None
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        table = np.repeat(self._fields.host[_POSITION, : ends[-1], None], axes, axis=1)
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.coordinates:
                table[end - len(chunk.token_ids) : end] = np.transpose(chunk.coordinates[:axes])
        return upload(table, self.cache.device)

    def dummy_views(
        self, token_entries: Sequence[int], image_entries: Sequence[int] = (), image_rows: int = 0
    ) -> tuple[list[object], list[CacheOp]]:
        """`Chunk.cache` for a dummy chunk on those entries, and the ops that must precede it."""
        dummies = [group.dummy(token_entries, image_entries, image_rows) for group in self.groups]
        return [view for view, _ in dummies], [op for _, ops in dummies for op in ops]
