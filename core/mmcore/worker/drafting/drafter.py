"""What the worker asks of a model that drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from mmcore.speculative_config import Source
from mmcore.step import Chunk


class Drafter(Protocol):
    """Under tensor parallelism, every rank's gets the same calls of `begin` and `logits`."""

    source: Source

    def begin(self) -> None:
        """A new round of drafting starts."""

    def can_draft(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> list[bool]:
        """Which of the chunks one call of `logits` can take."""

    def logits(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> Tensor:
        """For each chunk, a guess at the logits after its drafts so far, from whatever source.

        It may write to the cache at the chunk's and those drafts' positions.
        """
