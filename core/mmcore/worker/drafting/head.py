"""Drafts with the checkpoint's multi-token head.

The head's keys at position i come from the decoder's state at i and from token i + 1. They are
stored after every step, so a cached prefix has them too. Only drafting runs the rest of the head.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mmcore.layers import Batch, Decoder, DraftHead, Model
from mmcore.layers.model import head_of
from mmcore.speculative_config import MOST_DRAFTS, Source
from mmcore.step import Capacity, Chunk, Phase
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.drafting.head_stages import HeadStep, StateKeeper
from mmcore.worker.graphs import DecodeGraphs
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.run_stage import RunStage
from mmcore.worker.transfers import indices, put, take


class StepRows(NamedTuple):
    """What went into the decoder in a step, and what came out. Both have every row."""

    embeddings: Tensor
    hidden: Tensor
    batch: Batch


@dataclass
class _Kept:
    """A run's last accepted position. It is only a cache: without it, the run gets no drafts."""

    row: int  # of the table of states
    position: int
    # If the next token was not known, the position's `Chunk.shift` and `Chunk.coordinates`.
    unfinished: tuple[int, Sequence[Sequence[int]]] | None


class HeadDrafter:
    """Every decode step must go through `decoder`. `step` is the stage that makes one draft."""

    source: Source = "mtp"

    def __init__(
        self, decoder: Decoder, head: DraftHead, buffers: BatchBuffers, capacity: Capacity
    ) -> None:
        self._head, self._buffers, self._embed = head, buffers, decoder.embed
        device, dtype = buffers.cache.device, buffers.cache.layout.dtype
        rows = max(capacity.sequences, 1 + MOST_DRAFTS)
        self._keeper = StateKeeper(decoder, rows, device)
        noise = torch.randn(rows, decoder.width, generator=torch.Generator().manual_seed(0))
        self._step = HeadStep(decoder, head, noise.to(device, dtype))  # for the graphs' check
        self.decoder, self.step = cast(Decoder, self._keeper), cast(Decoder, self._step)
        self.use_graphs(None)
        self._kept: OrderedDict[int, _Kept] = OrderedDict()  # by run id, least recent first
        self._most_kept = 2 * capacity.sequences
        # The decoder's state for each kept run, and after them the head's latest output for each.
        self._states = torch.zeros(2 * self._most_kept, decoder.width, dtype=dtype, device=device)
        self._steps_taken: dict[int, int] = {}  # in this round, by run id
        self._no_rows = indices([], device)

    @staticmethod
    def of(model: Model, buffers: BatchBuffers, capacity: Capacity) -> HeadDrafter | None:
        """None unless the model has a head, and the cache has a place for it."""
        head = head_of(model)
        if not head or len(buffers.cache.layers) == len(model.decoder.layer_states):
            return None
        return HeadDrafter(model.decoder, head, buffers, capacity)

    def use_graphs(self, graphs: DecodeGraphs | None) -> None:
        """They are those of `step`."""
        self._stage = RunStage(self.step, self._buffers, AdapterSlots(self.step), graphs)

    def after_step(self, step: LaunchedStep, eager: StepRows | None = None) -> None:
        """Stores the keys of the step's rows. The buffers must still hold that step."""
        chunks = step.plan.chunks
        lengths = [len(c.token_ids) + step.drafted.get(c.run_id, 0) for c in chunks]
        *firsts, rows = [0, *accumulate(lengths)]
        if eager is None:
            ids, batch = self._buffers.batch(rows, max(lengths), len(chunks), decoding=True)
            eager = StepRows(self._embed(ids), self._keeper.latest(rows), batch)
        lasts = [
            first + len(chunk.token_ids) - 1 + len(step.later_rows.get(chunk.run_id, ()))
            for chunk, first in zip(chunks, firsts, strict=True)
        ]
        previous = self._head.from_decoder(eager.hidden)
        self._store_keys(self._following(step, eager.embeddings, lasts), previous, eager.batch)
        self._finish_edges(chunks, eager.embeddings, firsts)
        places = [*map(self._keep, chunks, (b - a for a, b in zip(firsts, lasts, strict=True)))]
        put(self._states, places, take(previous, lasts))

    def _following(self, step: LaunchedStep, embeddings: Tensor, lasts: list[int]) -> Tensor:
        """For each row, the next token's embedding. Its own stands in until that is known."""
        following = embeddings.roll(-1, 0)
        sampled = {
            last: (step.later_rows.get(chunk.run_id) or [step.rows[chunk.run_id]])[-1]
            for chunk, last in zip(step.plan.chunks, lasts, strict=True)
            if chunk.sampling
        }
        if step.tokens is not None:
            put(following, [*sampled], self._embed(take(step.tokens, [*sampled.values()]).int()))
        if unknown := [last for last in lasts if last not in sampled]:
            put(following, unknown, take(embeddings, unknown))
        return following

    def _finish_edges(self, chunks: Sequence[Chunk], embeddings: Tensor, firsts: list[int]) -> None:
        """A chunk's first token is what the last row of the chunk before it lacked."""
        edges, rows, places = [], [], []
        for chunk, first in zip(chunks, firsts, strict=True):
            kept = self._kept.get(chunk.run_id)
            if kept and kept.unfinished and kept.position == chunk.start - 1:
                edges.append(_one_row(chunk, kept.position, 0))
                edges[-1].shift, edges[-1].coordinates = kept.unfinished
                rows.append(first)
                places.append(kept.row)
        if edges:
            self._buffers.fill(edges)
            _, batch = self._buffers.batch(len(edges), 1, len(edges))
            batch = replace(batch, coordinates=self._buffers.coordinates(edges))
            self._store_keys(take(embeddings, rows), take(self._states, places), batch)

    def _store_keys(self, embeddings: Tensor, previous: Tensor, batch: Batch) -> None:
        self._head.forward(embeddings, previous, replace(batch, wanted=self._no_rows))

    def _keep(self, chunk: Chunk, offset: int) -> int:
        """Returns the row of the table for the state at that offset from the chunk's start."""
        kept = self._kept.pop(chunk.run_id, None)
        if not kept and len(self._kept) == self._most_kept:
            _, kept = self._kept.popitem(last=False)
        row = kept.row if kept else len(self._kept)
        edge = None if chunk.sampling else (chunk.shift, [axis[-1:] for axis in chunk.coordinates])
        self._kept[chunk.run_id] = _Kept(row, chunk.start + offset, edge)
        return row

    def begin(self) -> None:
        self._steps_taken.clear()

    def can_draft(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> list[bool]:
        kept = (self._kept.get(chunk.run_id) for chunk in chunks)
        return [
            own is not None and own.position == chunk.stop - 2
            for own, chunk in zip(kept, chunks, strict=True)
        ]

    def logits(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> Tensor:
        """Each step needs the output of the one before, so others' drafts are taken one by one."""
        pairs = list(zip(chunks, drafts, strict=True))
        while behind := [(c, d) for c, d in pairs if self._steps_taken.get(c.run_id, 0) < len(d)]:
            self._advance(behind, scored=False)
        return self._advance(pairs, scored=True)

    def _advance(self, pairs: Sequence[tuple[Chunk, Sequence[int]]], *, scored: bool) -> Tensor:
        rows, sources, targets = [], [], []
        for chunk, drafts in pairs:
            kept, taken = self._kept[chunk.run_id], self._steps_taken.get(chunk.run_id, 0)
            token = drafts[taken - 1] if taken else chunk.token_ids[-1]
            rows.append(_one_row(chunk, kept.position + taken, token))
            targets.append(self._most_kept + kept.row)
            sources.append(targets[-1] if taken else kept.row)
            self._steps_taken[chunk.run_id] = taken + 1
        step, count = self._step, len(rows)
        step.previous[:count] = take(self._states, sources)
        if scored:
            result = self._stage(rows)
        else:  # the output layer would take most of the time
            self._buffers.fill(rows)
            token_ids, batch = self._buffers.batch(count, 1, count, decoding=True)
            result = step.forward(step.embed(token_ids), batch)
        put(self._states, targets, step.outputs[:count])
        return result


def _one_row(chunk: Chunk, position: int, token: int) -> Chunk:
    row = Chunk(chunk.run_id, Phase.DECODE, position, [token], chunk.cache)
    row.regime, row.shift = chunk.regime, chunk.shift
    return row
