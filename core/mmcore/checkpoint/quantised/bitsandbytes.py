"""bitsandbytes: NF4 and FP4 in blocks of the flattened weight, and int8 by row."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mmcore.checkpoint.quantised.unpacking import as_bytes, covering, unpack_columns, within
from mmcore.checkpoint.quantised.weight import QuantisedWeight, Region, blocks_of
from mmcore.checkpoint.sources import Shape
from mmcore.errors import StartupError
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.stored import MatrixData

STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")


@dataclass(frozen=True)
class _State:
    shape: Shape
    block: int
    nested_block: int  # 0 if the scales are stored as floats
    nested_offset: float


class FourBitWeight(QuantisedWeight):
    def _names(self) -> Iterable[str]:
        ends = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *STATES)
        return (self.name + end for end in ends)

    @cached_property
    def _state(self) -> _State:
        names = [self.name + end for end in STATES]
        tensor = self._tensor(next(filter(self._has, names), names[0]))
        try:
            stated = json.loads(bytes(tensor.read().tolist()))
            nested = stated.get("nested_blocksize", 0), stated.get("nested_offset", 0)
            shape, block = tuple(map(int, stated["shape"])), int(stated["blocksize"])
            if len(shape) not in (2, 3) or min(block, *shape) < 1 or not math.isfinite(nested[1]):
                raise ValueError(stated)
            return _State(shape, block, int(nested[0]), float(nested[1]))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StartupError(
                f"The tensor {tensor.name} does not describe a quantised weight. The checkpoint is "
                f"damaged; fetch it again."
            ) from error

    @property
    def shape(self) -> Shape:
        return self._state.shape

    def read(self, region: Region) -> MatrixData:
        if region.transposed:
            return self._read_transposed(region)
        *_, outputs, inputs = self.shape
        first = (region.expert or 0) * outputs + region.rows.start
        flat = range(first * inputs, (first + len(region.rows)) * inputs)
        # A block may run on into the next row. Groups of this size never cross either's end.
        block = self._state.block
        size = math.gcd(inputs, block)
        scales = self._scales(covering(flat, block)).repeat_interleave(block // size)
        scales = scales[flat.start % block // size :][: len(flat) // size].view(-1, inputs // size)
        groups, used = blocks_of(region.columns, size)
        table = self._tensor(f"{self.name}.quant_map", (16,)).read_floats().tolist()
        codes = self._codes(flat, region.columns)
        return QuantisedData(
            "table", codes, scales[:, used.start : used.stop], groups, table=tuple(table)
        )

    def _codes(self, flat: range, columns: range) -> Tensor:
        # bnb_4bit_quant_storage may give the bytes any dtype.
        tensor, inputs = self._tensor(self.name), self.shape[-1]
        per_word = 2 * self.source.dtypes[self.name].itemsize
        words = -(-math.prod(self.shape) // per_word)
        if tensor.shape not in ((words,), (words, 1), (1, words)):
            raise self._misfit(self.name)
        leading = [range(1)] if tensor.shape == (1, words) else []
        packed = as_bytes(tensor.read(*leading, covering(flat, per_word)).flatten())
        if inputs % 2:
            codes = unpack_columns(packed[None], 4, high_first=True)[0, within(flat, per_word)]
            return codes.view(-1, inputs)[:, columns.start : columns.stop]
        rows = packed[flat.start % per_word // 2 :][: len(flat) // 2].view(-1, inputs // 2)
        pairs = covering(columns, 2)
        codes = unpack_columns(rows[:, pairs.start : pairs.stop], 4, high_first=True)
        return codes[:, within(columns, 2)]

    def _scales(self, blocks: range) -> Tensor:
        state = self._state
        count = -(-math.prod(state.shape) // state.block)
        stored = self._tensor(f"{self.name}.absmax", (count,))
        if not (size := state.nested_block):
            return stored.read_floats(blocks)
        table = self._tensor(f"{self.name}.nested_quant_map", (256,)).read_floats()
        outer = self._tensor(f"{self.name}.nested_absmax", (-(-count // size),))
        factors = outer.read_floats(covering(blocks, size)).repeat_interleave(size)
        values = table.float().index_select(0, stored.read(blocks).int())
        return values.mul_(factors[within(blocks, size)]).add_(state.nested_offset)


class EightBitWeight(QuantisedWeight):
    """`SCB` holds each row's largest magnitude."""

    def _names(self) -> Iterable[str]:
        return self.name, self.name.removesuffix("weight") + "SCB", f"{self.name}_format"

    @property
    def shape(self) -> Shape:
        return self._tensor(self.name).shape

    def read(self, region: Region) -> QuantisedData:
        _, largest, layout = self._names()
        if self._has(layout) and self._tensor(layout).read().any():
            raise StartupError(
                f"{self.name} is stored in an old GPU layout of bitsandbytes. Load the checkpoint "
                f"with bitsandbytes and save it again, or use the original one."
            )
        codes = self._tensor(self.name).read(region.rows, region.columns).view(torch.uint8)
        scales = self._tensor(largest, self.shape[:1]).read_floats(region.rows).float() / 127
        groups, _ = blocks_of(region.columns, self.shape[1])
        return QuantisedData("uint8", codes ^ 128, scales[:, None], groups, 128)
