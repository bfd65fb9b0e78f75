"""Quantised weights as the reference and the GPU back ends keep them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.grouping import Regrouped, regroup
from mmcore_kernels.interface import Matrix
from mmcore_kernels.quantised import FP4, QuantisedData

RUN = 16  # adjacent columns that always share a scale
_GROUPS = (128, 64, 32, RUN)
_WEIGHTS_AT_ONCE = 1 << 24  # bounds the temporary copies


@dataclass(frozen=True)
class QuantisedMatrix(Matrix):
    """`data` is uint8 [rows, bytes], and a row holds an even number of runs.

    With 4-bit codes, 16 bytes hold one run in their low halves and the next in their high halves.
    A kernel can then multiply each half as it lies, with no exchange between its threads.
    """

    encoding: str  # an `Encoding`, or "e2m1" for FP4's table, which kernels can compute
    group: int  # the columns that share a scale, in whole runs
    scales: Tensor  # [groups, rows], in the checkpoint's dtype
    zeros: Tensor | int  # uint8 like `scales`, or one for all
    table: Tensor | None  # float32 [16]
    factors: Tensor | None  # float32 [rows]
    columns: Tensor | None  # as in `Regrouped`

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.encoding in ("uint8", "e4m3") else 2


def in_kernel_groups(data: QuantisedData) -> Regrouped | None:
    """None if floats would take fewer bytes."""
    if bool((data.groups == data.groups[0]).all()):
        return regroup(data, [-(-len(data.groups) // (2 * RUN)) * 2 * RUN])
    return regroup(data, _GROUPS)


def row_blocks(rows: int, width: int) -> list[slice]:
    """Ranges of rows that are small enough to hold as floats."""
    step = max(_WEIGHTS_AT_ONCE // width, 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def pack(
    regular: Regrouped, inputs: int, bias: Tensor | None, gated: bool, device: torch.device
) -> QuantisedMatrix:
    def copied(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

    data = regular.data
    rows, width = data.codes.shape
    padding = -width % (2 * RUN)
    stored = torch.empty(rows, (width + padding) * data.bits // 8, dtype=torch.uint8, device=device)
    for own in row_blocks(rows, width):
        codes = functional.pad(data.codes[own].to(device), (0, padding))
        if data.bits == 4:
            low, high = codes.unflatten(1, (-1, 2, RUN)).unbind(2)
            codes = (low | high << 4).flatten(1)
        stored[own] = codes
    return QuantisedMatrix(
        *(stored, bias, inputs, rows // (2 if gated else 1), gated),
        encoding="e2m1" if data.table == FP4 else data.encoding,
        group=regular.group,
        scales=copied(data.scales.T),
        zeros=copied(data.zeros.T) if isinstance(data.zeros, Tensor) else data.zeros,
        table=copied(torch.tensor(data.table, dtype=torch.float32)) if data.table else None,
        factors=None if data.factors is None else copied(data.factors),
        columns=None if regular.columns is None else copied(regular.columns),
    )


def unpack(matrix: QuantisedMatrix, rows: Tensor | slice) -> Tensor:
    """These rows' float32 weights, with their columns as stored, padding included."""
    codes, groups = matrix.data[rows], len(matrix.scales)
    if matrix.codes_per_byte == 2:
        runs = codes.unflatten(1, (-1, RUN))
        codes = torch.stack([runs & 15, runs >> 4], dim=2).flatten(1)
    codes = codes[:, : groups * matrix.group].unflatten(1, (groups, matrix.group))
    if matrix.table is not None:
        values = matrix.table[codes.int()]
    elif matrix.encoding == "e4m3":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        zeros = matrix.zeros
        values = codes.float() - (zeros.T[rows, :, None] if isinstance(zeros, Tensor) else zeros)
    scales = matrix.scales.T[rows].float()
    if matrix.factors is not None:
        scales = scales * matrix.factors[rows, None]
    return values.mul_(scales[..., None]).flatten(1)


def product(x: Tensor, matrix: QuantisedMatrix) -> Tensor:
    """x @ weight.T + bias in plain torch."""
    if x.shape[1:] != (matrix.inputs,):
        raise ValueError(f"Cannot multiply {tuple(x.shape)} by {matrix.inputs} inputs.")
    if matrix.columns is not None:
        x = functional.pad(x, (0, 1))[:, matrix.columns]  # -1 finds the zero
    out = x.new_empty(len(x), len(matrix.data))
    for own in row_blocks(len(matrix.data), x.shape[1]):
        weight = unpack(matrix, own)[:, : x.shape[1]].to(x.dtype)
        out[:, own] = functional.linear(
            x, weight, None if matrix.bias is None else matrix.bias[own]
        )
    return out


def embed(ids: Tensor, matrix: QuantisedMatrix) -> Tensor:
    stored = unpack(matrix, ids)
    if matrix.columns is None:
        return stored[:, : matrix.inputs].contiguous()
    return stored[:, matrix.columns.argsort()[-matrix.inputs :]]  # the padding sorts first
