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

from mmcore_kernels.cuda.card import Card
from mmcore_kernels.packed import QuantisedMatrix


def arguments(card: Card, matrix: QuantisedMatrix) -> dict[str, Any]:
    """By the names that every kernel gives them. A stack of experts has one more axis."""
    e4m3 = torch.float8_e4m3fn if card.capability >= (8, 9) else torch.uint8
    codes, scales, zeros = matrix.data, matrix.scales, matrix.zeros
    return {
        "codes": codes.view(e4m3) if matrix.encoding == "e4m3" else codes,
        "scales": scales.view(e4m3) if scales.itemsize == 1 else scales,
        "zeros": zeros if isinstance(zeros, Tensor) else None,
        "table": matrix.table if matrix.encoding == "table" else None,
        "factors": matrix.factors,
        "ENCODING": matrix.encoding,
        "ZERO": 0 if isinstance(zeros, Tensor) else zeros,
        "HEIGHT": codes.shape[-2],
        "BYTES": codes.shape[-1],
        "GROUP": matrix.group,
        "GROUPS": scales.shape[-2],
    }


@triton.jit
def _from_e4m3(stored):
    """In float16, which holds every value."""
    if stored.dtype == tl.uint8:  # the same fields, under an exponent's bias that is 8 more
        wide = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7
        values = (wide & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    else:
        values = stored.to(tl.float16)
    return values


@triton.jit
def _from_e2m1(stored, HALF: tl.constexpr, DTYPE: tl.constexpr):
    """The same fields in a 16-bit float. The product makes up for its exponent's bias."""
    SHIFT: tl.constexpr = 6 if tl.bfloat16 == DTYPE else 3
    BIAS: tl.constexpr = 127 if tl.bfloat16 == DTYPE else 15
    top = stored.to(tl.int16) << (12 - 4 * HALF)
    bits = (top >> SHIFT) & (-0x8000 | 0x7000 >> SHIFT)
    return bits.to(DTYPE, bitcast=True) * tl.full((1, 1), 2.0 ** (BIAS - 1), DTYPE)


@triton.jit
def _from_integers(stored, zero, HALF: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """The codes minus `zero`. Each lands in the fraction of a float whose last place is worth 1."""
    POWER: tl.constexpr = 23 - 4 * HALF if tl.float32 == DTYPE else DTYPE.fp_mantissa_width
    if tl.float32 == DTYPE:  # the high half stays where it is, under a smaller exponent
        bits = (stored.to(tl.int32) & ((1 << BITS) - 1 << 4 * HALF)) | (127 + POWER << 23)
    else:
        bits = ((stored >> 4 * HALF) & 15).to(tl.int16) | (0x4300 if POWER == 7 else 0x6400)
    offset = _spread((zero.to(tl.float32) + 2.0**POWER).to(DTYPE), stored.shape[1])
    return bits.to(DTYPE, bitcast=True) - offset


@triton.jit
def _of_groups(
    source, rows, groups, HEIGHT: tl.constexpr, GROUPS: tl.constexpr, PAST: tl.constexpr
):
    """With PAST, the last step goes past the last group."""
    live = rows[:, None] < HEIGHT
    if PAST:
        live &= groups[None, :] < GROUPS
    return tl.load(source + groups[None, :] * HEIGHT + rows[:, None], live, other=0.0)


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
    live = rows[:, None] < HEIGHT
    if BYTES % BLOCK_B:
        live &= places < BYTES
    return tl.load(codes + rows[:, None].to(tl.int64) * BYTES + places, live, other=0.0)


@triton.jit
def load_constants(table, factors, rows, HEIGHT: tl.constexpr):
    """The table's values and the rows' factors."""
    values, factor = 0.0, 1.0
    if table is not None:
        values = tl.load(table + tl.arange(0, 16))
    if factors is not None:
        factor = tl.load(factors + rows[:, None], rows[:, None] < HEIGHT, other=0.0)
    return values, factor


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
    table_values,
    factor,
    rows,
    step,
    DTYPE: tl.constexpr,
    HALF: tl.constexpr,
    HALVES: tl.constexpr,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HEIGHT: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The weights at `columns_of`. Only float32 includes the `factor`."""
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
    PAST: tl.constexpr = GROUPS > 1 and GROUPS * GROUP // BLOCK_K * BLOCK_K < GROUPS * GROUP
    scale = _of_groups(scales, rows, groups, HEIGHT, GROUPS, PAST)
    if scale.dtype.primitive_bitwidth == 8:
        scale = _from_e4m3(scale).to(tl.float32)
    scale = scale.to(DTYPE)
    if tl.float32 == DTYPE:
        scale *= factor

    if ENCODING == "e4m3":
        values = _from_e4m3(stored)
    elif ENCODING == "e2m1":
        values = _from_e2m1(stored, HALF, tl.float16 if tl.float32 == DTYPE else DTYPE)
    elif ENCODING == "table":
        places = tl.reshape((stored.to(tl.int32) >> 4 * HALF) & 15, (stored.numel,))
        values = tl.reshape(tl.gather(table_values, places, 0), stored.shape)
    else:
        if zeros is None:
            zero = tl.full((1, 1), ZERO, tl.int32)
        else:
            zero = _of_groups(zeros, rows, groups, HEIGHT, GROUPS, PAST)
        values = _from_integers(stored, zero, HALF, 8 // HALVES, DTYPE)
    return values.to(DTYPE) * _spread(scale, BLOCK_B)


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
    WAIT: tl.constexpr,
):
    """weight[rows] @ x.T in float32, over some steps of BLOCK_B bytes.

    The weights are on the left, since Hopper's tensor cores take only that side from registers.
    They read those while the thread goes on, and ptxas before 13.3 may give the same registers to
    the next step's weights. So with WAIT, each step ends only when its products have.
    """
    HALVES: tl.constexpr = 1 if ENCODING == "uint8" or ENCODING == "e4m3" else 2
    # Where 16 bits hold the codes and scales exactly, an instruction decodes two weights.
    X: tl.constexpr = x_rows.dtype.element_ty
    SCALE: tl.constexpr = scales.dtype.element_ty
    EXACT: tl.constexpr = SCALE.primitive_bitwidth == 8 or (SCALE == X and factors is None)
    DTYPE: tl.constexpr = X if EXACT and HALVES == 2 and table is None else tl.float32
    values, factor = load_constants(table, factors, rows, HEIGHT)
    sums = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        stored = load_bytes(codes, rows, step, HEIGHT, BYTES, BLOCK_B)
        for half in tl.static_range(HALVES):
            columns, live = columns_of(step, half, HALVES, BLOCK_B)[None, :], x_live[:, None]
            if INPUTS != BYTES * HALVES or BYTES % BLOCK_B:
                live &= columns < INPUTS
            x = tl.load(x_rows[:, None] + columns, live, other=0.0)
            weights = weights_of(
                stored,
                scales,
                zeros,
                values,
                factor,
                rows,
                step,
                DTYPE,
                half,
                HALVES,
                ENCODING,
                ZERO,
                HEIGHT,
                GROUP,
                GROUPS,
            )
            sums = tl.dot(weights.to(X), tl.trans(x), sums, input_precision="ieee")
        if WAIT:
            sums += 0.0  # Triton waits before any use of the sums
    if tl.float32 != DTYPE:
        sums *= factor
    return sums
