"""Codes in the weight's own order, beside a grid of scales.

FP8, compressed-tensors and ModelOpt store them so. Stacked experts add a leading axis to each.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from mmcore.checkpoint.quantised.unpacking import covering, unpack_columns, unpack_rows, within
from mmcore.checkpoint.quantised.weight import QuantisedWeight, Region, blocks_of
from mmcore.checkpoint.sources import Shape
from mmcore.errors import StartupError
from mmcore_kernels.quantised import FP4, Encoding, QuantisedData
from mmcore_kernels.stored import MatrixData

_E4M3 = torch.float8_e4m3fn


def scale_names(name: str) -> list[str]:
    """What writers call a weight's scales. All of them multiply it, `_scale_inv` too."""
    names = [f"{name}_scale", f"{name}_scale_inv", f"{name}_weight_scale"]
    layer = name.removesuffix("weight")
    return names if layer == name else [*names, f"{layer}qscale_weight", f"{layer}scale"]


class ScaledWeight(QuantisedWeight):
    def _names(self) -> Iterable[str]:
        ends = ("", "_packed", "_shape", "_zero_point", "_g_idx", "_global_scale")
        return *(self.name + end for end in ends), self._scales, f"{self._scales}_2"

    @cached_property
    def _scales(self) -> str:
        names = scale_names(self.name)
        return next(filter(self._has, names), names[0])

    @cached_property
    def _codes(self) -> str:
        return packed if self._has(packed := f"{self.name}_packed") else self.name

    @cached_property
    def shape(self) -> Shape:
        stored, dtype = self._tensor(self._codes).shape, self.source.dtypes[self._codes]
        if len(stored) not in (2, 3):
            raise self._misfit(self._codes)
        if dtype == torch.int32:  # the last word may not be full
            stated = self._tensor(f"{self.name}_shape").read().flatten()
            return *stored[:-1], int(stated[-1])
        return *stored[:-1], stored[-1] * (2 if dtype == torch.uint8 else 1)

    @cached_property
    def _encoding(self) -> Encoding:
        dtype = self.source.dtypes[self._codes]
        plain: dict[torch.dtype, Encoding]
        plain = {_E4M3: "e4m3", torch.int8: "uint8", torch.uint8: "table"}
        if dtype in plain:
            return plain[dtype]
        if dtype != torch.int32:
            raise StartupError(
                f"The tensor {self._codes} is {dtype}, which is not supported. Use a checkpoint "
                f"whose FP8 weights are float8_e4m3fn, or the original one."
            )
        for bits in sorted((4, 8), key=lambda bits: bits != self.published.bits):
            if self._tensor(self._codes).shape[-1] == -(-self.shape[-1] * bits // 32):
                return "uint4" if bits == 4 else "uint8"
        raise self._misfit(self._codes)

    @property
    def _bits(self) -> int:
        return 4 if self._encoding in ("uint4", "table") else 8

    def read(self, region: Region) -> MatrixData:
        if region.transposed and self._tensor(self._codes).shape != self.shape:
            return self._read_transposed(region)
        outputs, inputs = self.shape[-2:][:: -1 if region.transposed else 1]
        grid, name = self._grid(region), self._scales
        places, rows = blocks_of(region.rows, self._block_size(name, grid[0], outputs))
        if region.transposed:
            groups, used = blocks_of(region.columns, self._block_size(name, grid[1], inputs))
        else:
            groups, used = self._groups(name, grid[1], region.columns, f"{self.name}_g_idx")

        def for_each_row(blocks: Tensor) -> Tensor:
            return blocks if len(blocks) == len(places) else blocks[places]

        scales = for_each_row(_as_floats(self._read_grid(name, grid, region, rows, used)))
        zeros: Tensor | int = 0
        if self._encoding in ("uint4", "uint8"):
            zeros = 1 << self._bits - 1
            if self._has(f"{self.name}_zero_point") or self.published.has_zeros:
                zeros = for_each_row(self._zeros(grid, region, rows, used))
        table = FP4 if self._encoding == "table" else ()
        codes, factors = self._read_codes(region), self._factors(region, outputs)
        return QuantisedData(self._encoding, codes, scales, groups, zeros, table, factors)

    def _read(self, name: str, region: Region, rows: range, columns: range) -> Tensor:
        """From a tensor whose axes are the weight's."""
        tensor, expert = self._tensor(name), region.expert
        if expert is None:
            return tensor.read(rows, columns)
        if region.transposed:
            return tensor.read(range(expert, expert + 1), columns, rows)[0].T
        return tensor.read(range(expert, expert + 1), rows, columns)[0]

    def _read_codes(self, region: Region) -> Tensor:
        dtype = self.source.dtypes[self._codes]
        per_word = dtype.itemsize * 8 // self._bits
        words = self._read(self._codes, region, region.rows, covering(region.columns, per_word))
        codes = unpack_columns(words, self._bits)[:, within(region.columns, per_word)]
        if region.transposed:
            codes = codes.contiguous()
        return codes ^ 128 if dtype == torch.int8 else codes  # from two's complement

    def _own_shape(self, name: str, region: Region) -> Shape:
        """A tensor's shape for one expert. Experts may all share one number."""
        shape = self._tensor(name).shape
        if region.expert is None or math.prod(shape) == 1:
            return shape
        if shape[0] != self.shape[0]:
            raise self._misfit(name)
        return shape[1:]

    def _grid(self, region: Region) -> tuple[int, int]:
        """How many scales there are down the outputs, and along the inputs."""
        shape = self._own_shape(self._scales, region)
        outputs = self.shape[-1 if region.transposed else -2]
        if len(shape) == 4 and shape[1] == shape[3] == 1:  # ModelOpt's blocks
            return shape[0], shape[2]
        if len(shape) < 2 or math.prod(shape) == max(shape) == outputs:
            return math.prod(shape), 1
        if len(shape) > 2:
            raise self._misfit(self._scales)
        return (shape[1], shape[0]) if region.transposed else (shape[0], shape[1])

    def _read_grid(
        self, name: str, grid: tuple[int, int], region: Region, rows: range, columns: range
    ) -> Tensor:
        shape, tensor = self._own_shape(name, region), self._tensor(name)
        if math.prod(shape) != math.prod(grid):
            raise self._misfit(name)
        if len(tensor.shape) == len(self.shape) and min(grid) > 1:
            return self._read(name, region, rows, columns)
        expert = [] if shape == tensor.shape else [range(self.shape[0])[region.expert :][:1]]
        return tensor.read(*expert).reshape(grid)[
            rows.start : rows.stop, columns.start : columns.stop
        ]

    def _zeros(self, grid: tuple[int, int], region: Region, rows: range, used: range) -> Tensor:
        name, bits = f"{self.name}_zero_point", self._bits
        if self.source.dtypes.get(name) != torch.int32:
            signed = self._read_grid(name, grid, region, rows, used)
            return (signed.int() + (1 << bits - 1)).to(torch.uint8)
        per_word = 32 // bits
        packed = -(-grid[0] // per_word), grid[1]
        words = self._read_grid(name, packed, region, covering(rows, per_word), used)
        return unpack_rows(words, bits)[within(rows, per_word)]

    def _factors(self, region: Region, outputs: int) -> Tensor | None:
        """NVFP4's scale for the whole tensor: ModelOpt's multiplies, and the other divides."""
        is_nvfp4 = self._encoding == "table" and self.source.dtypes[self._scales] == _E4M3
        for name, power in ((f"{self._scales}_2", 1), (f"{self.name}_global_scale", -1)):
            if self._has(name) or (is_nvfp4 and power < 0):
                count = math.prod(self._own_shape(name, region))  # one for each fused half
                if not count or outputs % count:
                    raise self._misfit(name)
                places, own = blocks_of(region.rows, outputs // count)
                stored = self._read_grid(name, (count, 1), region, own, range(1))
                return (stored.float() ** power)[places, 0]
        return None


def _as_floats(scales: Tensor) -> Tensor:
    """An 8-bit exponent, ue8m0, is a bfloat16 without its sign and fraction."""
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return (scales.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)
    stays = (torch.float32, torch.bfloat16, torch.float16, _E4M3)
    return scales if scales.dtype in stays else scales.float()
