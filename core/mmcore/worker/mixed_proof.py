"""Captures the mixed graphs, and checks each against the same step run eagerly.

A plugin declares only its decode step safe. So the eager run is told the step's true runs, as in
service, and a layer that trusts `longest_run` or the number of runs gives itself away.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.layers import Batch, Decoder
from mmcore.step import Capacity, Chunk, Phase, StateBlocks
from mmcore.worker import graphs
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.cache.storage import dummy_block
from mmcore.worker.dummy_chunks import DummyChunks
from mmcore.worker.mixed_graphs import LayerInputs, MixedGraphs
from mmcore.worker.transfers import indices, take
from mmcore_kernels import CaptureError, Kernels

_PADDING = 3

_Comparison = tuple[Tensor, Tensor, str]  # replayed, eager, and what they are


def capture_mixed(
    kernels: Kernels,
    decoder: Decoder,
    config: TextConfig,
    buffers: BatchBuffers,
    sizes: Sequence[int],
    capacity: Capacity,
) -> MixedGraphs:
    """Leaves out the sizes that no step within `capacity` can prove. Raises if any other fails."""
    layout = buffers.cache.layout
    first, second = dummy_block(layout, 0), dummy_block(layout, 1)
    room = (capacity.blocks - first) // (second - first) - 1
    steps = {size: lengths for size in sizes if (lengths := _lengths(size, capacity))}
    entries = {size: sum(_entries(n, capacity) for n in own) for size, own in steps.items()}
    if not (sizes := [size for size in steps if entries[size] <= room]):
        raise CaptureError("the cache is too small for a step that would check it")
    mixed = MixedGraphs(decoder, config, buffers, sizes)
    proof = _Proof(mixed, decoder, buffers, capacity, max(entries[size] for size in sizes))
    faults = []
    for images in (False, True) if capacity.request_image_blocks else (False,):
        proof.run_once(steps[sizes[0]], images)
        for size in reversed(sizes):  # the smaller then fit in the memory of the first
            proof.fill(steps[size], size, images)
            mixed.capture(kernels, size)
        # A GPU picks its kernels by the number of rows, so each step fills its graph. Only the
        # smallest is also tried with padding.
        trials = [(size, steps[size]) for size in sizes]
        trials.append((sizes[0], _lengths(max(sizes[0] - _PADDING, 1), capacity)))
        for number, (size, lengths) in enumerate(trials):
            for pair in proof.results(lengths, size, images, extras=not number % 2):
                try:
                    graphs.check_replay(*pair, graphs.rounding_of(buffers))
                except CaptureError as fault:  # another rank's state may pass, and it goes on
                    faults.append(str(fault))
    if faults:
        raise CaptureError(faults[0])
    return mixed


def _lengths(rows: int, capacity: Capacity) -> list[int]:
    """Of two decodes and two prefills, as far as `capacity` allows. Empty if no step has `rows`."""
    prefills = min(max(2, -(-rows // capacity.context)), capacity.sequences, rows)
    decodes = min(2, capacity.sequences - prefills, rows - prefills)
    lengths = [len(range(run, rows - decodes, prefills)) for run in range(prefills)]
    return [1] * decodes + lengths if lengths[0] <= capacity.context else []


def _entries(tokens: int, capacity: Capacity) -> int:
    """With room for some tokens before them."""
    return tokens // capacity.block_size + 1


class _Proof:
    def __init__(
        self,
        mixed: MixedGraphs,
        decoder: Decoder,
        buffers: BatchBuffers,
        capacity: Capacity,
        entries: int,
    ) -> None:
        self._mixed, self._decoder = mixed, decoder
        self._buffers, self._capacity = buffers, capacity
        self._dummies = DummyChunks(decoder, buffers, capacity, entries)
        self._adapters = AdapterSlots(decoder)

    def fill(
        self, lengths: Sequence[int], size: int, images: bool
    ) -> tuple[list[Chunk], list[int] | None]:
        """Also returns the adapters' slots. Only the last chunk keeps its recurrent state."""
        dummies, chunks, entry = self._dummies, [], 0
        if images:
            dummies.write_image()
        for run, length in enumerate(lengths):
            entries = range(entry, entry := entry + _entries(length, self._capacity))
            phase = Phase.PREFILL if length > 1 else Phase.DECODE
            chunks.append(dummies.chunk(run, phase, length, entries, image=images and not run % 2))
        for chunk in chunks[:-1]:
            chunk.cache = [*map(_keeping_no_state, chunk.cache)]
        slots = dummies.slots(chunks)
        self._buffers.fill(chunks, size, slots, mixed=True)
        return chunks, slots

    def run_once(self, lengths: Sequence[int], images: bool) -> None:
        """So that what a layer sets up at its first prefill is not recorded."""
        chunks, slots = self.fill(lengths, sum(lengths), images)
        self._eager(chunks, slots, self._inputs(sum(lengths), sum(lengths), extras=True))

    def results(
        self, lengths: Sequence[int], size: int, images: bool, *, extras: bool
    ) -> Iterator[_Comparison]:
        """With `extras`, the step has coordinates and inner features, if the model takes them."""
        chunks, slots = self.fill(lengths, size, images)
        ends = [*accumulate(lengths)]
        inputs = self._inputs(ends[-1], size, extras=extras)
        # What leaks from one run into another shows at their edges.
        own = [range(end - length, end) for length, end in zip(lengths, ends, strict=True)]
        edges = sorted({row for rows in own for row in (*rows[:2], rows[-1])})
        replayed = self._logits(self._mixed.replay(inputs), edges), self._states(chunks[-1])
        eager = self._logits(self._eager(chunks, slots, inputs), edges), self._states(chunks[-1])
        yield replayed[0], eager[0], f"at {size} tokens, replayed logits"
        for pair in zip(replayed[1], eager[1], strict=True):
            yield *pair, f"at {size} tokens, replayed states"

    def _inputs(self, rows: int, size: int, *, extras: bool) -> LayerInputs:
        buffers, mixed, device = self._buffers, self._mixed, self._buffers.cache.device
        with self._adapters.by_row(buffers.adapter_slots[:size], None):
            inputs = LayerInputs(self._decoder.embed(buffers.token_ids[:size]))
        if extras and mixed.axes:
            offsets = torch.arange(mixed.axes, dtype=torch.int32, device=device)
            inputs = replace(inputs, coordinates=buffers.positions[:rows, None] // (1 + offsets))
        if extras and mixed.inner_width:
            last = range(max(rows - 8, 0), rows)
            features = indices(last, device), self._dummies.noise(len(last), mixed.inner_width)
            inputs = replace(inputs, inner_features=[features])
        return inputs

    def _eager(self, chunks: list[Chunk], slots: list[int] | None, inputs: LayerInputs) -> Tensor:
        buffers, lengths = self._buffers, [len(chunk.token_ids) for chunk in chunks]
        buffers.fill(chunks, 0, slots)
        _, batch = buffers.batch(rows := sum(lengths), max(lengths), len(chunks))
        batch = replace(batch, coordinates=inputs.coordinates, inner_features=inputs.inner_features)
        with self._adapters.by_row(buffers.adapter_slots[:rows], None):
            return self._decoder.forward(inputs.hidden[:rows], _without_hints(batch))

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        """The hidden states would not do: a few huge channels hide an error in the rest."""
        with self._adapters.for_all(None):
            return self._decoder.logits(take(hidden, rows))

    def _states(self, chunk: Chunk) -> list[Tensor]:
        floats = self._buffers.cache.floats
        views = (view for view in chunk.cache if isinstance(view, StateBlocks))
        return [floats.index_select(0, indices(view.target, floats.device)) for view in views]


def _keeping_no_state(view: object) -> object:
    return replace(view, target=[-1] * len(view.target)) if isinstance(view, StateBlocks) else view


def _without_hints(batch: Batch) -> Batch:
    """They would pick another attention kernel, whose rounding a deep model magnifies."""
    if batch.seen is None:
        return batch
    plain = {
        id(seen): replace(seen, causal=False, host_runs=())
        for seen in (batch.seen, *(table.seen for table in batch.tables.values()))
    }
    tables = {n: replace(table, seen=plain[id(table.seen)]) for n, table in batch.tables.items()}
    return replace(batch, seen=plain[id(batch.seen)], tables=tables)
