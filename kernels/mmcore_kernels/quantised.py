"""The one layout that every published quantised format is read into."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from mmcore_kernels.stored import MatrixData

# What a code stands for.
# uint4, uint8: the code minus its group's zero.
# e4m3: the 8-bit float with the code's bits.
# table: one of 16 values, as in NF4 and FP4.
Encoding = Literal["uint4", "uint8", "e4m3", "table"]

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = (*_FP4_SIZES, *(-size for size in _FP4_SIZES))  # the table of e2m1

_DENSE_ROWS = 1024  # bounds the temporary copies


@dataclass(frozen=True, eq=False)
class QuantisedData(MatrixData):
    """weight[n, k] = value(codes[n, k]) * scales[n, groups[k]] * factors[n]

    A code takes a byte here, which lasts only until a back end packs the matrix.
    """

    encoding: Encoding
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, any number]: float32, bfloat16, float16 or float8_e4m3fn, as stored
    groups: Tensor  # int64 [columns], in any order; a column of `scales` may go unused
    zeros: Tensor | int = 0  # for integers: uint8 like `scales`, or one for all
    table: tuple[float, ...] = ()
    factors: Tensor | None = None  # float32 [rows]

    @property
    def bits(self) -> int:
        return 4 if self.encoding in ("uint4", "table") else 8

    def take_rows(self, rows: Tensor | slice) -> QuantisedData:
        return replace(
            self,
            codes=self.codes[rows],
            scales=self.scales[rows],
            zeros=self.zeros[rows] if isinstance(self.zeros, Tensor) else self.zeros,
            factors=None if self.factors is None else self.factors[rows],
        )

    def dense(self) -> Tensor:
        whole = self.codes.new_empty(self.codes.shape, dtype=torch.float32)
        for start in range(0, len(whole), _DENSE_ROWS):
            rows = slice(start, start + _DENSE_ROWS)
            whole[rows] = self.take_rows(rows)._weights()
        return whole

    def _weights(self) -> Tensor:
        if self.encoding == "e4m3":
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.encoding == "table":
            values = torch.tensor(self.table, device=self.codes.device)[self.codes.int()]
        else:
            zeros = self.zeros[:, self.groups] if isinstance(self.zeros, Tensor) else self.zeros
            values = self.codes.float() - zeros
        scales = self.scales.float()
        if self.factors is not None:
            scales = scales * self.factors[:, None]
        return values * scales[:, self.groups]
