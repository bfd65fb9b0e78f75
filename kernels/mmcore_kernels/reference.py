"""Every operation in plain torch: the fallback on any device, and the oracle for the others."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels import int4, packed
from mmcore_kernels.defaults import ACTIVATIONS
from mmcore_kernels.interface import (
    Activation,
    Kernels,
    Matrix,
    QuantScheme,
    SplitMatrix,
    Visibility,
)
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.splitting import pack_by_format, split_linear
from mmcore_kernels.stored import StoredMatrix

_QUERY_BLOCK = 512  # bounds the mask, and the score matrix where torch builds one
_QUANTISED_ROWS = 2048  # bounds the float32 copy
INT8_GROUP = 32


@dataclass(frozen=True)
class Int8Matrix(Matrix):
    """`data` is [outputs, groups, INT8_GROUP], with zeros after the last input."""

    scales: Tensor  # [outputs, groups]


def _quantise_int8(plain: Matrix) -> Int8Matrix:
    shape = len(plain.data), -(-plain.inputs // INT8_GROUP), INT8_GROUP
    values = plain.data.new_empty(shape, dtype=torch.int8)
    scales = plain.data.new_empty(shape[:2], dtype=torch.bfloat16)
    for start in range(0, len(plain.data), _QUANTISED_ROWS):
        own = slice(start, start + _QUANTISED_ROWS)
        rows = functional.pad(plain.data[own].float(), (0, -plain.inputs % INT8_GROUP))
        rows = rows.view(-1, *shape[1:])
        scales[own] = (rows.abs().amax(-1) / 127).clamp(min=2**-100)
        values[own] = (rows / scales[own, :, None]).round_().clamp_(-127, 127)
    return Int8Matrix(values, plain.bias, plain.inputs, plain.outputs, plain.gated, scales)


def in_packed_layout(matrix: Matrix) -> Matrix:
    """An `Int8Matrix` as published 8-bit weights are kept, so that their GPU kernels serve it.

    The codes are changed in place.
    """
    if not isinstance(matrix, Int8Matrix):
        return matrix
    codes = matrix.data.view(torch.uint8).flatten(1).bitwise_xor_(128)  # from two's complement
    return packed.QuantisedMatrix(
        *(codes, matrix.bias, matrix.inputs, matrix.outputs, matrix.gated),
        encoding="uint8",
        group=INT8_GROUP,
        scales=matrix.scales.T.contiguous(),
        zeros=128,
        table=None,
        factors=None,
        columns=None,
    )


class ReferenceKernels(Kernels):
    name = "reference"
    page_size = 32

    def __init__(self, device: torch.device, reason: str = "") -> None:
        self.device = device
        self.description = f"reference (plain torch on {device.type}{reason and '; '}{reason})"

    def _pack(
        self, weight: StoredMatrix, bias: Tensor | None, gated: bool, scheme: QuantScheme | None
    ) -> Matrix:
        if bias is not None:
            bias = bias.to(self.device, weight.dtype, copy=True)
        if self.device.type == "meta":  # regrouping needs values
            return self._pack_dense(weight.dense(), bias, gated, scheme=scheme)
        pack_dense = partial(self._pack_dense, scheme=scheme)
        pack_quantised = partial(self._pack_quantised, dtype=weight.dtype)
        return pack_by_format(weight, bias, gated, pack_dense, pack_quantised)

    def _pack_dense(
        self, weight: Tensor, bias: Tensor | None, gated: bool, *, scheme: QuantScheme | None
    ) -> Matrix:
        rows, inputs = weight.shape
        if scheme == "int4":
            return packed.pack(int4.quantise(weight, self.device), inputs, bias, gated, self.device)
        data = weight.to(self.device, copy=True)
        plain = Matrix(data, bias, inputs, rows // (2 if gated else 1), gated)
        # Activations are not quantised here, so int8_coarse would gain nothing.
        return _quantise_int8(plain) if scheme == "int8_fine" else plain

    def _pack_quantised(
        self, data: QuantisedData, bias: Tensor | None, gated: bool, *, dtype: torch.dtype
    ) -> Matrix:
        if regular := packed.in_kernel_groups(data):
            return packed.pack(regular, len(data.groups), bias, gated, self.device)
        return self._pack_dense(data.dense().to(dtype), bias, gated, scheme=None)

    def _can_coarsen(self, matrix: Matrix) -> bool:
        return type(matrix) is Matrix

    def _coarsen(self, matrix: Matrix, importance: Tensor) -> Matrix:
        self.on_progress()
        return self._pack_dense(matrix.data, matrix.bias, matrix.gated, scheme="int4")

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        as_float: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        self.on_progress()
        if isinstance(matrix, SplitMatrix):
            return split_linear(self, x, matrix, activation, as_float, add_to)
        if self._substitute:
            matrix = self._substitute(matrix, x)
        y = self._product(x, matrix)
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = ACTIVATIONS[activation](gate) * up
        else:
            y = ACTIVATIONS[activation](y)
        if add_to is not None:
            return add_to.add_(y)
        return y.float() if as_float else y

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ weight.T + bias."""
        if isinstance(matrix, packed.QuantisedMatrix):
            return packed.product(x, matrix)
        weight = matrix.data
        if isinstance(matrix, Int8Matrix):
            # With `out`, a GPU rounds each float32 product as it stores it, in one pass.
            restored = x.new_empty(weight.shape)
            torch.mul(weight, matrix.scales[..., None].float(), out=restored)
            weight = restored.flatten(1)[:, : matrix.inputs]
        return functional.linear(x, weight, matrix.bias)

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, packed.QuantisedMatrix):
            return packed.embed(ids, matrix)
        return functional.embedding(ids, matrix.data).float()

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        *,
        centred: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        x = x.float()
        if centred:
            x = x - x.mean(dim=-1, keepdim=True)
        y = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight
        return (y if bias is None else y + bias).to(dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        pairs = cos.shape[-1]
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        x[..., : 2 * pairs] = rotated

    def new_cache(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        shape = (pages, self.page_size, 2, heads, head_dim)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def write_kv(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        live = slots >= 0
        cache.flatten(0, 1)[slots[live].long()] = torch.stack([keys, values], dim=1)[live]

    def attention(
        self, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int = 0
    ) -> Tensor:
        out = torch.zeros_like(queries)
        starts, stops = seen.key_starts, seen.key_stops
        if window:
            starts = torch.maximum(starts, stops - window)
        end = 0
        for sequence, run in groupby(seen.sequences.tolist()):
            first, end = end, end + len(list(run))
            for block in range(first, end, _QUERY_BLOCK):
                rows = slice(block, min(end, block + _QUERY_BLOCK))
                pages = seen.page_table[sequence].long()
                out[rows] = self._attend(
                    queries[rows], cache, pages, starts[rows], stops[rows], scale
                )
        return out.flatten(1)

    def _attend(
        self,
        queries: Tensor,
        cache: Tensor,
        pages: Tensor,
        starts: Tensor,
        stops: Tensor,
        scale: float,
    ) -> Tensor:
        sees_any = starts < stops
        if not sees_any.any():
            return torch.zeros_like(queries)
        first, last = int(starts[sees_any].min()), int(stops[sees_any].max())
        positions = torch.arange(first, last, device=queries.device)
        stored = cache[pages[positions // self.page_size], positions % self.page_size]
        mask = (positions >= starts[:, None]) & (positions < stops[:, None])
        stored[~mask.any(dim=0)] = 0  # a slot between two ranges may hold NaN
        group = queries.shape[1] // stored.shape[2]
        keys, values = stored.repeat_interleave(group, dim=2).permute(1, 2, 0, 3)[:, None]
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, attn_mask=mask, scale=scale
        )
        return attended[0].transpose(0, 1).masked_fill(~sees_any[:, None, None], 0)
