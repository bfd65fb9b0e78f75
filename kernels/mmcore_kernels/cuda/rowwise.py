# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The Triton kernels that pass once over each row. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.cuda.card import Card
from mmcore_kernels.interface import Activation


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dense_rows(x: Tensor) -> Tensor:
    """`x`, or a copy if there are gaps within its rows."""
    dense = x.stride(-1) == 1 and (x.dim() == 2 or x.stride(1) == x.shape[2])
    return x if dense else x.contiguous()


def tiling(
    card: Card, rows: int, width: int, *, whole_rows: bool = False
) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the launch's block sizes."""
    elements = 1 << 17 if card.interpreted else 1024
    columns = power_of_two(width) if whole_rows else min(power_of_two(width), elements)
    block_rows = max(elements // columns, 1)
    if card.interpreted:
        block_rows = min(block_rows, power_of_two(rows))
    warps = min(max(columns // 512, 4), 16)
    grid = (-(-rows // block_rows), -(-width // columns))
    return grid, {
        "ROWS": block_rows,
        "COLUMNS": columns,
        "num_warps": warps,
        "enable_fp_fusion": True,
    }


@triton.jit
def block(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return rows[:, None], columns[None, :]


@triton.jit(do_not_specialize=["count"])
def _norm(
    source,
    addend,
    weight,
    bias,
    out,
    count,
    epsilon,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block(ROWS, COLUMNS)
    inside = columns < WIDTH
    live = (rows < count) & inside
    x = tl.load(source + rows * STRIDE + columns, live, other=0.0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + rows * WIDTH + columns, live, other=0.0).to(tl.float32)
        tl.store(source + rows * STRIDE + columns, x, live)
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    x *= tl.load(weight + columns, inside)
    if bias is not None:
        x += tl.load(bias + columns, inside)
    tl.store(out + rows * WIDTH + columns, x, live)


def norm(
    card: Card,
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
    dtype: torch.dtype,
) -> Tensor:
    """A contiguous `addend` is first added to `x`, in place."""
    rows, width = x.shape
    out, dense = x.new_empty((rows, width), dtype=dtype), dense_rows(x)
    if rows:
        grid, blocks = tiling(card, rows, width, whole_rows=True)
        parameters = weight.contiguous(), None if bias is None else bias.contiguous()
        _norm[grid](
            dense,
            addend,
            *parameters,
            out,
            rows,
            epsilon,
            dense.stride(0),
            width,
            centred,
            **blocks,
        )
    if addend is not None and dense is not x:
        x.copy_(dense)
    return out


@triton.jit(do_not_specialize=["count"])
def _add_normalised(
    total,
    source,
    weight,
    count,
    epsilon,
    then_scale,
    TOTAL_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block(ROWS, COLUMNS)
    live = (rows < count) & (columns < WIDTH)
    x = tl.load(source + rows * STRIDE + columns, live, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    x *= tl.load(weight + columns, columns < WIDTH)
    sums = total + rows * TOTAL_STRIDE + columns
    tl.store(sums, (tl.load(sums, live) + x) * then_scale, live)


def add_normalised(
    card: Card, total: Tensor, x: Tensor, weight: Tensor, epsilon: float, then_scale: float
) -> Tensor:
    (rows, width), x, dense = x.shape, dense_rows(x), dense_rows(total)
    if total.shape != x.shape:
        raise ValueError(f"Cannot add {tuple(x.shape)} to {tuple(total.shape)}.")
    if rows:
        grid, blocks = tiling(card, rows, width, whole_rows=True)
        numbers = rows, epsilon, float(then_scale), dense.stride(0), x.stride(0), width
        _add_normalised[grid](dense, x, weight.contiguous(), *numbers, **blocks)
    return total if dense is total else total.copy_(dense)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit(do_not_specialize=["count"])
def _activate(
    source,
    out,
    count,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block(ROWS, COLUMNS)
    live = (rows < count) & (columns < WIDTH)
    gates = source + rows * STRIDE + columns
    x = tl.load(gates, live, other=0.0).to(tl.float32)
    x = activated(x, ACTIVATION)
    if GATED:
        x *= tl.load(gates + WIDTH, live, other=0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, x, live)


def activate(
    card: Card, x: Tensor, activation: Activation | None, gated: bool, dtype: torch.dtype | None
) -> Tensor:
    """With no `dtype`, x must be contiguous, and is overwritten unless `gated`."""
    rows, width, x = len(x), x.shape[1] // (2 if gated else 1), dense_rows(x)
    out = x.new_empty((rows, width), dtype=dtype) if gated or dtype else x
    if rows:
        grid, blocks = tiling(card, rows, width)
        _activate[grid](x, out, rows, x.stride(0), width, activation or "none", gated, **blocks)
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    source,
    by,
    out,
    count,
    STRIDE: tl.constexpr,
    BY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block(ROWS, COLUMNS)
    live = (rows < count) & (columns < WIDTH)
    x = tl.load(source + rows * STRIDE + columns, live, other=0.0).to(tl.float32)
    if ONE_COLUMN:
        gates = tl.load(by + rows * BY_STRIDE, rows < count, other=0.0)
    else:
        gates = tl.load(by + rows * BY_STRIDE + columns, live, other=0.0)
    tl.store(out + rows * WIDTH + columns, x * activated(gates.to(tl.float32), ACTIVATION), live)


def gate(card: Card, x: Tensor, by: Tensor, activation: Activation | None) -> Tensor:
    (rows, width), x, by = x.shape, dense_rows(x), dense_rows(by)
    out = x.new_empty(rows, width)
    if rows:
        grid, blocks = tiling(card, rows, width)
        shape = x.stride(0), by.stride(0), width, by.shape[1] == 1
        _gate[grid](x, by, out, rows, *shape, activation or "none", **blocks)
    return out


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x,
    cosines,
    sines,
    count,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    heads, pairs = block(ROWS, COLUMNS)  # the heads of all rows, end to end
    rows = heads // HEADS
    live = (rows < count) & (pairs < PAIRS)
    cos = tl.load(cosines + rows * PAIRS + pairs, live)
    sin = tl.load(sines + rows * PAIRS + pairs, live)
    channels = x + rows * STRIDE + heads % HEADS * HEAD + pairs
    first = tl.load(channels, live).to(tl.float32)
    second = tl.load(channels + PAIRS, live).to(tl.float32)
    tl.store(channels, first * cos - second * sin, live)
    tl.store(channels + PAIRS, second * cos + first * sin, live)


def rotate(card: Card, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    (rows, heads, head_dim), pairs = x.shape, cos.shape[-1]
    if cos.shape != (rows, pairs) or sin.shape != cos.shape or 2 * pairs > head_dim:
        raise ValueError(f"Angles of {tuple(cos.shape)} cannot rotate {tuple(x.shape)}.")
    if not rows * pairs:
        return
    dense, angles = dense_rows(x), (cos.contiguous(), sin.contiguous())
    grid, blocks = tiling(card, rows * heads, pairs)
    _rotate[grid](dense, *angles, rows, dense.stride(0), heads, head_dim, pairs, **blocks)
    if dense is not x:
        x.copy_(dense)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots"])
def _write_kv(
    cache,
    keys,
    values,
    slots,
    count,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block(ROWS, COLUMNS)
    slot = tl.load(slots + rows, rows < count, other=-1).to(tl.int64)
    live = (slot >= 0) & (columns < WIDTH)
    stored = cache + slot * (2 * WIDTH) + columns
    tl.store(stored, tl.load(keys + rows * KEY_STRIDE + columns, live), live)
    tl.store(stored + WIDTH, tl.load(values + rows * VALUE_STRIDE + columns, live), live)


def write_kv(card: Card, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    rows, heads, head_dim = keys.shape
    if cache.shape[3:] != (heads, head_dim) or values.shape != keys.shape or len(slots) != rows:
        raise ValueError(
            f"Keys of {tuple(keys.shape)}, values of {tuple(values.shape)} and {len(slots)} slots "
            f"do not fit a cache of {tuple(cache.shape)}."
        )
    if rows:
        keys, values, width = dense_rows(keys), dense_rows(values), heads * head_dim
        grid, blocks = tiling(card, rows, width)
        strides = keys.stride(0), values.stride(0)
        _write_kv[grid](cache, keys, values, slots.contiguous(), rows, *strides, width, **blocks)
