"""Chooses tokens. Each row is treated alone, so nothing depends on what shares the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mmcore.family import Family
from mmcore.grammar.constraint import constraint_of
from mmcore.sampling_params import SamplingParams
from mmcore.step import SamplingInput, Scores
from mmcore.worker.transfers import indices
from mmcore_kernels import Kernels
from mmcore_kernels.capture_safety import upload

if TYPE_CHECKING:
    from mmcore.grammar.masks import Mask, Masks

GROUP = 256
LARGEST = 1e30  # keeps extreme penalties and biases finite, even at the lowest temperature


@dataclass
class ScoredRows:
    """Logprobs that are still on the device."""

    token_ids: Tensor  # [rows, 1 + alternatives]
    logprobs: Tensor
    ranks: Tensor  # [rows], of the first column

    def read(self) -> list[Scores]:
        rows = zip(
            self.token_ids.tolist(), self.logprobs.tolist(), self.ranks.tolist(), strict=True
        )
        return [
            list(zip(ids, logprobs, [rank, *range(1, len(ids))], strict=True))
            for ids, logprobs, rank in rows
        ]


def score(logits: Tensor, token_ids: Tensor, alternatives: int) -> ScoredRows:
    """The model's own logprobs, before any penalty or temperature."""
    logprobs = logits.log_softmax(dim=-1)
    top = logprobs.topk(min(alternatives, logits.shape[-1])).indices
    columns = torch.cat([token_ids[:, None], top], dim=1)
    values = logprobs.gather(1, columns)
    return ScoredRows(columns, values, (logprobs > values[:, :1]).sum(dim=-1) + 1)


