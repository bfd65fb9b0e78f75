# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Reads a `QuantisedMatrix` inside a Triton kernel.

A code becomes a float by moving its bits. A GPU converts integers too slowly to keep up with its
memory, and before Ada it has no 8-bit floats.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.packed import QuantisedMatrix


def arguments(matrix: QuantisedMatrix) -> dict[str, Any]:
    """By the names that every kernel gives them. A stack of experts has one more axis."""
    scales, zeros = matrix.scales, matrix.zeros
    return {
        "codes": matrix.data,
        "scales": scales.view(torch.uint8) if scales.itemsize == 1 else scales,
        "zeros": zeros if isinstance(zeros, Tensor) else None,
        "table": matrix.table if matrix.encoding == "table" else None,
        "factors": matrix.factors,
        "ENCODING": matrix.encoding,
        "ZERO": 0 if isinstance(zeros, Tensor) else zeros,
        "HEIGHT": matrix.data.shape[-2],
        "BYTES": matrix.data.shape[-1],
        "GROUP": matrix.group,
        "GROUPS": scales.shape[-2],
    }


@triton.jit
def _e4m3_over_256(bits):
    """The same sign, exponent and fraction in a float16, whose exponent's bias is 8 more."""
    wide = bits.to(tl.int8, bitcast=True).to(tl.int16) << 7
    return (wide & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _of_groups(
    source, rows, groups, HEIGHT: tl.constexpr, GROUPS: tl.constexpr, SCALE: tl.constexpr
):
    live = (rows[:, None] < HEIGHT) & (groups[None, :] < GROUPS)
    stored = tl.load(source + groups[None, :] * HEIGHT + rows[:, None], live, other=0)
    if SCALE and stored.dtype == tl.uint8:
        values = _e4m3_over_256(stored) * 256.0
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def _spread(values, BLOCK_B: tl.constexpr):
    """[rows, groups] to [rows, BLOCK_B]."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    if GROUPS > 1:
        values = tl.broadcast_to(values[:, :, None], (ROWS, GROUPS, BLOCK_B // GROUPS))
        values = tl.reshape(values, (ROWS, BLOCK_B))
    return values


@triton.jit
def load_bytes(codes, rows, step, HEIGHT: tl.constexpr, BYTES: tl.constexpr, BLOCK_B: tl.constexpr):
    places = step * BLOCK_B + tl.arange(0, BLOCK_B)[None, :]
    live = (rows[:, None] < HEIGHT) & (places < BYTES)
    return tl.load(codes + rows[:, None].to(tl.int64) * BYTES + places, live, other=0)


@triton.jit
def factors_of(factors, rows, HEIGHT: tl.constexpr):
    if factors is None:
        found = 1.0
    else:
        found = tl.load(factors + rows[:, None], rows[:, None] < HEIGHT, other=0.0)
    return found


@triton.jit
def columns_of(step, HALF: tl.constexpr, HALVES: tl.constexpr, BLOCK_B: tl.constexpr):
    """The column of each byte's code, or of the code in its low or high HALF."""
    places = step * BLOCK_B + tl.arange(0, BLOCK_B)
    if HALVES == 2:
        places = places // 16 * 32 + HALF * 16 + places % 16
        places = tl.max_contiguous(tl.multiple_of(places, 16), 16)
    return places


@triton.jit
def weights_of(
    stored,
    scales,
    zeros,
    table,
    factor,
    rows,
    step,
    HALF: tl.constexpr,
    HALVES: tl.constexpr,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HEIGHT: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The float32 weights at `columns_of`."""
    BLOCK_B: tl.constexpr = stored.shape[1]
    BLOCK_K: tl.constexpr = BLOCK_B * HALVES
    if GROUPS == 1:
        groups = tl.arange(0, 1)
    elif GROUP >= BLOCK_K:
        groups = step // (GROUP // BLOCK_K) + tl.arange(0, 1)
    elif GROUP == 16 and HALVES == 2:
        groups = step * (BLOCK_K // 16) + tl.arange(0, BLOCK_K // 32) * 2 + HALF
    else:
        groups = step * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP)
    scale = _of_groups(scales, rows, groups, HEIGHT, GROUPS, True) * factor

    if ENCODING == "e4m3":
        values, scale = _e4m3_over_256(stored), scale * 256.0
    elif ENCODING == "e2m1":  # as for e4m3, where the biases differ by 14
        nibble = stored.to(tl.int32) << (12 - 4 * HALF)
        bits = (nibble & 0x8000) | ((nibble & 0x7000) >> 3)
        values, scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), scale * 2**14
    elif ENCODING == "table":
        values = tl.load(table + ((stored.to(tl.int32) >> (4 * HALF)) & 15))
    else:
        # In the fraction of this power of two, the code's lowest bit is worth 1.
        POWER: tl.constexpr = 23 - 4 * HALF
        MASK: tl.constexpr = (255 if HALVES == 1 else 15) << (4 * HALF)
        bits = (stored.to(tl.int32) & MASK) | ((127 + POWER) << 23)
        if zeros is None:
            values = bits.to(tl.float32, bitcast=True) - (2.0**POWER + ZERO)
        else:
            zero = _of_groups(zeros, rows, groups, HEIGHT, GROUPS, False) + 2.0**POWER
            values = bits.to(tl.float32, bitcast=True) - _spread(zero, BLOCK_B)
    return values * _spread(scale, BLOCK_B)


@triton.jit
def multiply(
    x_rows,
    x_live,
    codes,
    scales,
    zeros,
    table,
    factors,
    rows,
    first_step,
    end_step,
    INPUTS: tl.constexpr,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HEIGHT: tl.constexpr,
    BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_B: tl.constexpr,
):
    """weight[rows] @ x.T in float32, over some steps of BLOCK_B bytes.

    The weights are on the left, since Hopper's tensor cores take only that side from registers.
    """
    HALVES: tl.constexpr = 1 if ENCODING == "uint8" or ENCODING == "e4m3" else 2
    sums = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    factor = factors_of(factors, rows, HEIGHT)
    for step in range(first_step, end_step):
        stored = load_bytes(codes, rows, step, HEIGHT, BYTES, BLOCK_B)
        for half in tl.static_range(HALVES):
            columns = columns_of(step, half, HALVES, BLOCK_B)[None, :]
            x = tl.load(x_rows[:, None] + columns, x_live[:, None] & (columns < INPUTS), other=0.0)
            weights = weights_of(
                stored,
                scales,
                zeros,
                table,
                factor,
                rows,
                step,
                half,
                HALVES,
                ENCODING,
                ZERO,
                HEIGHT,
                GROUP,
                GROUPS,
            )
            sums = tl.dot(weights.to(x.dtype), tl.trans(x), sums, input_precision="ieee")
    return sums
