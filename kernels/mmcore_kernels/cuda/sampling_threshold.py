# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Finds the smallest weight that min-p, top-k and top-p keep in a row, without sorting it.

A weight is between 0 and 1, and so is ordered as its bits are. One pass lists the weights that
could be kept. A search over the bits then quarters their range with each pass over that list.

Each lane keeps a list of its own, in one column of a table. That needs no atomics, so the sums are
the same in every run and in any batch.
"""

import triton
import triton.language as tl

_ABOVE_ONE = tl.constexpr(0x3F800001)  # as bits
_TINY = tl.constexpr(1e-37)  # a smaller weight is never drawn


@triton.jit
def weights_of(logits, peak, temperature):
    """The same instructions in every kernel, so that a weight equals a threshold made from it."""
    return tl.exp((logits - peak) / temperature)


@triton.jit
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _real(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _lanes(LANES: tl.constexpr):
    """Wide loads would lay the lanes out unlike the scattered stores, at a shuffle for each."""
    return tl.max_contiguous(tl.arange(0, LANES), 1)


@triton.jit
def _below_kth(weights, k):
    """A little under the k-th largest, or 0 if there are fewer."""
    found = tl.zeros([], tl.int32)
    for turn in range(13):
        tried = found + (0x20000000 >> turn)
        found = tl.where(tl.sum((_bits(weights) >= tried).to(tl.int32)) >= k, tried, found)
    return _real(found)


@triton.jit
def _list(logits, lists, peak, temperature, min_p, floor, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """Lists the weights from `floor` up. Returns each list's length, and all that min-p leaves."""
    lanes = _lanes(LANES)
    lengths, mass = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.float32)
    for start in range(0, WIDTH, LANES):
        x = tl.load(logits + start + lanes, start + lanes < WIDTH, other=-float("inf"))
        weights = weights_of(x, peak, temperature)
        mass += tl.where(weights >= min_p, weights, 0.0)
        tl.store(lists + lengths * LANES + lanes, weights, weights >= floor)
        lengths += (weights >= floor).to(tl.int32)
    tl.debug_barrier()
    return lengths, tl.sum(mass)


@triton.jit
def _search(lists, lengths, floor, wanted, BY_MASS: tl.constexpr, LANES: tl.constexpr):
    """The largest threshold that keeps the wanted count or mass, or else `floor`.

    By mass it also drops from the lists what has left the range, so that each pass is shorter.
    """
    lanes = _lanes(LANES)
    low, high = _bits(floor), tl.full([], _ABOVE_ONE, tl.int32)
    above = tl.zeros([], tl.float32)  # from `high` up, which is always less than is wanted
    while high - low > 1:
        quarter = (high - low + 3) // 4
        first, second, third = low + quarter, low + 2 * quarter, low + 3 * quarter
        from_first = tl.zeros([LANES], tl.float32)
        from_second = tl.zeros([LANES], tl.float32)
        from_third = tl.zeros([LANES], tl.float32)
        left = tl.zeros([LANES], tl.int32)
        depth, deepest = tl.zeros([], tl.int32), tl.max(lengths)
        while depth < deepest:
            weights = tl.load(lists + depth * LANES + lanes, depth < lengths, other=0.0)
            bits = _bits(weights)
            in_range = (bits >= low) & (bits < high)
            if BY_MASS:
                worth = tl.where(in_range, weights, 0.0)
                tl.store(lists + left * LANES + lanes, weights, in_range)
                left += in_range.to(tl.int32)
            else:
                worth = in_range.to(tl.float32)
            from_first += tl.where(bits >= first, worth, 0.0)
            from_second += tl.where(bits >= second, worth, 0.0)
            from_third += tl.where(bits >= third, worth, 0.0)
            depth += 1
        if BY_MASS:
            lengths = left
            tl.debug_barrier()
        at_first, at_second = above + tl.sum(from_first), above + tl.sum(from_second)
        at_third = above + tl.sum(from_third)
        if at_third >= wanted:
            low = third
        elif at_second >= wanted:
            low, high, above = second, tl.minimum(third, high), at_third
        elif at_first >= wanted:
            low, high, above = first, tl.minimum(second, high), at_second
        else:
            high, above = first, at_first
    return _real(low)


@triton.jit
def _mass_of_largest(lists, lengths, kth, k, LANES: tl.constexpr):
    """Of exactly k weights, although all that tie with the k-th are kept."""
    lanes = _lanes(LANES)
    mass, larger = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.int32)
    depth, deepest = tl.zeros([], tl.int32), tl.max(lengths)
    while depth < deepest:
        weights = tl.load(lists + depth * LANES + lanes, depth < lengths, other=0.0)
        mass += tl.where(weights > kth, weights, 0.0)
        larger += (weights > kth).to(tl.int32)
        depth += 1
    # With fewer than k in the lists, `kth` is only their floor.
    ties = tl.where(tl.sum(lengths) >= k, k - tl.sum(larger), 0)
    return tl.sum(mass) + ties.to(tl.float32) * kth


@triton.jit
def smallest_kept(
    logits,
    lists,
    maxima,
    peak,
    temperature,
    min_p,
    top_k,
    top_p,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
):
    """`maxima` are those of the row's groups, from which it knows a floor before any pass."""
    best = weights_of(maxima, peak, temperature)
    if top_k > 0:
        floor = _below_kth(best, top_k)
    else:  # all that is under this weighs less than what top-p leaves out
        floor = (1.0 - top_p) * tl.sum(tl.where(best >= min_p, best, 0.0)) * (0.999 / WIDTH)
    floor = tl.maximum(tl.maximum(floor, min_p), _TINY)
    lengths, mass = _list(logits, lists, peak, temperature, min_p, floor, WIDTH, LANES)
    if top_k > 0:
        floor = _search(lists, lengths, floor, top_k.to(tl.float32), False, LANES)
        mass = _mass_of_largest(lists, lengths, floor, top_k, LANES)
        tl.debug_barrier()
    if top_p < 1.0:
        floor = _search(lists, lengths, floor, tl.maximum(top_p * mass, _TINY), True, LANES)
    return floor
