# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Mixtures of experts in Triton. The host reads nothing, and grids depend only on the batch's size.

A row and one of its experts make a pair. Pairs are sorted by expert and cut into tiles, and a
program multiplies one tile by some of its expert's outputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.cuda import quantised_experts
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.expert_tiles import find_tile, most_tiles, sort_pairs, tile_for
from mmcore_kernels.cuda.launches import launch_for
from mmcore_kernels.cuda.rowwise import activated, block, dense_rows, power_of_two, tiling
from mmcore_kernels.interface import Activation, ExpertMatrices, Routing
from mmcore_kernels.packed import QuantisedMatrix


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["source"])
def _route(
    source,
    scales,
    ids,
    shares,
    count,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, experts = block(ROWS, COLUMNS)
    logits = tl.load(source + rows * STRIDE + experts, (rows < count) & (experts < EXPERTS), 0.0)
    logits = tl.where((experts < EXPERTS) & (logits == logits), logits, float("-inf"))
    logits = logits.to(tl.float32)
    top = tl.max(logits, 1)[:, None]
    free = tl.broadcast_to(experts < EXPERTS, (ROWS, COLUMNS))
    places = tl.arange(0, BLOCK_K)[None, :]
    chosen = tl.zeros((ROWS, BLOCK_K), tl.int32)
    weights = tl.zeros((ROWS, BLOCK_K), tl.float32)
    for place in range(TOP_K):
        best = tl.max(tl.where(free, logits, float("-inf")), 1)[:, None]
        expert = tl.min(tl.where(free & (logits == best), experts, COLUMNS), 1)[:, None]
        free &= experts != expert
        chosen = tl.where(places == place, expert, chosen)
        weights = tl.where(places == place, tl.exp(best - top), weights)
    if RENORMALISE:
        weights /= tl.sum(weights, 1)[:, None]
    else:
        weights /= tl.sum(tl.exp(logits - top), 1)[:, None]
    if scales is not None:
        weights *= tl.load(scales + chosen)
    live = (rows < count) & (places < TOP_K)
    tl.store(ids + rows * TOP_K + places, chosen, live)
    tl.store(shares + rows * TOP_K + places, weights, live)


def route(
    card: Card, logits: Tensor, top_k: int, renormalise: bool, scales: Tensor | None
) -> Routing:
    (rows, count), logits = logits.shape, dense_rows(logits)
    if scales is not None and scales.shape != (count,):
        raise ValueError(f"Scales of {tuple(scales.shape)} do not fit {count} experts.")
    ids = logits.new_empty((rows, top_k), dtype=torch.int32)
    shares = logits.new_empty((rows, top_k), dtype=torch.float32)
    if rows:
        grid, blocks = tiling(card, rows, count, whole_rows=True)
        scales = None if scales is None else scales.contiguous()
        sizes = logits.stride(0), count, top_k, power_of_two(top_k)
        _route[grid](logits, scales, ids, shares, rows, *sizes, renormalise, **blocks)
    return Routing(ids, shares)


@triton.jit
def _multiply_pairs(
    source,
    values,
    order,
    sizes,
    out,
    STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # of `source`
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A tile's programs are adjacent, so that they find its rows in the L2 cache.
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // COLUMN_BLOCKS
    expert, pairs, live = find_tile(order, sizes, tile, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    rows = source + (pairs // PAIRS_PER_ROW)[:, None] * STRIDE
    outputs = tl.program_id(0) % COLUMN_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)

    values += expert.to(tl.int64) * ((2 * OUTPUTS if GATED else OUTPUTS) * INPUTS)
    weight_rows = values + outputs[:, None] * INPUTS
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    ups = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(rows + inputs, live[:, None] & (inputs < INPUTS), other=0.0)
        stored = (outputs[:, None] < OUTPUTS) & (inputs < INPUTS)
        weights = tl.load(weight_rows + inputs, stored, other=0.0)
        sums = tl.dot(x, tl.trans(weights), sums, input_precision="ieee")
        if GATED:
            weights = tl.load(weight_rows + OUTPUTS * INPUTS + inputs, stored, other=0.0)
            ups = tl.dot(x, tl.trans(weights), ups, input_precision="ieee")
    if GATED:
        sums = activated(sums, ACTIVATION) * ups
    inside = live[:, None] & (outputs[None, :] < OUTPUTS)
    tl.store(out + pairs[:, None] * OUTPUTS + outputs[None, :], sums, inside)


@triton.jit(do_not_specialize=["count"])
def _sum_pairs(
    results,
    shares,
    out,
    count,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block(ROWS, COLUMNS)
    live = (rows < count) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for place in tl.static_range(TOP_K):
        pairs = rows * TOP_K + place
        result = tl.load(results + pairs * WIDTH + columns, live, other=0.0).to(tl.float32)
        total += result * tl.load(shares + pairs, rows < count, other=0.0)
    if ADD:
        total += tl.load(out + rows * STRIDE + columns, live, other=0.0)
    tl.store(out + rows * STRIDE + columns, total, live)


def _product(
    card: Card,
    x: Tensor,
    layer: ExpertMatrices,
    activation: Activation | None,
    ids: Tensor,
    order: Tensor,
    sizes: Tensor,
) -> Tensor:
    """A row for each pair. x has one for each pair too, or else one for each row of the batch."""
    [matrix], pairs, count = layer.matrices, len(order), layer.count
    stored_right = isinstance(matrix, QuantisedMatrix) or matrix.data.dtype == x.dtype
    if (x.shape[1], len(sizes)) != (matrix.inputs, count) or not stored_right:
        raise ValueError(
            f"These are not {len(sizes)} experts packed for {x.shape[1]} inputs of {x.dtype}."
        )
    if isinstance(matrix, QuantisedMatrix):
        return quantised_experts.product(card, x, matrix, activation, ids, order, sizes)
    case = "float32/experts" if x.itemsize == 4 else f"experts/{tile_for(pairs, count)}"
    launch = launch_for(card, case)
    # When gated, half of a program's rows of weights are gates.
    block_m, block_n, block_k = launch.rows, launch.columns // (1 + matrix.gated), launch.depth
    if card.interpreted:
        block_n = block_k = 256
    tiles = most_tiles(pairs, count, block_m)
    out = x.new_empty(pairs, matrix.outputs)
    _multiply_pairs[(tiles * -(-matrix.outputs // block_n),)](
        *(x, matrix.data, order, sizes, out, x.stride(0), pairs // len(x)),
        *(count, power_of_two(count), matrix.inputs, matrix.outputs),
        *(matrix.gated, activation or "none", block_m, block_n, block_k),
        **launch.options,
    )
    return out


def mix(
    card: Card,
    x: Tensor,
    routing: Routing,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Activation | None,
    add_to: Tensor | None,
) -> Tensor:
    rows, width, top_k = len(x), down.matrices[0].outputs, routing.ids.shape[1]
    out = x.new_empty((rows, width), dtype=torch.float32) if add_to is None else dense_rows(add_to)
    if out.shape != (rows, width) or not routing.ids.shape == routing.shares.shape == (rows, top_k):
        raise ValueError(
            f"Cannot route {rows} rows by {tuple(routing.ids.shape)} into {tuple(out.shape)}."
        )
    if rows:
        ids = routing.ids.contiguous()
        order, sizes = sort_pairs(ids, gate_up.count)
        hidden = _product(card, dense_rows(x), gate_up, activation, ids, order, sizes)
        results = _product(card, hidden, down, None, ids, order, sizes)
        grid, blocks = tiling(card, rows, width)
        shape = out.stride(0), width, top_k, add_to is not None
        _sum_pairs[grid](results, routing.shares.contiguous(), out, rows, *shape, **blocks)
    return out if add_to is None or out is add_to else add_to.copy_(out)
