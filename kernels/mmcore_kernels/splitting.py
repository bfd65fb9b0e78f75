"""Packs and multiplies a fused matrix whose projections may differ in format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mmcore_kernels.grouping import can_join, join
from mmcore_kernels.interface import Activation, Kernels, Matrix, SplitMatrix
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.stored import MatrixData, StoredMatrix


def pack_by_format(
    weight: StoredMatrix,
    bias: Tensor | None,
    gated: bool,
    pack_dense: Callable[[Tensor, Tensor | None, bool], Matrix],
    pack_quantised: Callable[[QuantisedData, Tensor | None, bool], Matrix],
) -> Matrix:
    """One matrix if the parts are alike, or else a `SplitMatrix` of the runs that are."""
    runs: list[list[MatrixData]] = []
    for data in (part.read() for part in weight.parts):
        if runs and _alike(runs[-1][0], data):
            runs[-1].append(data)
        else:
            runs.append([data])
    del data
    whole, pieces, start = len(runs) == 1, [], 0
    parts = iter(weight.parts)
    while runs:
        run = runs.pop(0)
        padding = 0 if runs else weight.padding
        own = tuple(replace(next(parts), data=data) for data in run)
        stored = StoredMatrix(own, weight.dtype, padding)
        own_bias = None if bias is None else bias[start : start + stored.shape[0]]
        start += stored.shape[0]
        if quantised := [data for data in run if isinstance(data, QuantisedData)]:
            pieces.append(pack_quantised(join(quantised, padding), own_bias, gated and whole))
        else:
            pieces.append(pack_dense(stored.dense(), own_bias, gated and whole))
    if whole:
        return pieces[0]
    outputs, nothing = start // (2 if gated else 1), pieces[0].data.new_empty(0)
    return SplitMatrix(nothing, None, weight.shape[1], outputs, gated, tuple(pieces))


def _alike(first: MatrixData, second: MatrixData) -> bool:
    if isinstance(first, QuantisedData) and isinstance(second, QuantisedData):
        return can_join(first, second)
    return not isinstance(first, QuantisedData) and not isinstance(second, QuantisedData)


def split_linear(
    kernels: Kernels,
    x: Tensor,
    matrix: SplitMatrix,
    activation: Activation | None,
    as_float: bool,
    add_to: Tensor | None,
) -> Tensor:
    """`Kernels.linear` for a `SplitMatrix`."""
    y = torch.cat([kernels.linear(x, piece, as_float=True) for piece in matrix.pieces], dim=1)
    dtype = torch.float32 if as_float or add_to is not None else x.dtype
    y = kernels.activate(y, activation, gated=matrix.gated, dtype=dtype)
    return y if add_to is None else add_to.add_(y)
