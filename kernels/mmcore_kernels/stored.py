"""A weight matrix as the checkpoint stores it, before a back end packs it.

A `StoredMatrix` only describes what to read. Sharding, stacking, permuting and padding change the
description, so they work alike for every format, and nothing is read until `Kernels.pack` asks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


class MatrixData(ABC):
    """[outputs, inputs] weights in memory. Each layout is a dataclass of the tensors it needs."""

    @abstractmethod
    def take_rows(self, rows: Tensor) -> MatrixData:
        """The rows at these indices, in the same layout."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The weights as floating-point numbers."""

    def equals(self, other: MatrixData) -> bool:
        """Whether both have the same layout and the same contents."""
        return type(self) is type(other) and all(
            torch.equal(ours, theirs) if isinstance(ours, Tensor) else ours == theirs
            for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )


@dataclass(frozen=True, eq=False)
class DenseData(MatrixData):
    values: Tensor

    def take_rows(self, rows: Tensor) -> DenseData:
        return DenseData(self.values[rows])

    def dense(self) -> Tensor:
        return self.values


# Reads the given rows and columns of one layer's weight, and no others.
MatrixReader = Callable[[range, range], MatrixData]


@dataclass(frozen=True, eq=False)
class Shard:
    """Which of a checkpoint layer's weights a matrix holds: weight[rows, columns][order]."""

    layer: str | None  # its name in the checkpoint; None for a tensor that a plugin computed
    shape: tuple[int, int]  # of the layer's whole weight
    rows: range
    columns: range
    order: Tensor | None = None


@dataclass(frozen=True)
class MatrixPart:
    """One of the projections that are fused in a matrix. Each has its own format and scales."""

    shard: Shard
    reader: MatrixReader
    data: MatrixData | None = None  # what `read` gave, if that has been kept

    def read(self) -> MatrixData:
        if self.data is not None:
            return self.data
        data = self.reader(self.shard.rows, self.shard.columns)
        return data if self.shard.order is None else data.take_rows(self.shard.order)


@dataclass(frozen=True)
class StoredMatrix:
    """The rows of each part in turn, and then `padding` rows of zeros."""

    parts: tuple[MatrixPart, ...]
    dtype: torch.dtype  # that the model computes in, whatever the parts are stored in
    padding: int = 0
    # Each input's mean square in a calibration run, over that of all inputs.
    importance: Tensor | None = field(default=None, compare=False)

    @staticmethod
    def of_tensor(weight: Tensor, dtype: torch.dtype) -> StoredMatrix:
        def read(rows: range, columns: range) -> DenseData:
            return DenseData(weight[rows.start : rows.stop, columns.start : columns.stop])

        outputs, inputs = weight.shape
        shard = Shard(None, (outputs, inputs), range(outputs), range(inputs))
        return StoredMatrix((MatrixPart(shard, read),), dtype)

    @staticmethod
    def stack(matrices: Sequence[StoredMatrix]) -> StoredMatrix:
        """The rows of several matrices, end to end."""
        if len({matrix.shape[1] for matrix in matrices}) > 1 or any(m.padding for m in matrices):
            raise ValueError("Only matrices of one width, and with no padding, can be stacked.")
        parts = tuple(part for matrix in matrices for part in matrix.parts)
        return StoredMatrix(parts, matrices[0].dtype)

    @property
    def shards(self) -> tuple[Shard, ...]:
        return tuple(part.shard for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        rows = sum(len(shard.rows) for shard in self.shards)
        return rows + self.padding, len(self.shards[0].columns)

    def permute_rows(self, order: Tensor) -> StoredMatrix:
        """Row i becomes what row `order[i]` was."""
        parts, start = [], 0
        for part in self.parts:
            shard, unmoved = part.shard, torch.arange(len(part.shard.rows))
            own = order[start : start + len(unmoved)] - start
            if not torch.equal(own.sort().values, unmoved):
                raise ValueError("Rows can be permuted only within each fused projection.")
            if not torch.equal(own, unmoved):
                shard = replace(shard, order=own if shard.order is None else shard.order[own])
            parts.append(replace(part, shard=shard))
            start += len(unmoved)
        return replace(self, parts=tuple(parts))

    def pad_rows(self, rows: int) -> StoredMatrix:
        """Add rows of zeros, to make `rows` in all."""
        return replace(self, padding=self.padding + rows - self.shape[0])

    def dense(self) -> Tensor:
        """Read it all as one tensor of `dtype`, which may be a view of the checkpoint's file."""
        values = self.parts[0].read().dense()
        if len(self.parts) == 1 and not self.padding:
            return values.to(self.dtype)
        whole, end = values.new_empty(self.shape, dtype=self.dtype), len(values)
        whole[:end] = values
        for part in self.parts[1:]:
            start, end = end, end + len(part.shard.rows)
            whole[start:end] = part.read().dense()
        whole[end:].zero_()
        return whole
