"""Captures the decoder's layers for steps with any chunks, by their number of tokens.

Embedding, images and logits stay outside, since their shapes change with every step.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.layers import Decoder
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.graphs import batch_sizes
from mmcore_kernels import Graph, Kernels

# Beyond this many rows the device takes longer over a layer than the host takes to launch it.
_MOST_ROWS, _MOST_NARROW_ROWS = 1024, 2048
_NARROW = 2560


def mixed_sizes(width: int, step_rows: int) -> list[int]:
    """Up to 256 rows the weights' bytes set the time. Beyond, products work in tiles of 64."""
    most = min(step_rows, _MOST_NARROW_ROWS if width <= _NARROW else _MOST_ROWS)
    sizes = [16, *range(32, 256, 32), *range(256, 1024, 64), *range(1024, most, 128), most]
    return batch_sizes(sizes, most)


@dataclass(frozen=True)
class LayerInputs:
    """What the layers take beside the batch buffers. The last two are as in `Batch`."""

    hidden: Tensor
    coordinates: Tensor | None = None
    inner_features: Sequence[tuple[Tensor, Tensor]] = ()


class MixedGraphs:
    """A graph always has the inputs that images may bring. Without images they change nothing.

    If some layers hold images, each size has two graphs, so that a step without any skips them.
    """

    def __init__(
        self, decoder: Decoder, config: TextConfig, buffers: BatchBuffers, sizes: Sequence[int]
    ) -> None:
        self._decoder, self._buffers, self.sizes = decoder, buffers, sizes
        self._adapters = AdapterSlots(decoder)
        self._graphs: dict[tuple[int, tuple[bool, ...]], Graph] = {}
        self.axes = 1 + max(config.rope_axes, default=-1)
        self.inner_width = decoder.width * len(config.inner_feature_layers)
        zeros = partial(torch.zeros, device=buffers.cache.device, dtype=torch.float32)
        self._hidden, self._inner = (zeros(sizes[-1], n) for n in (decoder.width, self.inner_width))
        self._coordinates = zeros(sizes[-1], self.axes, dtype=torch.int32)
        self._every_row = torch.arange(sizes[-1], device=buffers.cache.device)

    def capture(self, kernels: Kernels, size: int) -> None:
        """For the groups that are in use in the step that was last filled in."""
        graph = kernels.capture(partial(self._forward, size), size)
        self._graphs[size, self._buffers.groups_in_use] = graph

    def size_for(self, rows: int) -> int | None:
        index = bisect_left(self.sizes, rows)
        return self.sizes[index] if index < len(self.sizes) else None

    def takes(self, inputs: LayerInputs) -> bool:
        """A plugin's own decoder may read more axes or features than its config states."""
        if inputs.coordinates is not None and inputs.coordinates.shape[1] != self.axes:
            return False
        return all(features.shape[1] == self.inner_width for _, features in inputs.inner_features)

    def replay(self, inputs: LayerInputs) -> Tensor:
        """The layers' result for the step that was last filled in. `hidden` has its padding too."""
        size = len(inputs.hidden)
        self._hidden[:size] = inputs.hidden
        if inputs.coordinates is not None:
            self._coordinates[: len(inputs.coordinates)] = inputs.coordinates
        elif self.axes:
            self._coordinates[:size] = self._buffers.positions[:size, None]
        if self.inner_width:
            self._inner[:size].zero_()
        for rows, features in inputs.inner_features:
            self._inner.index_copy_(0, rows, features.float())
        hidden = self._graphs[size, self._buffers.groups_in_use].replay(size)
        self._buffers.replays += 1
        return hidden

    def _forward(self, size: int) -> Tensor:
        _, batch = self._buffers.batch(size, longest_run=size)
        if self.axes:
            batch = replace(batch, coordinates=self._coordinates[:size])
        if self.inner_width:
            batch = replace(batch, inner_features=[(self._every_row[:size], self._inner[:size])])
        with self._adapters.by_row(self._buffers.adapter_slots[:size], None):
            return self._decoder.forward(self._hidden[:size], batch)
