# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Products on a `QuantisedMatrix` in Triton. Activations keep their dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.cuda import dequantise
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.dequantise import (
    columns_of,
    load_bytes,
    load_constants,
    multiply,
    weights_of,
)
from mmcore_kernels.cuda.launches import ALL_REGISTERS, launch_for
from mmcore_kernels.cuda.rowwise import activated, block, dense_rows, tiling
from mmcore_kernels.interface import Activation, Matrix
from mmcore_kernels.packed import QuantisedMatrix

_MOST_SHORT_ROWS, _MOST_TALL_ROWS = 32, 192
# Restoring a matrix costs a pass over it, but cuBLAS then multiplies faster than the
# fused kernel. By generation, the rows up to which that pass is estimated to cost more.
_MOST_FUSED_ROWS = {80: 384, 89: 768, 90: 512, 100: 256, 120: 768}
_MOST_RESTORED_WEIGHTS = 1 << 29  # bounds the copy, which for a vocabulary would take gigabytes
_WARPS_PER_SM = 16  # enough loads in flight to hide the memory's latency
_FEWEST_STEPS = 4  # that fill a program's pipeline


@triton.jit(do_not_specialize=["count"])
def _gather(
    source,
    orders,
    ids,
    out,
    count,
    STRIDE: tl.constexpr,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, places = block(ROWS, COLUMNS)
    live = (rows < count) & (places < WIDTH)
    if ids is None:
        columns = tl.load(orders + places, places < WIDTH, other=-1)
    else:
        order = tl.load(ids + rows, rows < count, other=0).to(tl.int64)
        columns = tl.load(orders + order * WIDTH + places, live, other=-1)
    x = tl.load(source + rows // COPIES * STRIDE + columns, live & (columns >= 0), other=0.0)
    tl.store(out + rows * WIDTH + places, x, live)


def in_stored_order(
    card: Card, x: Tensor, matrix: QuantisedMatrix, ids: Tensor | None = None
) -> Tensor:
    """x with its columns as the matrix has them, so that the product's loads are contiguous.

    For a stack of experts, each pair in `ids` gets a row in its own expert's order.
    """
    if x.shape[1:] != (matrix.inputs,):
        raise ValueError(f"Cannot multiply {tuple(x.shape)} by {matrix.inputs} inputs.")
    x = dense_rows(x)
    if matrix.columns is None:
        return x
    rows, width = len(x) if ids is None else ids.numel(), matrix.columns.shape[-1]
    out = x.new_empty(rows, width)
    if rows:
        grid, blocks = tiling(card, rows, width)
        sizes = x.stride(0), rows // len(x), width
        _gather[grid](x, matrix.columns, ids, out, rows, *sizes, **blocks)
    return out


def blocks_for(card: Card, x: Tensor, matrix: QuantisedMatrix, tile: str) -> dict[str, int]:
    """A program's rows of x, its rows of the matrix, and the bytes of those at each step."""
    launch = launch_for(card, "float32/quantised" if x.itemsize == 4 else f"quantised/{tile}")
    # A step has as many columns whatever the codes, but a tall tile's keeps its bytes.
    keeps_bytes = tile == "tall" and x.itemsize == 2
    outputs, size = launch.columns, launch.depth // (1 if keeps_bytes else matrix.codes_per_byte)
    if card.interpreted:
        outputs, size = 256, 128
    blocks = {"BLOCK_M": launch.rows, "BLOCK_N": outputs, "BLOCK_B": size}
    return launch.options | blocks | {"WAIT": card.generation == 90}


@triton.jit(do_not_specialize=["count", "steps"])
def _multiply_quantised(
    source,
    parts,
    count,
    steps,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    codes,
    scales,
    zeros,
    table,
    factors,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HEIGHT: tl.constexpr,
    BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_B: tl.constexpr,
    WAIT: tl.constexpr,
):
    """parts[split] = x @ weight.T, over that split's `steps`."""
    # The programs that read the same weights are adjacent, so they find them in the L2 cache.
    tiles = tl.cdiv(count, BLOCK_M)
    rows = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    outputs = tl.program_id(0) // tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    end = tl.minimum((split + 1) * steps, (BYTES + BLOCK_B - 1) // BLOCK_B)
    sums = multiply(
        source + rows * STRIDE,
        rows < count,
        codes,
        scales,
        zeros,
        table,
        factors,
        outputs,
        split * steps,
        end,
        INPUTS,
        ENCODING,
        ZERO,
        HEIGHT,
        BYTES,
        GROUP,
        GROUPS,
        BLOCK_B,
        WAIT,
    )
    live = (rows[None, :] < count) & (outputs[:, None] < HEIGHT)
    tl.store(parts + (split * count + rows[None, :]) * HEIGHT + outputs[:, None], sums, live)


@triton.jit
def _sum_splits(parts, bias, rows, columns, live, count, splits, HEIGHT: tl.constexpr):
    total = tl.zeros(live.shape, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        own = parts + (split * count + rows) * HEIGHT + columns
        total += tl.load(own, live, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, columns < HEIGHT, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["count", "splits"])
def _finish(
    parts,
    bias,
    out,
    count,
    splits,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    rows, columns = block(ROWS, COLUMNS)
    live = (rows < count) & (columns < WIDTH)
    y = activated(_sum_splits(parts, bias, rows, columns, live, count, splits, HEIGHT), ACTIVATION)
    if GATED:
        y *= _sum_splits(parts, bias, rows, WIDTH + columns, live, count, splits, HEIGHT)
    if ADD:
        y += tl.load(out + rows * STRIDE + columns, live, other=0.0)
    tl.store(out + rows * STRIDE + columns, y, live)


def finish(
    card: Card,
    parts: Tensor,
    matrix: Matrix,
    activation: Activation | None,
    dtype: torch.dtype,
    add_to: Tensor | None,
) -> Tensor:
    """The rest of `linear`, from contiguous [splits, rows, outputs]. Their order is fixed."""
    splits, rows, width = *parts.shape[:2], matrix.outputs
    plain = matrix.bias is None and activation is None and not matrix.gated
    if plain and splits == 1 and parts.dtype == dtype and add_to is None:
        return parts[0]
    out = parts.new_empty((rows, width), dtype=dtype) if add_to is None else dense_rows(add_to)
    if out.shape != (rows, width):
        raise ValueError(f"Cannot add {(rows, width)} to {tuple(out.shape)}.")
    if rows:
        grid, blocks = tiling(card, rows, width)
        blocks["maxnreg"] = ALL_REGISTERS
        kind = activation or "none", matrix.gated, add_to is not None
        _finish[grid](parts, matrix.bias, out, rows, splits, out.stride(0), width, *kind, **blocks)
    return out if add_to is None or out is add_to else add_to.copy_(out)


def can_restore(matrix: QuantisedMatrix) -> bool:
    return len(matrix.data) * matrix.inputs <= _MOST_RESTORED_WEIGHTS


def is_fused(card: Card, rows: int, matrix: QuantisedMatrix) -> bool:
    return rows <= _MOST_FUSED_ROWS[card.generation] or not can_restore(matrix)


def partial_products(card: Card, x: Tensor, matrix: QuantisedMatrix) -> Tensor:
    """Float32 [splits, rows, outputs] that sum to x @ weight.T, for x `in_stored_order`.

    A decode step has too few blocks of outputs to fill a card, so its inputs are split too.
    """
    (rows, inputs), (height, size) = x.shape, matrix.data.shape
    tile = "short" if rows <= _MOST_SHORT_ROWS else "tall" if rows <= _MOST_TALL_ROWS else "wide"
    blocks = blocks_for(card, x, matrix, tile)
    programs = -(-rows // blocks["BLOCK_M"]) * -(-height // blocks["BLOCK_N"])
    all_steps = -(-size // blocks["BLOCK_B"])
    wanted = -(-_WARPS_PER_SM * card.sm_count // max(programs * blocks["num_warps"], 1))
    steps = max(-(-all_steps // wanted), _FEWEST_STEPS)
    parts = x.new_empty((-(-all_steps // steps), rows, height), dtype=torch.float32)
    if rows:
        _multiply_quantised[programs, len(parts)](
            *(x, parts, rows, steps, x.stride(0), inputs),
            **dequantise.arguments(card, matrix),
            **blocks,
        )
    return parts


@triton.jit
def _restore_quantised(
    out,
    INPUTS: tl.constexpr,
    HALVES: tl.constexpr,
    codes,
    scales,
    zeros,
    table,
    factors,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HEIGHT: tl.constexpr,
    BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_B: tl.constexpr,
):
    rows, step = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    stored = load_bytes(codes, rows, step, HEIGHT, BYTES, BLOCK_B)
    values, factor = load_constants(table, factors, rows, HEIGHT)
    for half in tl.static_range(HALVES):
        columns = columns_of(step, half, HALVES, BLOCK_B)[None, :]
        weights = weights_of(
            stored,
            scales,
            zeros,
            values,
            factor,
            rows,
            step,
            tl.float32,
            half,
            HALVES,
            ENCODING,
            ZERO,
            HEIGHT,
            GROUP,
            GROUPS,
        )
        live = (rows[:, None] < HEIGHT) & (columns < INPUTS)
        tl.store(out + rows[:, None].to(tl.int64) * INPUTS + columns, weights, live)


def restored(card: Card, x: Tensor, matrix: QuantisedMatrix) -> Matrix:
    """A dense copy, to multiply x `in_stored_order`."""
    (height, size), inputs = matrix.data.shape, x.shape[1]
    block_n, block_b = (512, 256) if card.interpreted else (32, 128)
    weight = x.new_empty(height, inputs)
    _restore_quantised[-(-height // block_n), -(-size // block_b)](
        *(weight, inputs, matrix.codes_per_byte),
        **dequantise.arguments(card, matrix),
        BLOCK_N=block_n,
        BLOCK_B=block_b,
        enable_fp_fusion=True,
    )
    return Matrix(weight, matrix.bias, inputs, matrix.outputs, matrix.gated)
