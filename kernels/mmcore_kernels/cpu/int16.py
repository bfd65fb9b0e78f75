"""Rewrites bfloat16 panels as 16-bit integers, for src/linear_int16.h."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mmcore_kernels.cpu import calls
from mmcore_kernels.cpu.library import Library
from mmcore_kernels.cpu.panels import PANEL, padded
from mmcore_kernels.interface import Matrix

_LARGEST_GROUP = 1024  # `kLargestGroup` in src/int16.h


@dataclass(frozen=True)
class Int16Panels(Matrix):
    """The other fields are those of `Int16Weights` in src/int16.h."""

    group: int
    headers: Tensor
    gains: Tensor

    @cached_property
    def fields(self) -> tuple[int, ...]:
        pointers = (tensor.data_ptr() for tensor in (self.data, self.headers, self.gains))
        return (*self.data.shape[:2], self.group, *pointers)

    @property
    def input_gains(self) -> Tensor:
        return self.gains.mT.flatten()[: self.inputs]

    def rows(self, ids: Tensor) -> Tensor:
        """Rows of the weights in float32, numbered as the panels' columns are."""
        panel, column, inputs = ids // PANEL, ids % PANEL, self.inputs
        pairs = self.data.view(len(self.data), -1, PANEL, 2)[panel, :, column]
        units = self.headers[panel, :, 0, column].repeat_interleave(self.group, 1)
        return pairs.flatten(1)[:, :inputs] * units[:, :inputs] * self.input_gains


def convert(library: Library, matrix: Matrix) -> Int16Panels:
    """The result takes over the memory of `matrix`."""
    count, depth, _ = matrix.data.shape
    group = padded(-(-depth // -(-depth // _LARGEST_GROUP)))
    converted = Int16Panels(
        *(matrix.data.view(torch.int16), matrix.bias, matrix.inputs, matrix.outputs, matrix.gated),
        group=group,
        headers=torch.empty(count, -(-depth // group), 2, PANEL, dtype=torch.float32),
        gains=torch.empty(depth // PANEL, 2, PANEL // 2, dtype=torch.float32),
    )
    library.run(calls.TO_INT16.pack(*converted.fields))
    return converted
