"""The model drafts for itself in fewer bits. The step that checks writes over its keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from mmcore.speculative_config import Source
from mmcore.step import Chunk
from mmcore.worker.drafting.coarse_copy import CoarseCopy
from mmcore.worker.run_stage import RunStage
from mmcore.worker.transfers import take


class SelfDrafter:
    """With `from_start`, for a recurrent state, each step runs all of a chunk again.

    That needs no state but the two that the chunk has, and a few rows take as long as one.
    """

    source: Source = "self"

    def __init__(self, copy: CoarseCopy, stage: RunStage, *, from_start: bool) -> None:
        self._copy, self._stage, self._from_start = copy, stage, from_start
        self._done: dict[int, int] = {}  # by run id: its tokens and drafts that have keys

    def begin(self) -> None:
        self._done = {}

    def can_draft(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> list[bool]:
        rows = accumulate(
            len(self._rest(*one).token_ids) for one in zip(chunks, drafts, strict=True)
        )
        return [end <= self._stage.most_rows for end in rows]

    def logits(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> Tensor:
        rests = [*map(self._rest, chunks, drafts)]
        with self._copy.in_use():
            logits = self._stage(rests)
        if not self._from_start:
            self._done |= {
                c.run_id: rest.stop - c.start for c, rest in zip(chunks, rests, strict=True)
            }
        return take(logits, [end - 1 for end in accumulate(len(c.token_ids) for c in rests)])

    def _rest(self, chunk: Chunk, drafts: Sequence[int]) -> Chunk:
        done = self._done.get(chunk.run_id, 0)
        tokens = [*chunk.token_ids, *drafts][done:]
        return replace(chunk, start=chunk.start + done, token_ids=tokens)