class Sampler:
    def __init__(self, kernels: Kernels, family: Family | None = None) -> None:
        self._family = family
        self._kernels = kernels
        self._masks: Masks | None = None

    def choose(
        self, logits: Tensor, samplings: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """Each row's token, and its top logit, which is finite unless something went wrong.

        It is minus infinity where a grammar allows no token. Raising that here would leave other
        ranks waiting for the tokens.
        """
        tokens = self._kernels.argmax(logits)
        top = logits.gather(1, tokens[:, None])[:, 0]
        masks = self._masks_by_row(logits.shape[1], samplings, in_flight)
        if stuck := [row for row, mask in masks.items() if not mask.any()]:
            top.index_fill_(0, indices(stuck, top.device), -torch.inf)
        self._replace_tokens(tokens, logits, samplings, in_flight, masks)
        return tokens, top

    def _masks_by_row(
        self, width: int, samplings: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> dict[int, Mask]:
        if self._masks:
            self._masks.begin_step()
        constraints = {
            r: c for r, sampling in enumerate(samplings) if (c := constraint_of(sampling.params))
        }
        if not (constraints and self._family):
            return {}
        if not self._masks:
            from mmcore.grammar.masks import Masks

            self._masks = Masks(self._family, width)
        # A grammar runs on the host, so this is the one place where a step waits for its device.
        pending = {row: token for row in constraints if (token := in_flight[row]) is not None}
        values = torch.stack([*pending.values()]).tolist() if pending else []
        last = {row: [token] for row, token in zip(pending, values, strict=True)}
        masks = {}
        for row, constraint in constraints.items():
            sampling = samplings[row]
            output = [*sampling.tokens[sampling.prompt_length :], *last.get(row, ())]
            may_end = not (sampling.banned or sampling.params.ignore_eos)
            masks[row] = self._masks.allowed(constraint, sampling.tokens, output, may_end=may_end)
        return masks

    def _replace_tokens(
        self,
        tokens: Tensor,
        logits: Tensor,
        samplings: Sequence[SamplingInput],
        in_flight: Sequence[Tensor | None],
        masks: Mapping[int, Mask],
    ) -> None:
        """Choose again for the rows for which the plain argmax will not do."""
        for row, sampling in enumerate(samplings):
            adjusted = is_adjusted(sampling)
            if adjusted or row in masks or not sampling.params.greedy:
                own = _adjust(logits[row], sampling, in_flight[row]) if adjusted else logits[row]
                own = masked(own, masks[row]) if row in masks else own
                tokens[row] = (
                    self._kernels.argmax(own[None])[0]
                    if sampling.params.greedy
                    else self._sample(own, sampling)
                )

    def _sample(self, logits: Tensor, sampling: SamplingInput) -> Tensor:
        params = sampling.params
        weights = ((logits - logits.max()) / min(params.temperature, LARGEST)).exp_()
        if params.min_p:
            weights.masked_fill_(weights < params.min_p, 0)
        if is_truncated(params, len(weights)):
            weights.masked_fill_(weights < self._smallest_kept(weights, params), 0)
        # A race of exponential clocks, first among groups of tokens and then inside the winner. It
        # is exact, needs few random numbers, and a rounding error changes it only in a near tie.
        groups = functional.pad(weights, (0, -len(weights) % GROUP)).view(-1, GROUP)
        noise = torch.from_numpy(clocks(sampling, len(groups))).to(logits.device)
        group_clocks, token_clocks = noise.split([len(groups), GROUP])
        group = (groups.sum(dim=1) / group_clocks).argmax(keepdim=True, dim=0)
        token: Tensor = group[0] * GROUP + (groups[group][0] / token_clocks).argmax()
        return token.clamp(max=len(weights) - 1)

    def _smallest_kept(self, weights: Tensor, params: SamplingParams) -> Tensor:
        ordered = self._kernels.sort_descending(weights)
        if params.top_k > 0:
            ordered = ordered[: params.top_k]
        if params.top_p == 1:
            return ordered[-1]
        mass = ordered.cumsum(dim=0)
        return ordered[(mass < params.top_p * mass[-1]).sum(dim=0, keepdim=True)]


def masked(logits: Tensor, allowed: Mask) -> Tensor:
    """What a grammar allows is possible even if it was banned, since nothing else may be."""
    return torch.where(upload(allowed, logits.device), logits.clamp(min=-LARGEST), -torch.inf)


def clocks(sampling: SamplingInput, groups: int) -> NDArray[np.float32]:
    """A sampling's random numbers, made on the host so that they are the same on every device."""
    random = np.random.default_rng([sampling.seed % 2**64, sampling.index])
    return random.standard_exponential(groups + GROUP, np.float32).clip(min=1e-30)


def is_truncated(params: SamplingParams, vocabulary: int) -> bool:
    return params.top_p < 1 or 0 < params.top_k < vocabulary


def reads_history(params: SamplingParams) -> bool:
    """Whether the choice depends on the tokens before it, so on one that is still in flight."""
    return is_penalised(params) or constraint_of(params) is not None


def is_penalised(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )


def is_adjusted(sampling: SamplingInput) -> bool:
    params = sampling.params
    return bool(
        sampling.banned or params.logit_bias or params.allowed_token_ids or is_penalised(params)
    )


def _adjust(logits: Tensor, sampling: SamplingInput, in_flight: Tensor | None) -> Tensor:
    def ids(values: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.array(values, np.int64)).to(logits.device)

    params, logits = sampling.params, logits.clone()
    if params.logit_bias:
        biases = logits.new_tensor([*params.logit_bias.values()]).clamp(-LARGEST, LARGEST)
        logits.index_add_(0, ids([*params.logit_bias]), biases)
    if is_penalised(params):
        tokens = ids(sampling.tokens)
        if in_flight is not None:
            tokens = torch.cat([tokens, in_flight[None]])
        if params.repetition_penalty != 1:
            penalty = min(max(params.repetition_penalty, 1 / LARGEST), LARGEST)
            penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(_counts(tokens, logits) > 0, penalised, logits)
        counts = _counts(tokens[sampling.prompt_length :], logits)
        logits -= params.frequency_penalty * counts + params.presence_penalty * counts.clamp(max=1)
    logits.clamp_(-LARGEST, LARGEST)
    if params.allowed_token_ids:
        allowed = ids(params.allowed_token_ids)
        logits = torch.full_like(logits, -torch.inf).index_copy_(0, allowed, logits[allowed])
    return logits.index_fill_(0, ids(sampling.banned), -torch.inf)


def _counts(tokens: Tensor, logits: Tensor) -> Tensor:
    """A prompt may hold ids past the last logit; they land in a column that is cut off."""
    counts = logits.new_zeros(len(logits) + 1)
    counts.index_add_(0, tokens.clamp(max=len(logits)), logits.new_ones(len(tokens)))
    return counts[:-1]
