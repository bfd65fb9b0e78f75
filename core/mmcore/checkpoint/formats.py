"""The ways in which a checkpoint can store a linear layer's weight."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from mmcore_kernels.stored import DenseData, MatrixReader

if TYPE_CHECKING:
    from mmcore.checkpoint.weights import Weights


class MatrixFormat(Protocol):
    """Maps a layer's tensors in the files onto a `MatrixData` layout that the kernels read."""

    def stores(self, layer: Weights) -> bool:
        """Whether the layer has this format's tensors. One checkpoint may mix formats."""

    def open(self, layer: Weights, shape: tuple[int, int]) -> MatrixReader:
        """Check the tensors of an [outputs, inputs] weight with `Weights._open`, reading none."""


class DenseFormat:
    """One floating-point tensor, named `weight`."""

    def stores(self, layer: Weights) -> bool:
        return layer.has("weight")

    def open(self, layer: Weights, shape: tuple[int, int]) -> MatrixReader:
        weight = layer._open("weight", shape)
        return lambda rows, columns: DenseData(weight.read_floats(rows, columns))
