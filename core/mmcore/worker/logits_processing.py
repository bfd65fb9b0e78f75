"""Applies logit bias, penalties, allowed tokens and bans to a batch of logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mmcore.sampling_params import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.transfers import indices
from mmcore_kernels.capture_safety import upload

LARGEST = 1e30  # keeps extreme penalties and biases finite, even at the lowest temperature


def is_penalised(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )


def is_adjusted(sampling: SamplingInput) -> bool:
    params = sampling.params
    return bool(
        sampling.banned or params.logit_bias or params.allowed_token_ids or is_penalised(params)
    )


def finite_floats(values: ArrayLike, device: torch.device) -> Tensor:
    return upload(np.array(values, np.float64).clip(-LARGEST, LARGEST).astype(np.float32), device)


def _cells(columns: Sequence[Sequence[int]], width: int, device: torch.device) -> Tensor:
    """Each row's columns as places in a flattened table. Those past its edge land on the edge."""
    rows = [np.array(c, np.int64).clip(max=width - 1) + r * width for r, c in enumerate(columns)]
    return upload(np.concatenate(rows), device)


def adjust(
    logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
) -> Tensor:
    logits, width, device = logits.contiguous().clone(), logits.shape[1], logits.device
    cells, biases = logits.view(-1), [sampling.params.logit_bias or {} for sampling in inputs]
    if any(biases):
        values = finite_floats([value for own in biases for value in own.values()], device)
        cells.index_add_(0, _cells([[*own] for own in biases], width, device), values)
    if any(is_penalised(sampling.params) for sampling in inputs):
        _penalise(logits, inputs, in_flight)
    logits.clamp_(-LARGEST, LARGEST)
    if any(allowed := [sampling.params.allowed_token_ids or () for sampling in inputs]):
        places = _cells(allowed, width, device)
        kept = cells.index_select(0, places)
        logits.masked_fill_(upload(np.array([[bool(a)] for a in allowed]), device), -torch.inf)
        cells.index_copy_(0, places, kept)
    if any(banned := [sampling.banned for sampling in inputs]):
        cells.index_fill_(0, _cells(banned, width, device), -torch.inf)
    return logits


def _penalise(
    logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
) -> None:
    device, params = logits.device, [sampling.params for sampling in inputs]
    settings = [
        (max(p.repetition_penalty, 1 / LARGEST), p.frequency_penalty, p.presence_penalty)
        for p in params
    ]
    repetition, frequency, presence = finite_floats(settings, device).split(1, dim=1)
    outputs = [
        one.tokens[one.prompt_length :] if is_penalised(one.params) else () for one in inputs
    ]
    counts = _counts(outputs, logits)
    if pending := {row: token for row, token in enumerate(in_flight) if token is not None}:
        places = indices([*pending], device) * counts.shape[1] + torch.stack([*pending.values()])
        counts.view(-1).index_add_(0, places, counts.new_ones(len(pending)))
    counts = counts[:, :-1]
    if any(p.repetition_penalty != 1 for p in params):
        prompts = [
            one.tokens[: one.prompt_length] if one.params.repetition_penalty != 1 else ()
            for one in inputs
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
