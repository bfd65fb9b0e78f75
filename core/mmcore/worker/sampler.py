"""Chooses tokens. A row's token depends on nothing else in the batch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from mmcore.family import Family
from mmcore.grammar.constraint import constraint_of
from mmcore.log import logger
from mmcore.sampling_params import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.in_flight import NO_ROW, InFlight
from mmcore.worker.logits_processing import is_adjusted
from mmcore.worker.row_sampling import choose_row
from mmcore.worker.sampling_batch import BatchBuilder
from mmcore.worker.transfers import indices
from mmcore_kernels import Kernels
from mmcore_kernels.capture_safety import upload
from mmcore_kernels.cuda import fallback_sampling, probes
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.reference import ReferenceKernels

if TYPE_CHECKING:
    from mmcore.grammar.masks import Mask, Masks

_PROBES = [
    SamplingParams(top_p=0.9),
    SamplingParams(temperature=3, top_k=40),
    SamplingParams(temperature=0, presence_penalty=2),
]


class TokenSampler(Protocol):
    def choose(
        self, logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """Each row's token, and its top logit, which is finite unless something went wrong.

        It is minus infinity where a grammar allows no token. Raising that here would leave other
        ranks waiting for the tokens. `in_flight` has each row's last token, if the host lacks it.
        """


class Sampler:
    """A GPU pays for each launch, so it takes the whole batch at once.

    A CPU takes a row at a time, which stays in its cache and is rounded the same way in any batch.
    With `rows_at_once` it works as a GPU without Triton does.
    """

    def __init__(
        self, kernels: Kernels, family: Family | None = None, rows_at_once: int | None = None
    ) -> None:
        self._family, self._kernels = family, kernels
        card = getattr(kernels, "_card", None)  # the back ends that run Triton have one
        self._card = card if isinstance(card, Card) else None
        self._batched = bool(self._card or rows_at_once or kernels.device.type != "cpu")
        self._rows_at_once = rows_at_once or fallback_sampling.ROWS_AT_ONCE
        self._builder: BatchBuilder | None = None
        self._masks: Masks | None = None

    def prepare(self, sequences: int, width: int) -> int:
        """Gets ready for that many requests. Returns the bytes that it keeps on the device."""
        if not self._batched:
            return 0
        device = self._kernels.device
        self._builder = BatchBuilder(width, device, sequences)
        if self._card and not self._card.interpreted:
            outcome = probes.outcome(device, lambda: self._chooses_as_a_cpu(width))
            if outcome != probes.ON:
                logger.warning("Sampling does without Triton, which is slower: %s.", outcome)
                self._card = None
        return self._builder.counts.table.nbytes

    def choose(
        self, logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        in_flight = InFlight.of(in_flight)
        masks = self._masks_by_row(logits.shape[1], inputs, in_flight)
        choose = self._choose_batch if self._batched else self._choose_rows
        tokens, top = choose(logits, inputs, in_flight, masks)
        if stuck := [row for row, mask in masks.items() if not mask.any()]:
            top.index_fill_(0, indices(stuck, top.device), -torch.inf)
        return tokens, top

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

    def _chooses_as_a_cpu(self, width: int) -> bool:
        """It also compiles every kernel, so that no request waits for that."""
        logits = 3 * torch.randn(len(_PROBES), width, generator=torch.Generator().manual_seed(0))
        inputs = [
            SamplingInput(~row, params, row, 1, [0, int(logits[row].argmax())], 1)
            for row, params in enumerate(_PROBES)
        ]
        on_cpu, none = Sampler(ReferenceKernels(logits.device)), [None] * len(inputs)
        tokens, _ = self.choose(upload(logits, self._kernels.device), inputs, none)
        return probes.agrees(tokens, on_cpu.choose(logits, inputs, none)[0], 0)

    def _largest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self._kernels.argmax(logits)
        return tokens, logits.gather(1, tokens[:, None])[:, 0]

    def _choose_rows(
        self,
        logits: Tensor,
        inputs: Sequence[SamplingInput],
        in_flight: InFlight,
        masks: dict[int, Mask],
    ) -> tuple[Tensor, Tensor]:
        tokens, top = self._largest(logits)
        for row, one in enumerate(inputs):
            if not takes_largest(one):
                own, mask = slice(row, row + 1), masks.get(row)
                tokens[own] = choose_row(self._kernels, logits[own], one, in_flight[row], mask)
        return tokens, top

    def _choose_batch(
        self,
        logits: Tensor,
        inputs: Sequence[SamplingInput],
        in_flight: InFlight,
        masks: dict[int, Mask],
    ) -> tuple[Tensor, Tensor]:
        if not self._builder or self._builder.width != logits.shape[1]:
            self._builder = BatchBuilder(logits.shape[1], self._kernels.device)
        if (batch := self._builder.build(inputs, in_flight, masks)) is None:
            return self._largest(logits)
        if not self._card:
            return fallback_sampling.sample(logits, batch, self._rows_at_once)
        from mmcore_kernels.cuda import sampling

        return sampling.sample(self._card, logits, batch)

    def _masks_by_row(
        self, width: int, inputs: Sequence[SamplingInput], in_flight: InFlight
    ) -> dict[int, Mask]:
        if self._masks and not (inputs[0].ahead or inputs[0].tentative):
            self._masks.begin_step()
        constraints = {row: c for row, one in enumerate(inputs) if (c := constraint_of(one.params))}
        if not (constraints and self._family):
            return {}
        grammars = self._masks_of(width)
        # The model's work is queued by now, so a GPU does it while the host makes the masks.
        pending = {row: own for row in constraints if (own := in_flight.rows[row]) != NO_ROW}
        sampled = in_flight.sampled.read() if pending else []
        last = {row: [sampled[own]] for row, own in pending.items()}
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


def takes_largest(sampling: SamplingInput) -> bool:
    """Whether the token is simply the one with the largest logit."""
    params = sampling.params
    return params.greedy and not is_adjusted(sampling) and constraint_of(params) is None
