# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Sorts (row, expert) pairs by expert, and tells a program which tile of them is its own."""

import triton
import triton.language as tl
from torch import Tensor

_SORTED_AT_ONCE = 1024
_SHORT_TILE = 16


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(ids, order, sizes, pairs, BLOCK: tl.constexpr):
    """Each program lists one expert's pairs, after those of the experts before it."""
    expert = tl.program_id(0)
    first = 0
    for start in range(0, pairs, BLOCK):
        own = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(ids + own, own < pairs, other=expert) < expert).to(tl.int32))
    size = 0
    for start in range(0, pairs, BLOCK):
        own = start + tl.arange(0, BLOCK)
        mine = (tl.load(ids + own, own < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + first + size + tl.cumsum(mine, 0) - 1, own, mine != 0)
        size += tl.sum(mine)
    tl.store(sizes + expert, size)


def sort_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs in order of their contiguous `ids`, and how many each expert has."""
    order, sizes = ids.new_empty(ids.numel()), ids.new_empty(experts)
    _sort_pairs[(experts,)](ids, order, sizes, len(order), _SORTED_AT_ONCE, enable_fp_fusion=True)
    return order, sizes


def tile_for(pairs: int, experts: int) -> str:
    return "tall" if pairs > experts * _SHORT_TILE else "short"


def most_tiles(pairs: int, experts: int, tile: int) -> int:
    return min(pairs, pairs // tile + experts)


@triton.jit
def find_tile(
    order, sizes, tile, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
):
    """The tile's expert, its pairs, and which of those exist. A spare tile has no real expert."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    counts = tl.load(sizes + experts, experts < EXPERTS, other=0)
    tiles = (counts + (BLOCK_M - 1)) // BLOCK_M
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    own = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = own < tl.load(sizes + expert, expert < EXPERTS, other=0)
    pairs = tl.load(order + tl.sum(tl.where(earlier, counts, 0)) + own, live, other=0)
    return expert, pairs.to(tl.int64), live
