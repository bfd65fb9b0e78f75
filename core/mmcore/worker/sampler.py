"""Chooses tokens. A row's token depends on nothing else in the batch."""

from __future__ import annotations

import time
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mmcore.family import Family
from mmcore.grammar.constraint import constraint_of
from mmcore.sampling_params import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.logits_processing import (
    LARGEST,
    adjust,
    finite_floats,
    is_adjusted,
    is_penalised,
)
from mmcore.worker.transfers import indices, put, take
from mmcore_kernels import Kernels
from mmcore_kernels.capture_safety import upload

if TYPE_CHECKING:
    from mmcore.grammar.masks import Mask, Masks

_GROUP = 256  # tokens
# A GPU pays for each launch, so it takes many rows at once; this many bound the memory of a sort.
# A CPU takes one, which stays in its cache and is rounded the same way in any batch.
_GPU_ROWS_AT_ONCE = 64


class TokenSampler(Protocol):
    def choose(
        self, logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """Each row's token, and its top logit, which is finite unless something went wrong.

        It is minus infinity where a grammar allows no token. Raising that here would leave other
        ranks waiting for the tokens. `in_flight` has each row's last token, if the host lacks it.
        """


class Sampler:
    def __init__(
        self, kernels: Kernels, family: Family | None = None, rows_at_once: int | None = None
    ) -> None:
        self._family, self._kernels = family, kernels
        on_cpu = kernels.device.type == "cpu"
        self._rows_at_once = rows_at_once or (1 if on_cpu else _GPU_ROWS_AT_ONCE)
        self._masks: Masks | None = None

    def choose(
        self, logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        tokens = self._kernels.argmax(logits)
        top = logits.gather(1, tokens[:, None])[:, 0]
        masks = self._masks_by_row(logits.shape[1], inputs, in_flight)
        if stuck := [row for row, mask in masks.items() if not mask.any()]:
            top.index_fill_(0, indices(stuck, top.device), -torch.inf)
        for greedy, rows in self._rows_to_choose_again(inputs, masks):
            own, own_inputs = take(logits, rows), [inputs[row] for row in rows]
            if any(map(is_adjusted, own_inputs)):
                own = adjust(own, own_inputs, [in_flight[row] for row in rows])
            if places := [place for place, row in enumerate(rows) if row in masks]:
                own, allowed = own.clone(), np.stack([masks[rows[place]] for place in places])
                put(own, places, _masked(take(own, places), allowed))
            put(tokens, rows, self._kernels.argmax(own) if greedy else self._draw(own, own_inputs))
        return tokens, top

    def prepare(self, sequences: int, width: int) -> int:
        """Gets ready for that many rows at once. Returns the bytes that it keeps on the device."""
        return 0

    def forced(self, sampling: SamplingInput, drafts: Sequence[int], width: int) -> list[int]:
        """The tokens that its grammar forces after those drafts."""
        if not (constraint := constraint_of(sampling.params)):
            return []
        output = [*sampling.tokens[sampling.prompt_length :], *drafts]
        return self._masks_of(width).forced(sampling.request_id, constraint, output)

    def index_vocabulary(self, width: int) -> None:
        """Grammars need it. It holds the interpreter, so during a step everyone would wait."""
        with suppress(Exception):  # only a constrained request needs to hear of it, and will
            self._masks_of(width)

    def has_compiled(self, grammar: str) -> bool:
        return bool(self._masks and self._masks.has_compiled(grammar))

    def compile(self, grammar: str, width: int) -> None:
        """Another thread may do that ahead of the step that needs it."""
        self._masks_of(width).compiled(grammar)

    def _masks_of(self, width: int) -> Masks:
        from mmcore.grammar.masks import Masks

        assert self._family
        self._masks = self._masks or Masks(self._family, width)
        return self._masks

    def _rows_to_choose_again(
        self, inputs: Sequence[SamplingInput], constrained: Container[int]
    ) -> Iterator[tuple[bool, list[int]]]:
        """The rows for which the plain argmax will not do, in batches: greedy, then sampled."""
        adjusted = [
            row
            for row, one in enumerate(inputs)
            if one.params.greedy and (is_adjusted(one) or row in constrained)
        ]
        sampled = [row for row, one in enumerate(inputs) if not one.params.greedy]
        for greedy, rows in ((True, adjusted), (False, sampled)):
            for start in range(0, len(rows), self._rows_at_once):
                yield greedy, rows[start : start + self._rows_at_once]

    def _masks_by_row(
        self, width: int, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> dict[int, Mask]:
        if self._masks and not (inputs[0].ahead or inputs[0].tentative):
            self._masks.begin_step()
        constraints = {row: c for row, one in enumerate(inputs) if (c := constraint_of(one.params))}
        if not (constraints and self._family):
            return {}
        grammars = self._masks_of(width)
        # A grammar runs on the host, so this is the one place where a step waits for its device.
        pending = {row: token for row in constraints if (token := in_flight[row]) is not None}
        values = torch.stack([*pending.values()]).tolist() if pending else []
        last = {row: [token] for row, token in zip(pending, values, strict=True)}
        masks = {}
        for row, constraint in constraints.items():
            one = inputs[row]
            output = [*one.tokens[one.prompt_length :], *last.get(row, ())]
            may_end = not (one.banned or one.params.ignore_eos)
            began = time.thread_time()
            allowed = grammars.allowed_for_draft if one.tentative else grammars.allowed
            masks[row] = allowed(one.request_id, constraint, output, may_end=may_end)
            one.mask_seconds = time.thread_time() - began
            self._kernels.on_progress()
        return masks

    def _draw(self, logits: Tensor, inputs: Sequence[SamplingInput]) -> Tensor:
        """Takes the largest weight over exponential noise, which draws in proportion to weight.

        It does so among groups of tokens and then inside the winning group. That is exact, needs
        few random numbers, and a rounding error changes it only in a near tie.
        """
        vocabulary, device = logits.shape[1], logits.device
        params = [one.params for one in inputs]
        settings = finite_floats([(own.temperature, own.min_p) for own in params], device)
        temperature, min_p = settings.split(1, dim=1)
        weights = (logits - logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
        if any(own.min_p for own in params):
            weights.masked_fill_(weights < min_p, 0)
        if any(own.top_p < 1 or 0 < own.top_k < vocabulary for own in params):
            weights.masked_fill_(weights < self._smallest_kept(weights, params), 0)
        groups = functional.pad(weights, (0, -vocabulary % _GROUP)).view(len(inputs), -1, _GROUP)
        count = groups.shape[1]
        noise = upload(np.stack([_noise(one, count + _GROUP) for one in inputs]), device)
        group = (groups.sum(dim=2) / noise[:, :count]).argmax(dim=1)
        winners = groups.gather(1, group[:, None, None].expand(-1, 1, _GROUP))[:, 0]
        inside = (winners / noise[:, count:]).argmax(dim=1)
        return (group * _GROUP + inside).clamp_(max=vocabulary - 1)

    def _smallest_kept(self, weights: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        """Each row's threshold under top-k and then top-p."""
        vocabulary, bounds = weights.shape[1], []
        for own in params:
            kept = own.top_k if 0 < own.top_k < vocabulary else vocabulary
            bounds.append((kept - 1 if own.top_p == 1 else 0, kept - 1))
        first, last = indices(bounds, weights.device).split(1, dim=1)
        top_p = finite_floats([[own.top_p] for own in params], weights.device)
        ordered = self._kernels.sort_descending(weights)[:, : 1 + max(end for _, end in bounds)]
        mass = ordered.cumsum(dim=1)
        reached = (mass < top_p * mass.gather(1, last)).sum(dim=1, keepdim=True)
        return ordered.gather(1, reached.clamp_(first, last))


def takes_largest(sampling: SamplingInput) -> bool:
    """Whether the token is simply the one with the largest logit."""
    params = sampling.params
    return params.greedy and not is_adjusted(sampling) and constraint_of(params) is None


def reads_history(params: SamplingParams) -> bool:
    """Whether the choice depends on the tokens before it, so on one that is still in flight."""
    return is_penalised(params) or constraint_of(params) is not None


def _masked(logits: Tensor, allowed: Mask) -> Tensor:
    """What a grammar allows is possible even if it was banned, since nothing else may be."""
    return torch.where(upload(allowed, logits.device), logits.clamp(min=-LARGEST), -torch.inf)


def _noise(sampling: SamplingInput, count: int) -> NDArray[np.float32]:
    """Made on the host, so that a seed gives the same numbers on every device."""
    random = np.random.default_rng([sampling.seed % 2**64, sampling.index])
    return random.standard_exponential(count, np.float32).clip(min=1e-30)
