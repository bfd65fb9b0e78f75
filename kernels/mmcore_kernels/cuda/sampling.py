# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Samples a whole batch in four Triton kernels, whatever each row's settings are.

A token is drawn as on a CPU: the largest weight over exponential noise, first among groups of
tokens and then inside the winning group. Settings are read at run time, so nothing compiles twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels import sampling
from mmcore_kernels.capture_safety import upload
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.sampling_noise import noise_at, numpy_noise
from mmcore_kernels.cuda.sampling_threshold import smallest_kept, weights_of
from mmcore_kernels.sampling import GROUP, Column, SamplingBatch

_COLUMNS = tl.constexpr(len(Column))
_TEMPERATURE = tl.constexpr(Column.TEMPERATURE.value)
_MIN_P = tl.constexpr(Column.MIN_P.value)
_TOP_P = tl.constexpr(Column.TOP_P.value)
_TOP_K = tl.constexpr(Column.TOP_K.value)
_REPETITION = tl.constexpr(Column.REPETITION.value)
_FREQUENCY = tl.constexpr(Column.FREQUENCY.value)
_PRESENCE = tl.constexpr(Column.PRESENCE.value)
_BIASED = tl.constexpr(Column.BIASED.value)
_COUNTS = tl.constexpr(Column.COUNTS.value)
_IN_FLIGHT = tl.constexpr(Column.IN_FLIGHT.value)
_PERMITTED = tl.constexpr(Column.PERMITTED.value)
_GRAMMAR = tl.constexpr(Column.GRAMMAR.value)
_GROUP, _PER_USE = tl.constexpr(GROUP), tl.constexpr(sampling.PER_USE)
_LARGEST, _FLOAT_MAX = tl.constexpr(sampling.LARGEST), tl.constexpr(3.4e38)

_TILE_GROUPS = 8  # for one block, so that even a lone row is spread over the card
_LANES = 4096  # of the block that searches a row; fewer would leave it waiting for memory
_UNFUSED = {"enable_fp_fusion": False}  # so that every kernel rounds as the others and a CPU do


@triton.jit
def _real(own, column):
    return tl.load(own + column).to(tl.float32, bitcast=True)


@triton.jit
def _summary(summaries, row, GROUPS: tl.constexpr):
    """Each group's top logit before and after adjusting, its weight; the row's peak, threshold."""
    tops = summaries + row * (3 * GROUPS + 2)
    return tops, tops + GROUPS, tops + 2 * GROUPS, tops + 3 * GROUPS, tops + 3 * GROUPS + 1


@triton.jit
def _tile(TILE: tl.constexpr):
    groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
    return groups, groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]


