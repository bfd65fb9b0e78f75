"""Keeps on the device how often each request has used each token, for its penalties.

The counts are only a cache. They hold the tokens that the host knows, which no roll-back takes
away, and are rebuilt from them when they are missing. The kernel itself adds a token in flight.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mmcore.step import SamplingInput
from mmcore_kernels.capture_safety import upload
from mmcore_kernels.sampling import PER_USE, unpacked


@dataclass(slots=True)
class _Slot:
    row: int
    request_id: int | None = None
    tokens: Sequence[int] = ()  # the request's own list, or a copy that ends in drafts
    length: int = 0  # of the tokens that are counted for good
    drafts: Sequence[int] = ()  # counted too, until the next update
    prompt: tuple[int, bool] = (0, False)  # its length, and whether it counts
    used: int = 0

    def leads_to(self, one: SamplingInput) -> bool:
        if self.prompt != _prompt_of(one) or len(one.tokens) - one.ahead < self.length:
            return False
        return self.tokens[: self.length] == one.tokens[: self.length]


class PenaltyCounts:
    """A request that needs a slot takes the one that was used longest ago."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self.table = torch.empty((slots, width), dtype=torch.int32, device=device)
        self._one = self.table.new_ones(1)
        self._slots, self._width = [_Slot(row) for row in range(slots)], width
        self._by_request: dict[int | None, _Slot] = {}
        self._updates = 0

    def update(self, inputs: Sequence[SamplingInput]) -> list[int]:
        """Counts what is new, and returns each input's row of the table."""
        try:
            slots = self._slots_for(inputs)
            self._count(slots, inputs)
        except BaseException:  # the device may lack what the slots say that it has
            self._by_request.clear()
            raise
        return [slot.row for slot in slots]

    def _slots_for(self, inputs: Sequence[SamplingInput]) -> list[_Slot]:
        self._updates = now = self._updates + 1
        found: list[_Slot | None] = []
        new = []
        for one in inputs:
            slot = self._by_request.get(one.request_id)
            if slot and slot.used != now and (slot.tokens is one.tokens or slot.leads_to(one)):
                slot.used = now
                found.append(slot)
            else:
                new.append(one)
                found.append(None)
        started = iter(self._start(new) if new else ())
        return [slot or next(started) for slot in found]

    def _start(self, inputs: Sequence[SamplingInput]) -> list[_Slot]:
        slots = sorted(self._slots, key=lambda slot: slot.used)[: len(inputs)]
        for slot, one in zip(slots, inputs, strict=True):
            if self._by_request.get(slot.request_id) is slot:
                del self._by_request[slot.request_id]
            slot.request_id, slot.prompt, slot.used = one.request_id, _prompt_of(one), self._updates
            slot.length, slot.drafts = one.prompt_length, ()
            self._by_request[one.request_id] = slot
        device, rows = self.table.device, np.array([slot.row for slot in slots], np.int64)
        prompts = upload(np.stack([*map(self._prompt_bits, inputs)]), device)
        self.table.index_copy_(0, upload(rows, device), unpacked(prompts, self._width).int())
        return slots

    def _prompt_bits(self, one: SamplingInput) -> NDArray[np.uint8]:
        """A bit for each token of the vocabulary, so a long prompt uploads no more."""
        seen = np.zeros(self._width + 1, np.bool_)  # a prompt may have ids past the last logit
        length, counts = _prompt_of(one)
        if counts:
            seen[np.fromiter(one.tokens, np.int64, length).clip(max=self._width)] = True
        return np.packbits(seen[:-1], bitorder="little")

    def _count(self, slots: Sequence[_Slot], inputs: Sequence[SamplingInput]) -> None:
        added: list[int] = []
        removed: list[int] = []
        width = self._width
        for slot, one in zip(slots, inputs, strict=True):
            first, tokens = slot.row * width, one.tokens
            for token in tokens[slot.length :]:
                if token < width:
                    added.append(first + token)
            slot.tokens, slot.length = tokens, len(tokens) - one.ahead
            if slot.drafts or one.ahead:
                removed += [first + token for token in slot.drafts if token < width]
                slot.drafts = tokens[slot.length :]
        for cells, amount in (added, PER_USE), (removed, -PER_USE):
            if cells:
                places = upload(np.array(cells, np.int64), self.table.device)
                self.table.view(-1).index_add_(
                    0, places, self._one.expand(len(cells)), alpha=amount
                )


def _prompt_of(one: SamplingInput) -> tuple[int, bool]:
    return one.prompt_length, one.params.repetition_penalty != 1
