"""Lays weights out in panels, blocks of 32 outputs, for src/panel.h and src/packed.h."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.cpu.calls import DTYPES
from mmcore_kernels.cpu.memory import Arena
from mmcore_kernels.interface import Matrix

PANEL = 32
# `Encoding` in src/packed.h
_ENCODINGS = ("dense", "uint8", "uint4", "levels", "e4m3", "e4m3_pairs", "table")
_SCALE_TYPES = {**DTYPES, torch.float8_e4m3fn: 3}
_BLOCK_WEIGHTS = 1 << 22  # bounds the temporary copies


@dataclass(frozen=True)
class QuantisedPanels(Matrix):
    """`data` is [panels, groups, bytes]. The other fields are those of `Packed` in src/packed.h."""

    encoding: str
    group: int
    header_bytes: int
    scale_type: int
    zero: int
    table: Tensor | None = None
    gains: Tensor | None = None
    columns: Tensor | None = None
    factors: Tensor | None = None

    @cached_property
    def fields(self) -> tuple[int, ...]:
        tensors = self.table, self.gains, self.columns, self.factors
        return (
            *(_ENCODINGS.index(self.encoding), self.data.data_ptr()),
            *(self.group, self.data.shape[1], self.header_bytes, self.scale_type, self.zero),
            *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        )


def packed_fields(matrix: Matrix) -> tuple[int, ...]:
    """`Packed` in src/packed.h"""
    if isinstance(matrix, QuantisedPanels):
        return matrix.fields
    return (0, matrix.data.data_ptr(), *[0] * 9)


def input_dtype(matrix: Matrix, given: torch.dtype) -> torch.dtype:
    """What `matrix` multiplies: `given`, if it takes any dtype."""
    if not isinstance(matrix, QuantisedPanels):
        return torch.bfloat16 if matrix.data.dtype == torch.int16 else matrix.data.dtype
    return torch.bfloat16 if matrix.encoding == "e4m3_pairs" else given


def padded(size: int, unit: int = PANEL) -> int:
    return -(-size // unit) * unit


def pack(arena: Arena, weight: Tensor, bias: Tensor | None, gated: bool) -> Matrix:
    outputs, inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    data = arena.zeros((panel_count(len(weight), gated), padded(inputs), PANEL), weight.dtype)
    unit = torch.int32 if weight.dtype == torch.bfloat16 else weight.dtype  # bfloat16 in pairs
    for block in panel_blocks(len(data), inputs):
        ordered = panel_rows(weight, gated, block)
        if inputs % PANEL:
            ordered = functional.pad(ordered, (0, -inputs % PANEL))
        columns = ordered.contiguous().view(unit).unflatten(0, (-1, PANEL)).transpose(1, 2)
        data[block].view(unit).view(columns.shape).copy_(columns)
    return Matrix(data, by_column(bias, gated), inputs, outputs, gated)


def unpack(data: Tensor, inputs: int) -> Tensor:
    """The rows that some of `pack`'s panels hold, in the order of their columns."""
    pair = 2 if data.dtype == torch.bfloat16 else 1
    rows = data.reshape(len(data), -1, PANEL, pair).transpose(1, 2)
    return rows.reshape(len(data) * PANEL, -1)[:, :inputs]


class GroupWriter:
    """Fills the `data` of `QuantisedPanels`, some panels at a time."""

    def __init__(
        self,
        arena: Arena,
        shape: tuple[int, int, int],  # panels, groups, and the depths in a group
        encoding: str,
        scale_dtype: torch.dtype,
        zeros_vary: bool = False,
    ) -> None:
        panels, groups, group = shape
        self._encoding, self._scale_dtype = encoding, scale_dtype
        self._nibbles = encoding in ("uint4", "levels", "table")
        header = PANEL * (scale_dtype.itemsize + zeros_vary)
        # Codes that start on a cache line load faster, but padding the smallest header costs more.
        self.header_bytes = header if header == PANEL else padded(header, 64)
        self.scale_type = _SCALE_TYPES[scale_dtype]
        size = self.header_bytes + group * PANEL // (2 if self._nibbles else 1)
        self.data = arena.zeros((panels, groups, size), torch.uint8)

    def write(self, block: slice, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        """The rows are in panel order. `codes` has a byte for each, in whole groups."""
        data = self.data[block]
        panels, groups, _ = data.shape
        end = PANEL * self._scale_dtype.itemsize
        data[..., :end].view(self._scale_dtype).copy_(scales.reshape(panels, PANEL, groups).mT)
        if zeros is not None:
            data[..., end : end + PANEL].copy_(zeros.reshape(panels, PANEL, groups).mT)
        lanes = self._lanes(codes.contiguous())
        stored = data[..., self.header_bytes :].view(lanes.dtype).unflatten(2, (-1, PANEL))
        stored.copy_(lanes.view(panels, PANEL, groups, -1).permute(0, 2, 3, 1))

    def _lanes(self, codes: Tensor) -> Tensor:
        if self._encoding == "e4m3":
            return codes
        if codes.storage_offset() % 4:
            codes = codes.clone()
        fours = codes.view(torch.int32)
        if self._nibbles:
            fours = fours[:, ::2] | fours[:, 1::2] << 4
        if self._encoding in ("e4m3_pairs", "table"):  # swaps the middle bytes
            differing = (fours ^ fours >> 8) & 0xFF00
            fours = fours ^ differing ^ differing << 8
        return fours


def panel_count(rows: int, gated: bool) -> int:
    return padded(rows // 2, PANEL // 2) * 2 // PANEL if gated else padded(rows) // PANEL


def panel_blocks(panels: int, inputs: int) -> list[slice]:
    step = max(1, _BLOCK_WEIGHTS // (PANEL * inputs))
    return [slice(start, min(panels, start + step)) for start in range(0, panels, step)]


def panel_rows(x: Tensor, gated: bool, block: slice) -> Tensor:
    """The rows of these panels, padded. A gated panel is 16 gate rows, then their 16 up rows."""
    unit = PANEL // 2 if gated else PANEL
    halves = [half[block.start * unit : block.stop * unit] for half in x.chunk(2 if gated else 1)]
    if missing := -len(halves[0]) % unit:
        halves = [torch.cat([half, half.new_zeros(missing, x.shape[1])]) for half in halves]
    if not gated:
        return halves[0]
    return torch.stack([half.unflatten(0, (-1, unit)) for half in halves], dim=1).flatten(0, 2)


def by_column(values: Tensor | None, gated: bool) -> Tensor | None:
    """A float32 copy of one value for each row, in the order of the panels' columns."""
    if values is None:
        return None
    every = slice(0, panel_count(len(values), gated))
    return panel_rows(values.float()[:, None], gated, every).flatten().clone()
