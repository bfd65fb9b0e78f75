"""Stand-ins for the decoder, so that the head is run and captured by the decoder's own code.

A graph returns only logits, so each leaves its hidden states at a fixed address.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmcore.layers import Batch, Decoder, DraftHead


class StateKeeper:
    """The decoder itself, but for keeping what `forward` returns. No graph has over `most_rows`."""

    def __init__(self, decoder: Decoder, most_rows: int, device: torch.device) -> None:
        self._decoder = decoder
        self._few = self._many = torch.zeros(most_rows, decoder.width, device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self._decoder.forward(hidden, batch)
        if len(hidden) <= len(self._few):
            self._few[: len(hidden)].copy_(hidden)
        else:
            self._many = hidden
        return hidden

    def latest(self, rows: int) -> Tensor:
        """Of the last run or replay, which had so many rows."""
        return (self._few if rows <= len(self._few) else self._many)[:rows]


class HeadStep:
    """The head as a decoder. Each row reads its row of `previous`, and writes that of `outputs`."""

    def __init__(self, decoder: Decoder, head: DraftHead, previous: Tensor) -> None:
        self.width, self.output_vocab_size = decoder.width, decoder.output_vocab_size
        self.embed, self.logits, self._head = decoder.embed, head.logits, head
        self.previous, self.outputs = previous, torch.zeros_like(previous)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        rows = self._head.forward(hidden, self.previous[: len(hidden)], batch)
        self.outputs[: len(rows)].copy_(rows)
        return rows
