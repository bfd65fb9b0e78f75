"""Stacks the experts' matrices, so that one kernel can reach them all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.interface import ExpertMatrices, Matrix, SplitMatrix
from mmcore_kernels.packed import RUN, QuantisedMatrix


class StackedExperts(ExpertMatrices):
    """One matrix, whose tensors have the experts as their first axis."""


def stack(matrices: Iterable[Matrix], count: int) -> ExpertMatrices:
    """Copies each matrix as it arrives, so that the device never holds them all twice.

    Experts that cannot be made alike stay apart.
    """
    rest = iter(matrices)
    first = next(rest)
    if isinstance(first, SplitMatrix):
        return ExpertMatrices([first, *rest], count)
    stacked = {name: own.new_empty((count, *own.shape)) for name, own in _tensors(first).items()}
    whole = replace(first, **stacked)
    for index, matrix in enumerate(chain([first], rest)):
        if _layout(matrix) != _layout(first):
            earlier = [_expert(whole, before, copy=True) for before in range(index)]
            del whole, stacked
            return _stack_unlike([*earlier, matrix, *rest])
        for name, tensor in _tensors(matrix).items():
            stacked[name][index] = tensor
    return StackedExperts([whole], count)


def apart(layer: ExpertMatrices) -> ExpertMatrices:
    """A matrix for each expert, with nothing copied."""
    if not isinstance(layer, StackedExperts):
        return layer
    return ExpertMatrices([_expert(layer.matrices[0], i) for i in range(layer.count)], layer.count)


def _tensors(matrix: Matrix) -> dict[str, Any]:
    return {name: value for name, value in vars(matrix).items() if isinstance(value, Tensor)}


def _layout(matrix: Matrix) -> object:
    fields = vars(matrix).values()
    return type(matrix), [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in fields]


def _expert(whole: Matrix, index: int, copy: bool = False) -> Matrix:
    own = {name: tensor[index] for name, tensor in _tensors(whole).items()}
    return replace(whole, **({name: x.clone() for name, x in own.items()} if copy else own))


def _stack_unlike(matrices: Sequence[Matrix]) -> ExpertMatrices:
    """Shards of `desc_act` experts differ in their groups and padding, which can be evened out."""
    quantised = [matrix for matrix in matrices if isinstance(matrix, QuantisedMatrix)]
    if len(quantised) < len(matrices) or len({one.encoding for one in quantised}) > 1:
        return ExpertMatrices(matrices, len(matrices))
    group = gcd(*(one.group for one in quantised))
    if any(len(one.scales) > 1 for one in quantised):
        group = gcd(group, 128)  # several groups in a row must be a power of two wide
    width = max(len(one.scales) * one.group for one in quantised)
    return stack((_evened(one, quantised, group, width) for one in quantised), len(matrices))


def _evened(
    matrix: QuantisedMatrix, others: Sequence[QuantisedMatrix], group: int, width: int
) -> QuantisedMatrix:
    """The same weights, with whatever tensors any of `others` has."""

    def regrouped(tensor: Tensor) -> Tensor:
        wider = tensor.new_zeros(width // group, tensor.shape[1])
        sources = torch.arange(len(tensor) * matrix.group // group) * group // matrix.group
        wider[: len(sources)] = tensor[sources.to(tensor.device)]
        return wider

    data, scales, zeros = matrix.data, matrix.scales, matrix.zeros
    factors, columns = matrix.factors, matrix.columns
    if any(other.scales.dtype != scales.dtype for other in others):
        scales = scales.float()
    if isinstance(zeros, int) and any(
        isinstance(other.zeros, Tensor) or other.zeros != zeros for other in others
    ):
        zeros = data.new_full(scales.shape, zeros)
    if factors is None and any(other.factors is not None for other in others):
        factors = data.new_ones(len(data), dtype=torch.float32)
    if columns is None and any(other.columns is not None for other in others):
        columns = torch.arange(matrix.inputs, dtype=torch.int32, device=data.device)
    if columns is not None:
        columns = functional.pad(columns, (0, width - len(columns)), value=-1)
    size = (width + -width % (2 * RUN)) // matrix.codes_per_byte
    return replace(
        matrix,
        data=functional.pad(data, (0, size - data.shape[1])),
        group=group,
        scales=regrouped(scales),
        zeros=regrouped(zeros) if isinstance(zeros, Tensor) else zeros,
        factors=factors,
        columns=columns,
    )
