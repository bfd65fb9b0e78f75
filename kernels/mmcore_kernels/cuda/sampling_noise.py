# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The exponential noise of a draw, made on the device from a seed and a token's index.

A row without a user's seed takes it from a hash. A row with one must get the numbers of
`seeded_noise`, so a kernel works out what NumPy would: its seed sequence, its PCG64 generator and
its ziggurat method.
"""

import math
from functools import cache
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels import sampling
from mmcore_kernels.capture_safety import upload
from mmcore_kernels.sampling import Column

_COLUMNS = tl.constexpr(len(Column))
_SEED_LOW, _SEED_HIGH = tl.constexpr(Column.SEED_LOW.value), tl.constexpr(Column.SEED_HIGH.value)
_SEEDED, _INDEX = tl.constexpr(Column.SEEDED.value), tl.constexpr(Column.INDEX.value)
_STEP, _LEAST = tl.constexpr(sampling.HASH_STEP), tl.constexpr(sampling.LEAST_NOISE)
_FIRST, _SECOND = tl.constexpr(sampling.HASH_FIRST), tl.constexpr(sampling.HASH_SECOND)

_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_POOL_HASHES, _STATE_HASHES = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)  # start, factor
_LAYERS = tl.constexpr(256)
_TAIL = tl.constexpr(7.69711747013104972)  # where the ziggurat's lowest layer ends


@triton.jit
def _unsigned(pointer):
    return tl.load(pointer).to(tl.uint32, bitcast=True)


@triton.jit
def _hash(x):
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    return x ^ (x >> 31)


@triton.jit
def noise_at(own, seeded, places, inside):
    """`own` is a row's settings, and `seeded` its row of what `numpy_noise` returned."""
    low, high = _unsigned(own + _SEED_LOW).to(tl.uint64), _unsigned(own + _SEED_HIGH).to(tl.uint64)
    key = _hash(_hash(high << 32 | low) + (tl.load(own + _INDEX) + 1).to(tl.uint64) * _STEP)
    bits = (_hash(key + (places + 1).to(tl.uint64) * _STEP) >> 41).to(tl.int32)
    noise = -tl.log((bits.to(tl.float32) + 0.5) * (1.0 / 8388608))
    if tl.load(own + _SEEDED) != 0:
        noise = tl.load(seeded + places, inside, other=1.0)
    return noise


@triton.jit
def _stir(value, hashes):
    value = (value ^ _unsigned(hashes)) * _unsigned(hashes + 1)
    return value ^ (value >> 16)


@triton.jit
def _pick(values, chosen):
    return tl.sum(tl.where(chosen, values, tl.zeros_like(values)))


@triton.jit
def _seed_sequence(own, hashes):
    """The four 64-bit words of SeedSequence([seed, index]). The lanes hold its pool twice."""
    lanes = tl.arange(0, 8)
    place = lanes % 4
    # A seed takes one word, or two if it needs them.
    words = tl.where(tl.load(own + _SEED_HIGH) != 0, 2, 1)
    column = tl.where(place < words, _SEED_LOW + place, _INDEX)
    pool = tl.load(own + column, place <= words, other=0).to(tl.uint32, bitcast=True)
    pool = _stir(pool, hashes + place)
    for source in tl.static_range(4):
        turn = 4 + 3 * source + place - (place > source).to(tl.int32)
        mixed = pool * 0xCA01F9DD - _stir(_pick(pool, lanes == source), hashes + turn) * 0x4973F715
        pool = tl.where(place == source, pool, mixed ^ (mixed >> 16))
    halves = _stir(pool, hashes + 18 + lanes).to(tl.uint64) << (lanes % 2 * 32).to(tl.uint64)
    word = lanes // 2
    first, second = _pick(halves, word == 0), _pick(halves, word == 1)
    return first, second, _pick(halves, word == 2), _pick(halves, word == 3)


@triton.jit
def _times(factors, high, low):
    """128-bit products, as their two halves. A factor is stored high half first."""
    factor_high = tl.load(factors).to(tl.uint64, bitcast=True)
    factor_low = tl.load(factors + 1).to(tl.uint64, bitcast=True)
    carried = tl.umulhi(factor_low, tl.zeros_like(factor_low) + low)
    return carried + factor_low * high + factor_high * low, factor_low * low


@triton.jit
def _pcg64(own, hashes, jumps, places):
    """Those outputs of the generator. Each state is a multiple of the seed and of the increment."""
    seed_high, seed_low, stream_high, stream_low = _seed_sequence(own, hashes)
    step_high, step_low = stream_high << 1 | stream_low >> 63, stream_low << 1 | 1
    high, low = _times(jumps + 4 * places, seed_high, seed_low)
    added_high, added_low = _times(jumps + 4 * places + 2, step_high, step_low)
    low += added_low
    high += added_high + (low < added_low).to(tl.uint64)
    folded, turn = high ^ low, high >> 58
    return folded >> turn | folded << ((turn ^ 63) + 1 & 63)


