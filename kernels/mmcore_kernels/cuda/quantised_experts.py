# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The experts' grouped product on a stack of `QuantisedMatrix`."""

import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.cuda import dequantise
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.dequantise import multiply
from mmcore_kernels.cuda.expert_tiles import find_tile, most_tiles, tile_for
from mmcore_kernels.cuda.launches import ALL_REGISTERS
from mmcore_kernels.cuda.quantised import blocks_for, in_stored_order
from mmcore_kernels.cuda.rowwise import activated, power_of_two
from mmcore_kernels.interface import Activation
from mmcore_kernels.packed import QuantisedMatrix


@triton.jit
def _multiply_quantised_pairs(
    source,
    order,
    sizes,
    out,
    STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # of `source`
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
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
    # When gated, half of a program's rows are gates, and the others their up rows.
    OUTPUTS: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    OWN: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + OWN - 1) // OWN
    tile, first = tl.program_id(0) // COLUMN_BLOCKS, tl.program_id(0) % COLUMN_BLOCKS * OWN
    expert, pairs, live = find_tile(order, sizes, tile, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    before = expert.to(tl.int64) * HEIGHT
    codes += before * BYTES
    scales += before * GROUPS
    if zeros is not None:
        zeros += before * GROUPS
    if table is not None:
        table += expert * 16
    if factors is not None:
        factors += before
    places = tl.arange(0, BLOCK_N)
    rows = first + places % OWN + places // OWN * OUTPUTS
    sums = multiply(
        source + pairs // PAIRS_PER_ROW * STRIDE,
        live,
        codes,
        scales,
        zeros,
        table,
        factors,
        rows,
        0,
        (BYTES + BLOCK_B - 1) // BLOCK_B,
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
    if GATED:
        gates, ups = tl.split(tl.permute(tl.reshape(sums, (2, OWN, BLOCK_M)), (1, 2, 0)))
        sums = activated(gates, ACTIVATION) * ups
    outputs = first + tl.arange(0, OWN)[:, None]
    tl.store(out + pairs[None, :] * OUTPUTS + outputs, sums, live[None, :] & (outputs < OUTPUTS))


def product(
    card: Card,
    x: Tensor,
    matrix: QuantisedMatrix,
    activation: Activation | None,
    ids: Tensor,
    order: Tensor,
    sizes: Tensor,
) -> Tensor:
    """A row for each pair. x has one for each pair too, or else one for each row of the batch."""
    x, pairs, count = in_stored_order(card, x, matrix, ids), len(order), len(sizes)
    blocks = blocks_for(card, x, matrix, tile_for(pairs, count))
    if card.generation == 100:  # its sums take no registers, so it has some to spare
        blocks["maxnreg"] = ALL_REGISTERS
    column_blocks = -(-matrix.data.shape[1] // blocks["BLOCK_N"])
    out = x.new_empty(pairs, matrix.outputs)
    _multiply_quantised_pairs[(most_tiles(pairs, count, blocks["BLOCK_M"]) * column_blocks,)](
        *(x, order, sizes, out, x.stride(0), pairs // len(x), count, power_of_two(count)),
        *(x.shape[1], matrix.gated, activation or "none"),
        **dequantise.arguments(card, matrix),
        **blocks,
    )
    return out
