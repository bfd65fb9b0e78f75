"""The tokens that a step has sampled, as the next step sees them before the scheduler has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

NO_ROW = -1


@dataclass
class SampledTokens:
    tokens: Tensor | None = None  # on the device
    rows: dict[int, int] = field(default_factory=dict)  # by run id
    sent: tuple[Tensor, torch.cuda.Event] | None = None  # the host's copy, and when it arrives

    def read(self) -> list[int]:
        """Waits only for the step that sampled them. The device goes on with what was queued."""
        if not self.sent:
            return [] if self.tokens is None else self.tokens.tolist()
        copy, arrival = self.sent
        arrival.synchronize()
        return copy.tolist()


class InFlight(Sequence[Tensor | None]):
    """For each row of logits, its request's last token if the host lacks it."""

    def __init__(self, sampled: SampledTokens, rows: list[int]) -> None:
        self.sampled, self.rows = sampled, rows  # each is one of the sampled rows, or NO_ROW

    @staticmethod
    def of(tokens: Sequence[Tensor | None]) -> InFlight:
        if isinstance(tokens, InFlight):
            return tokens
        given = {row: token for row, token in enumerate(tokens) if token is not None}
        places = {row: place for place, row in enumerate(given)}
        sampled = SampledTokens(torch.stack([*given.values()]) if given else None)
        return InFlight(sampled, [places.get(row, NO_ROW) for row in range(len(tokens))])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return InFlight(self.sampled, self.rows[index])
        row, tokens = self.rows[index], self.sampled.tokens
        return None if row == NO_ROW or tokens is None else tokens[row]