@triton.jit
def _layer_and_offset(word):
    return word >> 1 & 255, word >> 9 & 0x7FFFFF


@triton.jit
def _numpy_noise(
    settings, hashes, jumps, ziggurat, words, out, COUNT: tl.constexpr, WORDS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    own = settings + row * _COLUMNS
    if tl.load(own + _SEEDED) != 0:
        stream = words + row * WORDS
        pairs = tl.arange(0, WORDS // 2)
        outputs = _pcg64(own, hashes, jumps, pairs)
        tl.store(stream + 2 * pairs, outputs.to(tl.int32))
        tl.store(stream + 2 * pairs + 1, (outputs >> 32).to(tl.int32))
        tl.debug_barrier()

        # A try at a layer's edge takes the next word too. So a word begins a try only if an even
        # number of such words comes right before it.
        places = tl.arange(0, WORDS)
        edges, going = tl.zeros([WORDS], tl.int32), places > 0
        while tl.max(going.to(tl.int32)) > 0:
            before = tl.load(stream + places - 1 - edges, going, other=0)
            its_layer, its_offset = _layer_and_offset(before)
            going &= its_offset.to(tl.float32) >= tl.load(ziggurat + its_layer)
            edges += going.to(tl.int32)
            going &= places > edges

        layer, offset = _layer_and_offset(tl.load(stream + places))
        following = tl.load(stream + places + 1, places + 1 < WORDS, other=0)
        uniform = (following >> 8 & 0xFFFFFF).to(tl.float32) * (1.0 / 16777216)
        x = offset.to(tl.float32) * tl.load(ziggurat + _LAYERS + layer)
        is_inside = offset.to(tl.float32) < tl.load(ziggurat + layer)
        height = tl.load(ziggurat + 2 * _LAYERS + layer)
        rise = tl.load(ziggurat + 2 * _LAYERS + layer - 1) - height
        # One wrong verdict would shift all the later numbers, so this is rounded as on a CPU.
        is_under = rise * uniform + height < tl.exp(-x.to(tl.float64)).to(tl.float32)
        x = tl.where(is_inside | (layer > 0), x, _TAIL - tl.log(1.0 - uniform))
        accepted = (edges % 2 == 0) & (is_inside | is_under | (layer == 0))
        number = tl.cumsum(accepted.to(tl.int32), 0) - 1
        tl.store(out + row * COUNT + number, tl.maximum(x, _LEAST), accepted & (number < COUNT))


def _ziggurat() -> list[list[float]]:
    """For each layer: the offsets that are surely under the curve, their scale, and its height."""
    tail, steps = _TAIL.value, 2**23
    area, ends = (tail + 1) * math.exp(-tail), [tail]
    while len(ends) < _LAYERS.value - 1:
        ends.insert(0, -math.log(area / ends[0] + math.exp(-ends[0])))
    widths, sure = [tail + 1, *ends], [tail, 0.0, *ends[:-1]]
    table = [
        [round(steps * own / width) for own, width in zip(sure, widths, strict=True)],
        [width / steps for width in widths],
        [1.0, *(math.exp(-end) for end in ends)],
    ]
    return [[float(f"{value:.8e}") for value in row] for row in table]  # NumPy's have nine digits


@cache
def _tables(device: torch.device, words: int) -> tuple[Tensor, Tensor, Tensor]:
    hashes = [
        start * factor**turn % 2**32
        for (start, factor), turns in ((_POOL_HASHES, 18), (_STATE_HASHES, 9))
        for turn in range(turns)
    ]
    powers = [pow(_PCG_MULTIPLIER, n, 2**128) for n in range(words // 2 + 2)]
    # Seeding takes one step after the seed is added, and an output takes one more.
    factors = [*zip(powers, accumulate(powers), strict=True)][2:]
    jumps = [divmod(factor % 2**128, 2**64) for pair in factors for factor in pair]
    return (
        upload(np.array(hashes, np.uint32).view(np.int32), device),
        upload(np.array(jumps, np.uint64).view(np.int64), device),
        upload(np.array(_ziggurat(), np.float32), device),
    )


def numpy_noise(settings: Tensor, count: int) -> Tensor:
    """`count` numbers for each row that is seeded. The other rows are left unwritten."""
    # A number takes 1.034 words on average, so this leaves more than fifteen deviations to spare.
    rows, words = len(settings), triton.next_power_of_2(count + count // 8 + 64)
    out = settings.new_empty((rows, count), dtype=torch.float32)
    tables, scratch = _tables(settings.device, words), settings.new_empty((rows, words))
    _numpy_noise[(rows,)](
        settings, *tables, scratch, out, count, words, num_warps=8, enable_fp_fusion=False
    )
    return out
