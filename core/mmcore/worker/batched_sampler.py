"""Chooses the tokens that `Sampler` does, many rows at a time, since a GPU pays for each launch."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from mmcore.step import SamplingInput
from mmcore.worker.sampler import (
    GROUP,
    LARGEST,
    Sampler,
    clocks,
    is_adjusted,
    is_penalised,
    is_truncated,
    masked,
)
from mmcore.worker.transfers import indices, put, take
from mmcore_kernels.capture_safety import upload

if TYPE_CHECKING:
    from mmcore.grammar.masks import Mask

_BLOCK_ROWS = 64  # bounds the memory of a sort


class BatchedSampler(Sampler):
    def _replace_tokens(
        self,
        tokens: Tensor,
        logits: Tensor,
        samplings: Sequence[SamplingInput],
        in_flight: Sequence[Tensor | None],
        masks: Mapping[int, Mask],
    ) -> None:
        for greedy, rows in _blocks(samplings, masks):
            own, own_samplings = take(logits, rows), [samplings[row] for row in rows]
            if any(map(is_adjusted, own_samplings)):
                own = _adjust(own, own_samplings, [in_flight[row] for row in rows])
            if places := [place for place, row in enumerate(rows) if row in masks]:
                own, allowed = own.clone(), np.stack([masks[rows[place]] for place in places])
                put(own, places, masked(take(own, places), allowed))
            put(
                tokens,
                rows,
                self._kernels.argmax(own) if greedy else self._race(own, own_samplings),
            )

    def _race(self, logits: Tensor, samplings: Sequence[SamplingInput]) -> Tensor:
        vocabulary, device = logits.shape[1], logits.device
        settings = [(min(d.params.temperature, LARGEST), d.params.min_p) for d in samplings]
        temperature, min_p = _floats(settings, device).split(1, dim=1)
        weights = (logits - logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
        if any(sampling.params.min_p for sampling in samplings):
            weights.masked_fill_(weights < min_p, 0)
        if any(is_truncated(sampling.params, vocabulary) for sampling in samplings):
            weights.masked_fill_(weights < self._thresholds(weights, samplings), 0)
        groups = functional.pad(weights, (0, -vocabulary % GROUP)).view(len(samplings), -1, GROUP)
        count = groups.shape[1]
        noise = upload(np.stack([clocks(sampling, count) for sampling in samplings]), device)
        group = (groups.sum(dim=2) / noise[:, :count]).argmax(dim=1)
        winners = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
        inside = (winners / noise[:, count:]).argmax(dim=1)
        return (group * GROUP + inside).clamp_(max=vocabulary - 1)

    def _thresholds(self, weights: Tensor, samplings: Sequence[SamplingInput]) -> Tensor:
        """The smallest weight that each row keeps."""
        vocabulary, bounds = weights.shape[1], []
        for params in (sampling.params for sampling in samplings):
            kept = params.top_k if 0 < params.top_k < vocabulary else vocabulary
            bounds.append((kept - 1 if params.top_p == 1 else 0, kept - 1))
        first, last = indices(bounds, weights.device).split(1, dim=1)
        top_p = _floats([[sampling.params.top_p] for sampling in samplings], weights.device)
        ordered = self._kernels.sort_descending(weights)
        mass = ordered.cumsum(dim=1)
        reached = (mass < top_p * mass.gather(1, last)).sum(dim=1, keepdim=True)
        return ordered.gather(1, reached.clamp_(first, last))


def _blocks(
    samplings: Sequence[SamplingInput], constrained: Container[int]
) -> Iterator[tuple[bool, list[int]]]:
    """The rows for which the plain argmax will not do, and whether they are greedy."""
    adjusted = [
        row
        for row, d in enumerate(samplings)
        if d.params.greedy and (is_adjusted(d) or row in constrained)
    ]
    sampled = [row for row, d in enumerate(samplings) if not d.params.greedy]
    for greedy, rows in ((True, adjusted), (False, sampled)):
        for start in range(0, len(rows), _BLOCK_ROWS):
            yield greedy, rows[start : start + _BLOCK_ROWS]


def _floats(values: ArrayLike, device: torch.device) -> Tensor:
    return upload(np.array(values, np.float64).clip(-LARGEST, LARGEST).astype(np.float32), device)


def _cells(columns: Sequence[Sequence[int]], width: int, device: torch.device) -> Tensor:
    """Each row's columns as places in a flattened table. Those past its edge land on the edge."""
    rows = [np.array(c, np.int64).clip(max=width - 1) + r * width for r, c in enumerate(columns)]
    return upload(np.concatenate(rows), device)


def _adjust(
    logits: Tensor, samplings: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
) -> Tensor:
    logits, width, device = logits.contiguous().clone(), logits.shape[1], logits.device
    cells, biases = logits.view(-1), [sampling.params.logit_bias or {} for sampling in samplings]
    if any(biases):
        values = _floats([value for own in biases for value in own.values()], device)
        cells.index_add_(0, _cells([[*own] for own in biases], width, device), values)
    if any(is_penalised(sampling.params) for sampling in samplings):
        _penalise(logits, samplings, in_flight)
    logits.clamp_(-LARGEST, LARGEST)
    if any(allowed := [sampling.params.allowed_token_ids or () for sampling in samplings]):
        places = _cells(allowed, width, device)
        kept = cells.index_select(0, places)
        logits.masked_fill_(upload(np.array([[bool(a)] for a in allowed]), device), -torch.inf)
        cells.index_copy_(0, places, kept)
    if any(banned := [sampling.banned for sampling in samplings]):
        cells.index_fill_(0, _cells(banned, width, device), -torch.inf)
    return logits


def _penalise(
    logits: Tensor, samplings: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
) -> None:
    device, params = logits.device, [sampling.params for sampling in samplings]
    settings = [
        (max(p.repetition_penalty, 1 / LARGEST), p.frequency_penalty, p.presence_penalty)
        for p in params
    ]
    repetition, frequency, presence = _floats(settings, device).split(1, dim=1)
    outputs = [d.tokens[d.prompt_length :] if is_penalised(d.params) else () for d in samplings]
    counts = _counts(outputs, logits)
    if pending := {row: token for row, token in enumerate(in_flight) if token is not None}:
        places = indices([*pending], device) * counts.shape[1] + torch.stack([*pending.values()])
        counts.view(-1).index_add_(0, places, counts.new_ones(len(pending)))
    counts = counts[:, :-1]
    if any(p.repetition_penalty != 1 for p in params):
        prompts = [
            d.tokens[: d.prompt_length] if d.params.repetition_penalty != 1 else ()
            for d in samplings
        ]
        seen = counts + _counts(prompts, logits)[:, :-1] > 0
        penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits.copy_(torch.where(seen, penalised, logits))
    logits -= frequency * counts + presence * counts.clamp(max=1)


def _counts(tokens: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
    """Has one more column than `logits`, for a prompt's ids that are past the last logit."""
    counts = logits.new_zeros(len(logits), logits.shape[1] + 1)
    places = _cells(tokens, counts.shape[1], logits.device)
    counts.view(-1).index_add_(0, places, counts.new_ones(len(places)))
    return counts
