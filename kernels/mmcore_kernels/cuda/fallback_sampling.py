"""Samples a batch with torch's operations, for cards that Triton does not support."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.capture_safety import upload
from mmcore_kernels.sampling import (
    GROUP,
    HASH_FIRST,
    HASH_SECOND,
    HASH_STEP,
    LARGEST,
    NONE,
    PER_USE,
    Column,
    SamplingBatch,
    are_drawn,
    are_filtered,
    group_count,
    seeded_noise,
    unpacked,
)

ROWS_AT_ONCE = 64  # bounds the memory of a sort


class _Settings:
    """Some rows' settings, on the host to skip needless work, and as columns on the device."""

    def __init__(self, host: NDArray[np.int32], device: Tensor) -> None:
        self.host, self._ints, self._floats = host, device.long(), device.view(torch.float32)

    def names_any(self, column: Column) -> bool:
        return bool((self.host[:, column] != NONE).any())

    def whole(self, column: Column) -> Tensor:
        return self._ints[:, column : column + 1]

    def real(self, column: Column) -> Tensor:
        return self._floats[:, column : column + 1]

    def rows_of(self, table: Tensor, column: Column) -> Tensor:
        """Any row where the column names none."""
        return table.index_select(0, self.whole(column)[:, 0].clamp(min=0))


def sample(
    logits: Tensor, batch: SamplingBatch, rows_at_once: int = ROWS_AT_ONCE
) -> tuple[Tensor, Tensor]:
    """Each row's token, and its top logit."""
    top, settings = logits.amax(dim=1), upload(batch.settings, logits.device)
    masks = None if batch.masks is None else upload(batch.masks, logits.device)
    if batch.biases:
        logits = logits.clone(memory_format=torch.contiguous_format)
        batch.biases.add_to(logits)
    tokens = []
    for start in range(0, len(logits), rows_at_once):
        rows = slice(start, start + rows_at_once)
        own = _Settings(batch.settings[rows], settings[rows])
        tokens.append(_choose(_adjusted(logits[rows], own, batch, masks), own))
    return torch.cat(tokens), top


def _adjusted(logits: Tensor, own: _Settings, batch: SamplingBatch, masks: Tensor | None) -> Tensor:
    width, penalises = logits.shape[1], own.names_any(Column.COUNTS)
    if penalises:
        logits = _penalised(logits, own, batch)
    if penalises or batch.biases or own.names_any(Column.PERMITTED):
        adjusted = (own.whole(Column.COUNTS) != NONE) | (own.whole(Column.PERMITTED) != NONE)
        adjusted |= own.whole(Column.BIASED) != 0
        logits = torch.where(adjusted, logits.clamp(-LARGEST, LARGEST), logits)
    if masks is not None and own.names_any(Column.PERMITTED):
        barred = unpacked(own.rows_of(masks, Column.PERMITTED), width) == 0
        logits = logits.masked_fill(barred & (own.whole(Column.PERMITTED) != NONE), -torch.inf)
    if masks is not None and own.names_any(Column.GRAMMAR):
        barred = unpacked(own.rows_of(masks, Column.GRAMMAR), width) == 0
        masked = logits.clamp(min=-LARGEST).masked_fill_(barred, -torch.inf)
        logits = torch.where(own.whole(Column.GRAMMAR) != NONE, masked, logits)
    return logits


def _penalised(logits: Tensor, own: _Settings, batch: SamplingBatch) -> Tensor:
    """A row without counts has penalties that change nothing."""
    assert batch.counts is not None
    counts = own.rows_of(batch.counts, Column.COUNTS)
    if batch.in_flight is not None:
        uses = (own.whole(Column.IN_FLIGHT) != NONE).int() * PER_USE
        counts.scatter_add_(1, own.rows_of(batch.in_flight, Column.IN_FLIGHT)[:, None], uses)
    repetition = own.real(Column.REPETITION)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(counts > 0, repeated, logits)
    if own.host[:, [Column.FREQUENCY, Column.PRESENCE]].any():
        uses = counts // PER_USE
        logits -= own.real(Column.FREQUENCY) * uses + own.real(Column.PRESENCE) * uses.clamp(max=1)
    return logits


def _choose(logits: Tensor, own: _Settings) -> Tensor:
    drawn, (rows, width) = are_drawn(own.host), logits.shape
    if not drawn.any():
        return logits.argmax(dim=1)
    temperature, count = own.real(Column.TEMPERATURE), group_count(width)
    weights = (logits - logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
    if own.host[:, Column.MIN_P].any():
        weights.masked_fill_(weights < own.real(Column.MIN_P), 0)
    if are_filtered(own.host).any():
        weights.masked_fill_(weights < _smallest_kept(weights, own), 0)
    groups = functional.pad(weights, (0, -width % GROUP)).view(rows, count, GROUP)
    noise = _noise(own, count + GROUP, logits.device)
    group = (groups.sum(dim=2) / noise[:, :count]).argmax(dim=1)
    winners = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
    tokens = (group * GROUP + (winners / noise[:, count:]).argmax(dim=1)).clamp_(max=width - 1)
    if drawn.all():
        return tokens
    return torch.where(temperature[:, 0] > 0, tokens, logits.argmax(dim=1))


def _smallest_kept(weights: Tensor, own: _Settings) -> Tensor:
    """Each row's threshold under top-k and then top-p. Only top-p alone needs a full sort."""
    top_ks = own.host[are_filtered(own.host), Column.TOP_K]
    if top_ks.all():
        ordered = weights.topk(int(top_ks.max()), dim=1).values
    else:
        ordered = weights.sort(dim=1, descending=True).values
    top_k, top_p = own.whole(Column.TOP_K), own.real(Column.TOP_P)
    last, mass = top_k.masked_fill(top_k == 0, ordered.shape[1]) - 1, ordered.cumsum(dim=1)
    reached = (mass < top_p * mass.gather(1, last)).sum(dim=1, keepdim=True)
    smallest = ordered.gather(1, torch.where(top_p < 1, reached.minimum(last), last))
    return smallest.masked_fill_((top_k == 0) & (top_p == 1), 0)


def _noise(own: _Settings, count: int, device: torch.device) -> Tensor:
    seeds = own.host[:, Column.SEED_LOW : Column.SEED_HIGH + 1].copy().view(np.uint64)[:, 0]
    indices = own.host[:, Column.INDEX]
    counters = torch.arange(1, count + 1, device=device) * _signed(HASH_STEP)
    seed = own.whole(Column.SEED_HIGH) << 32 | own.whole(Column.SEED_LOW) & 0xFFFFFFFF
    key = _hash(_hash(seed) + (own.whole(Column.INDEX) + 1) * _signed(HASH_STEP))
    noise = ((_high_bits(_hash(key + counters), 23).float() + 0.5) / 2**23).log_().neg_()
    if len(seeded := np.flatnonzero(own.host[:, Column.SEEDED])):
        given = np.stack([seeded_noise(int(seeds[r]), int(indices[r]), count) for r in seeded])
        noise.index_copy_(0, upload(seeded, device), upload(given, device))
    return noise


def _hash(x: Tensor) -> Tensor:
    x = (x ^ _high_bits(x, 34)) * _signed(HASH_FIRST)
    x = (x ^ _high_bits(x, 37)) * _signed(HASH_SECOND)
    return x ^ _high_bits(x, 33)


def _high_bits(x: Tensor, count: int) -> Tensor:
    """torch has no arithmetic on uint64, and its shift of an int64 repeats the sign."""
    return (x >> (64 - count)) & ((1 << count) - 1)


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value