@triton.jit
def _in_mask(masks, number, WIDTH: tl.constexpr, TILE: tl.constexpr):
    mask = masks + number.to(tl.int64) * ((WIDTH + 7) // 8)
    places = tl.program_id(1) * (TILE * _GROUP // 8) + tl.arange(0, TILE * _GROUP // 8)
    packed = tl.load(mask + places, places * 8 < WIDTH, other=0).to(tl.int32)
    return tl.reshape(packed[:, None] >> tl.arange(0, 8)[None, :] & 1, [TILE, _GROUP]) != 0


@triton.jit
def _penalised(x, own, counts, in_flight, tokens, WIDTH: tl.constexpr):
    count = tl.load(counts + tokens, tokens < WIDTH, other=0)
    place = tl.load(own + _IN_FLIGHT)
    last = tl.load(in_flight + place, place >= 0, other=-1).to(tl.int32)
    count += tl.where(tokens == last, _PER_USE, 0)
    repetition = _real(own, _REPETITION) + tl.zeros_like(x)
    x = tl.where(count > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
    uses = (count // _PER_USE).to(tl.float32)
    return x - (_real(own, _FREQUENCY) * uses + _real(own, _PRESENCE) * tl.minimum(uses, 1.0))


@triton.jit
def _adjust(
    logits,
    stride,
    settings,
    counts,
    in_flight,
    masks,
    adjusted,
    summaries,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
):
    """`adjusted` holds the biases at first. It is left padded to whole groups, with no NaN."""
    row = tl.program_id(0).to(tl.int64)
    own, out = settings + row * _COLUMNS, adjusted + row * (GROUPS * _GROUP)
    groups, tokens = _tile(TILE)
    tops, maxima, _, _, _ = _summary(summaries, row, GROUPS)
    x = tl.load(logits + row * stride + tokens, tokens < WIDTH, other=-float("inf"))
    x = tl.where(x == x, x, float("inf"))  # a maximum would pass over a NaN, and hide the fault
    tl.store(tops + groups, tl.max(x, 1), groups < GROUPS)
    biased, slot = tl.load(own + _BIASED) != 0, tl.load(own + _COUNTS)
    permitted, grammar = tl.load(own + _PERMITTED), tl.load(own + _GRAMMAR)
    if biased:
        x += tl.load(out + tokens, tokens < WIDTH, other=0.0)
    if slot >= 0:
        x = _penalised(x, own, counts + slot.to(tl.int64) * WIDTH, in_flight, tokens, WIDTH)
    if biased | (slot >= 0) | (permitted >= 0):
        x = tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)
    if permitted >= 0:
        x = tl.where(_in_mask(masks, permitted, WIDTH, TILE), x, -float("inf"))
    if grammar >= 0:
        allowed = _in_mask(masks, grammar, WIDTH, TILE)
        x = tl.where(allowed, tl.maximum(x, -_LARGEST), -float("inf"))
    x = tl.where(tokens < WIDTH, tl.minimum(x, _FLOAT_MAX), -float("inf"))
    tl.store(out + tokens, x, tokens < GROUPS * _GROUP)
    tl.store(maxima + groups, tl.max(x, 1), groups < GROUPS)


@triton.jit
def _find_threshold(
    settings,
    adjusted,
    lists,
    summaries,
    GROUPS: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    own, groups = settings + row * _COLUMNS, tl.arange(0, ALL_GROUPS)
    _, maxima, _, peak_at, threshold_at = _summary(summaries, row, GROUPS)
    best = tl.load(maxima + groups, groups < GROUPS, other=-float("inf"))
    peak = tl.maximum(tl.max(best), -_FLOAT_MAX)  # finite, so that no weight is NaN
    threshold, top_k, top_p = _real(own, _MIN_P), tl.load(own + _TOP_K), _real(own, _TOP_P)
    if (top_k > 0) | (top_p < 1.0):
        threshold = smallest_kept(
            adjusted + row * (GROUPS * _GROUP),
            lists + row * ((GROUPS * _GROUP + LANES - 1) // LANES * LANES),
            best,
            peak,
            _real(own, _TEMPERATURE),
            threshold,
            top_k,
            top_p,
            GROUPS * _GROUP,
            LANES,
        )
    tl.store(peak_at, peak)
    tl.store(threshold_at, threshold)


@triton.jit
def _weigh_groups(settings, adjusted, summaries, GROUPS: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    temperature = _real(settings + row * _COLUMNS, _TEMPERATURE)
    if temperature > 0:
        groups, tokens = _tile(TILE)
        _, maxima, sums, peak_at, threshold_at = _summary(summaries, row, GROUPS)
        peak, threshold = tl.load(peak_at), tl.load(threshold_at)
        best = tl.load(maxima + groups, groups < GROUPS, other=-float("inf"))
        # Most groups keep nothing, and are not read.
        keeps = (groups < GROUPS) & (weights_of(best, peak, temperature) >= threshold)
        x = tl.load(adjusted + row * (GROUPS * _GROUP) + tokens, keeps[:, None], -float("inf"))
        weights = weights_of(x, peak, temperature)
        kept = tl.where(weights >= threshold, weights, 0.0)
        tl.store(sums + groups, tl.sum(kept, 1), groups < GROUPS)


@triton.jit
def _choose(
    settings,
    adjusted,
    summaries,
    seeded,
    chosen,
    top_logits,
    GROUPS: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
):
    """Ties go to the first, so even a row with no possible token gets one of the vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    own, logits = settings + row * _COLUMNS, adjusted + row * (GROUPS * _GROUP)
    groups, places = tl.arange(0, ALL_GROUPS), tl.arange(0, _GROUP)
    inside, temperature = groups < GROUPS, _real(own, _TEMPERATURE)
    tops, maxima, sums, peak_at, threshold_at = _summary(summaries, row, GROUPS)
    if temperature > 0:
        noise = seeded + row * (GROUPS + _GROUP)
        mass = tl.load(sums + groups, inside, other=0.0)
        first = tl.argmax(mass / noise_at(own, noise, groups, inside), 0) * _GROUP
        weights = weights_of(tl.load(logits + first + places), tl.load(peak_at), temperature)
        kept = tl.where(weights >= tl.load(threshold_at), weights, 0.0)
        token = first + tl.argmax(kept / noise_at(own, noise, GROUPS + places, places >= 0), 0)
    else:
        first = tl.argmax(tl.load(maxima + groups, inside, other=-float("inf")), 0) * _GROUP
        token = first + tl.argmax(tl.load(logits + first + places), 0)
    tl.store(chosen + row, token.to(tl.int64))
    tl.store(top_logits + row, tl.max(tl.load(tops + groups, inside, other=-float("inf"))))


def sample(card: Card, logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
    """Each row's token, and its top logit, which is infinite if the row has a NaN."""
    if logits.stride(1) != 1 or logits.dtype != torch.float32:
        logits = logits.float().contiguous()
    (rows, width), device, host = logits.shape, logits.device, batch.settings
    groups = sampling.group_count(width)
    all_groups = triton.next_power_of_2(groups)
    tile = min(all_groups, 512) if card.interpreted else _TILE_GROUPS
    tiles, settings = (rows, -(-groups // tile)), upload(host, device)
    adjusted = logits.new_empty((rows, groups * GROUP))
    summaries = logits.new_empty((rows, 3 * groups + 2))
    if batch.biases:
        batch.biases.add_to(adjusted.zero_())
    # A table that no row names is never read, but a stand-in of its type saves a compilation.
    _adjust[tiles](
        logits,
        logits.stride(0),
        settings,
        settings if batch.counts is None else batch.counts,
        settings.view(torch.int64) if batch.in_flight is None else batch.in_flight,
        settings.view(torch.uint8) if batch.masks is None else upload(batch.masks, device),
        adjusted,
        summaries,
        width,
        groups,
        tile,
        num_warps=8,
        **_UNFUSED,
    )
    seeded = lists = adjusted
    if sampling.are_drawn(host).any():
        if sampling.are_filtered(host).any():
            lists = logits.new_empty((rows, -(-groups * GROUP // _LANES) * _LANES))
        _find_threshold[(rows,)](
            settings,
            adjusted,
            lists,
            summaries,
            groups,
            all_groups,
            _LANES,
            num_warps=16,
            **_UNFUSED,
        )
        _weigh_groups[tiles](settings, adjusted, summaries, groups, tile, **_UNFUSED)
        if host[:, Column.SEEDED].any():
            seeded = numpy_noise(settings, groups + GROUP)
    tokens, top_logits = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    _choose[(rows,)](
        settings, adjusted, summaries, seeded, tokens, top_logits, groups, all_groups, **_UNFUSED
    )
    return tokens, top_logits
