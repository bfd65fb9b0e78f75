# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""LoRA in Triton. The host reads nothing, and grids depend only on the batch's size.

A program takes a tile of adjacent rows, and visits in turn the slots that those rows use. So a
prefill costs one visit, and a tile with no adapter none. In a small batch, where each row may have
its own adapter, the slots are dealt out to several programs, called lanes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.launches import ALL_REGISTERS
from mmcore_kernels.cuda.rowwise import dense_rows, power_of_two
from mmcore_kernels.interface import LowRank

_SHORT_TILE, _TALL_TILE = 16, 64
_MOST_SHORT_ROWS = 256
_MOST_SPLITS = 16  # every program of the second kernel sums them


@triton.jit
def _tile(slots, ranks, count, SLOTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """The tile's rows, and their slots. SLOTS stands for none, or for another lane's."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    own = tl.load(slots + rows, rows < count, other=-1).to(tl.int32)
    mine = (own >= 0) & (own < SLOTS) & (own % tl.num_programs(2) == tl.program_id(2))
    mine &= tl.load(ranks + own, mine, other=0) > 0
    return rows, tl.where(mine, own, SLOTS)


@triton.jit(do_not_specialize=["count", "steps"], do_not_specialize_on_alignment=["slots", "ranks"])
def _shrink(
    source,
    down,
    ranks,
    slots,
    inner,
    count,
    steps,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """inner[split] = x @ down.T, over that split's `steps` blocks of inputs."""
    rows, own = _tile(slots, ranks, count, SLOTS, BLOCK_M)
    split = tl.program_id(1)
    inner += (split * count + rows[:, None]) * RANKS
    slot = tl.min(own, 0)
    while slot < SLOTS:
        live, rank = (own == slot)[:, None], tl.load(ranks + slot)
        for first in range(0, rank, BLOCK_R):
            places = first + tl.arange(0, BLOCK_R)
            weights = down + slot.to(tl.int64) * SLOT_STRIDE + places[:, None] * RANK_STRIDE
            sums = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for step in range(steps):
                inputs = (split * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
                x = tl.load(source + rows[:, None] * STRIDE + inputs, live & (inputs < INPUTS), 0.0)
                a = tl.load(weights + inputs, (places[:, None] < rank) & (inputs < INPUTS), 0.0)
                sums = tl.dot(x, tl.trans(a.to(x.dtype)), sums, input_precision="ieee")
            tl.store(inner + places[None, :], sums, live)
        slot = tl.min(tl.where(own > slot, own, SLOTS), 0)


@triton.jit(
    do_not_specialize=["count", "splits"],
    do_not_specialize_on_alignment=["slots", "ranks", "scales"],
)
def _expand(
    total,
    up,
    scales,
    ranks,
    slots,
    inner,
    count,
    splits,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """total += scale * inner.sum(0) @ up"""
    rows, own = _tile(slots, ranks, count, SLOTS, BLOCK_M)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    slot = tl.min(own, 0)
    while slot < SLOTS:
        live, rank = (own == slot)[:, None], tl.load(ranks + slot)
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, rank, BLOCK_R):
            places = first + tl.arange(0, BLOCK_R)
            weights = up + slot.to(tl.int64) * SLOT_STRIDE + places[:, None] * RANK_STRIDE + outputs
            b = tl.load(weights, (places[:, None] < rank) & (outputs < OUTPUTS), 0.0)
            shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for split in tl.range(splits, loop_unroll_factor=4):
                parts = inner + (split * count + rows[:, None]) * RANKS + places[None, :]
                shrunk += tl.load(parts, live, 0.0)
            shrunk *= tl.load(scales + slot)
            sums = tl.dot(shrunk, b.to(tl.float32), sums, input_precision=PRECISION)
        targets, inside = total + rows[:, None] * STRIDE + outputs, live & (outputs < OUTPUTS)
        tl.store(targets, tl.load(targets, inside) + sums, inside)
        slot = tl.min(tl.where(own > slot, own, SLOTS), 0)


def add(card: Card, total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> None:
    (rows, inputs), (count, most_ranks, outputs) = x.shape, weights.up.shape
    if not (rows and weights.up.numel() and inputs):
        return
    x = dense_rows(x if x.dtype == weights.down.dtype else x.float())
    down, up = (w if w.stride(2) == 1 else w.contiguous() for w in (weights.down, weights.up))
    dense, exact = dense_rows(total), x.dtype == torch.float32
    scales, ranks, slots = (t.contiguous() for t in (weights.scales, weights.ranks, slots))

    short = rows <= _MOST_SHORT_ROWS
    block_m = _SHORT_TILE if short or exact else _TALL_TILE
    block_r = 16 if exact else min(max(power_of_two(most_ranks), 16), 32)
    block_k, block_n = (
        (512, 512) if card.interpreted else (32, 64) if exact else (128 if short else 64, 128)
    )
    tiles, lanes = -(-rows // block_m), min(count, rows, _SHORT_TILE) if short else 1
    # A rank is too few outputs to fill the card, so the inputs are split.
    blocks = -(-inputs // block_k)
    steps = -(-blocks // min(-(-2 * card.sm_count // tiles), _MOST_SPLITS))
    splits, padded_ranks = -(-blocks // steps), -(-most_ranks // block_r) * block_r
    inner = x.new_empty((splits, rows, padded_ranks), dtype=torch.float32)
    shared = count, padded_ranks, block_m, block_r
    _shrink[tiles, splits, lanes](
        *(x, down, ranks, slots, inner, rows, steps, x.stride(0), *down.stride()[:2], inputs),
        *(*shared, block_k),
        num_stages=3,
        maxnreg=ALL_REGISTERS,
        enable_fp_fusion=True,
    )
    # TF32 holds 16-bit weights exactly, and unlike float16 it cannot overflow.
    _expand[tiles, -(-outputs // block_n), lanes](
        *(dense, up, scales, ranks, slots, inner, rows, splits, dense.stride(0), *up.stride()[:2]),
        *(outputs, "ieee" if exact else "tf32", *shared, block_n),
        num_stages=1,
        enable_fp_fusion=True,
        num_warps=8 if block_m == _TALL_TILE else 4,
        maxnreg=ALL_REGISTERS,
    )
    if dense is not total:
        total.copy_(dense)
