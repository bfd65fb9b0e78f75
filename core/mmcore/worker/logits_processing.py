"""Applies logit bias, penalties, allowed tokens and bans to one row of logits, on a CPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mmcore.sampling_params import SamplingParams
from mmcore.step import SamplingInput
from mmcore_kernels.sampling import LARGEST


def is_penalised(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )


def is_adjusted(sampling: SamplingInput) -> bool:
    params = sampling.params
    return bool(
        sampling.banned or params.logit_bias or params.allowed_token_ids or is_penalised(params)
    )


def finite_floats(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64).clip(-LARGEST, LARGEST).astype(np.float32))


def adjust(logits: Tensor, sampling: SamplingInput, in_flight: Tensor | None) -> Tensor:
    """A copy of one row, [1, vocabulary]."""
    row, params, last = logits[0].clone(), sampling.params, logits.shape[1] - 1
    if bias := params.logit_bias:
        row.index_add_(0, _places([*bias], last), finite_floats([*bias.values()]))
    if is_penalised(params):
        row = _penalised(row, sampling, in_flight)
    row.clamp_(-LARGEST, LARGEST)
    if params.allowed_token_ids:
        places = _places(params.allowed_token_ids, last)
        row = torch.full_like(row, -torch.inf).index_copy_(0, places, row[places])
    if sampling.banned:
        row.index_fill_(0, _places(sampling.banned, last), -torch.inf)
    return row[None]


def _places(tokens: Sequence[int], last: int) -> Tensor:
    return torch.from_numpy(np.array(tokens, np.int64).clip(max=last))


def _penalised(row: Tensor, sampling: SamplingInput, in_flight: Tensor | None) -> Tensor:
    params, tokens, prompt_length = sampling.params, sampling.tokens, sampling.prompt_length
    least = max(params.repetition_penalty, 1 / LARGEST)
    settings = finite_floats([least, params.frequency_penalty, params.presence_penalty])
    repetition, frequency, presence = settings.split(1)
    pending = [] if in_flight is None else [int(in_flight)]
    counts = _counts([*tokens[prompt_length:], *pending], row)
    if params.repetition_penalty != 1:
        seen = counts + _counts(tokens[:prompt_length], row) > 0
        row = torch.where(seen, torch.where(row > 0, row / repetition, row * repetition), row)
    return row.sub(frequency * counts + presence * counts.clamp(max=1))


def _counts(tokens: Sequence[int], row: Tensor) -> Tensor:
    """A prompt may have ids past the last logit. They are counted in one more place, and cut."""
    counts = row.new_zeros(len(row) + 1)
    return counts.index_add_(0, _places(tokens, len(row)), counts.new_ones(len(tokens)))[:-1]
