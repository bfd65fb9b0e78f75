"""Chooses one row's token on a CPU. A GPU gives a seeded request the same one."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mmcore.sampling_params import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.logits_processing import adjust, finite_floats, is_adjusted
from mmcore_kernels import Kernels
from mmcore_kernels.sampling import GROUP, LARGEST, seeded_noise


def choose_row(
    kernels: Kernels,
    logits: Tensor,
    sampling: SamplingInput,
    in_flight: Tensor | None,
    mask: NDArray[np.uint8] | None,
) -> Tensor:
    """`logits` is [1, vocabulary], and `mask` is a grammar's."""
    if is_adjusted(sampling):
        logits = adjust(logits, sampling, in_flight)
    if mask is not None:
        # What a grammar allows is possible even if it was banned, since nothing else may be.
        allowed = np.unpackbits(mask, count=logits.shape[1], bitorder="little").view(np.bool_)
        logits = torch.where(torch.from_numpy(allowed), logits.clamp(min=-LARGEST), -torch.inf)
    return kernels.argmax(logits) if sampling.params.greedy else _draw(kernels, logits, sampling)


def _draw(kernels: Kernels, logits: Tensor, sampling: SamplingInput) -> Tensor:
    """Takes the largest weight over exponential noise, which draws in proportion to weight.

    It does so among groups of tokens and then inside the winning group. That is exact, needs
    few random numbers, and a rounding error changes it only in a near tie.
    """
    vocabulary, params = logits.shape[1], sampling.params
    settings = finite_floats([(params.temperature, params.min_p, params.top_p)])
    temperature, min_p, top_p = settings.split(1, dim=1)
    weights = (logits - logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
    if params.min_p:
        weights.masked_fill_(weights < min_p, 0)
    if params.top_p < 1 or 0 < params.top_k < vocabulary:
        weights.masked_fill_(weights < _smallest_kept(kernels, weights, params, top_p), 0)
    groups = functional.pad(weights, (0, -vocabulary % GROUP)).view(1, -1, GROUP)
    count = groups.shape[1]
    noise = torch.from_numpy(seeded_noise(sampling.seed, sampling.index, count + GROUP))
    group = (groups.sum(dim=2) / noise[:count]).argmax(dim=1)
    inside = (groups[:, int(group)] / noise[count:]).argmax(dim=1)
    return (group * GROUP + inside).clamp_(max=vocabulary - 1)


def _smallest_kept(
    kernels: Kernels, weights: Tensor, params: SamplingParams, top_p: Tensor
) -> Tensor:
    """The threshold under top-k and then top-p."""
    ordered = kernels.sort_descending(weights)
    if params.top_k > 0:
        ordered = ordered[:, : min(params.top_k, weights.shape[1])]
    if params.top_p == 1:
        return ordered[:, -1:]
    mass = ordered.cumsum(dim=1)
    reached = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
    return ordered.gather(1, reached.clamp_(max=ordered.shape[1] - 1))
