"""What the readers of all formats share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from mmcore.checkpoint.quantised.config import PublishedFormat
from mmcore.checkpoint.sources import LazyTensor, Shape, TensorSource, TypedSource
from mmcore.errors import StartupError
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.stored import DenseData, MatrixData

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Region:
    """Some of a weight. Rows are outputs, even if the tensor is `transposed` in its file."""

    rows: range
    columns: range
    expert: int | None = None  # along the first of three axes
    transposed: bool = False


@dataclass(frozen=True)
class QuantisedWeight(ABC):
    """The tensors that stand for one float tensor, `name`, of the original checkpoint."""

    name: str
    source: TypedSource
    published: PublishedFormat

    # Its writers may store a bias of zeros for a layer that has none.
    has_spare_bias: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """That of the original tensor."""

    @abstractmethod
    def _names(self) -> Iterable[str]:
        """The tensors that the format may have."""

    @abstractmethod
    def read(self, region: Region) -> MatrixData:
        """Reads the words that hold the region, and their scales."""

    @property
    def tensors(self) -> list[str]:
        return [name for name in self._names() if name in self.source.dtypes]

    @property
    def nbytes(self) -> int:
        """In the files."""
        dtypes = self.source.dtypes
        return sum(math.prod(self._tensor(n).shape) * dtypes[n].itemsize for n in self.tensors)

    def reading_from(self, source: TensorSource) -> QuantisedWeight:
        return self if source is self.source else replace(self, source=cast(TypedSource, source))

    def read_dense(self, dtype: torch.dtype, *part: range) -> Tensor:
        """As if the original tensor were read. `part` picks indices of its leading axes."""
        *experts, rows, columns = *part, *map(range, self.shape[len(part) :])
        whole = torch.empty([len(own) for own in (*experts, rows, columns)], dtype=dtype)
        for matrix, expert in zip(whole, experts[0], strict=True) if experts else [(whole, None)]:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                own = slice(start, start + _ROWS_AT_ONCE)
                matrix[own] = self.read(Region(rows[own], columns, expert)).dense()
        return whole

    def _has(self, name: str) -> bool:
        return name in self.source.dtypes

    def _tensor(self, name: str, shape: Shape | None = None) -> LazyTensor:
        stored = (self.source.shapes or {}).get(name)
        if stored is None:
            raise StartupError(
                f"The checkpoint lacks the tensor {name}, which the quantised {self.name} needs. "
                f"It is incomplete; fetch it again."
            )
        if shape is not None and stored != shape:
            raise self._misfit(name)
        return LazyTensor(self.source, name, stored)

    def _misfit(self, name: str) -> StartupError:
        dtype = str(self.source.dtypes[name]).removeprefix("torch.")
        return StartupError(
            f"The tensor {name}, {dtype} {list(self._tensor(name).shape)}, does not fit the other "
            f"tensors of {self.name} as {self.published.method} stores them. Check that the config "
            f"belongs to these weights, or use another quantisation of the model."
        )

    def _block_size(self, scales: str, count: int, size: int) -> int:
        """How many of `size` rows or columns share each of `count` scales."""
        if count in (1, size):
            return size // count
        fitting = [block for block in self.published.block_sizes if -(-size // block) == count]
        if count and size % count == 0 and (not fitting or size // count in fitting):
            return size // count
        if not fitting:
            raise self._misfit(scales)
        return fitting[0]

    def _groups(
        self, scales: str, count: int, columns: range, index: str | None = None
    ) -> tuple[Tensor, range]:
        """The groups that the columns are in, of `count`, and each one's place among those."""
        inputs = self.shape[-1]
        if index and self._has(index):
            stored = self._tensor(index, (inputs,))
            groups = stored.read(columns).long()
            first, last = map(int, groups.aminmax())
            # Writers leave an index that is not used as all -1, or as all 0.
            unused = (first, last) == (-1, -1) or (first == last == 0 and not stored.read().any())
            if not unused:
                if first < 0 or last >= count:
                    raise self._misfit(index)
                return groups - first, range(first, last + 1)
        return blocks_of(columns, self._block_size(scales, count, inputs))

    def _read_transposed(self, region: Region) -> DenseData:
        """For a weight whose groups then run down the outputs, which no kernel reads."""
        stored = self.read(Region(region.columns, region.rows, region.expert))
        assert isinstance(stored, QuantisedData)
        return DenseData(stored.dense().T)


def blocks_of(indices: range, size: int) -> tuple[Tensor, range]:
    """Each index's place among the blocks that hold them all, and those blocks."""
    blocks = range(indices.start // size, -(-indices.stop // size))
    return torch.arange(indices.start, indices.stop) // size - blocks.start, blocks
