"""Guesses that a request goes on as it did the last time that it had the same few tokens."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmcore.step import Chunk


class Lookup:
    """Keeps each request's tokens as characters, since a string is the quickest thing to search."""

    def __init__(self, shortest: int, longest: int, vocabulary: int) -> None:
        self._lengths = range(shortest, longest + 1)
        self._vocabulary = vocabulary
        self._texts: dict[int, str] = {}  # by run id

    def keep_only(self, run_ids: Collection[int]) -> None:
        if len(self._texts) > 2 * len(run_ids):
            self._texts = {run_id: self._texts.get(run_id, "") for run_id in run_ids}

    def guess(self, chunk: Chunk, drafts: Sequence[int]) -> tuple[int, int] | None:
        """The token after the latest of the longest matches, and that match's length."""
        assert chunk.sampling
        text = self._texts.get(chunk.run_id, "")
        text = self._texts[chunk.run_id] = text + _as_text(chunk.sampling.tokens[len(text) :])
        text += _as_text(drafts)
        matched, end = 0, len(text) - 1
        for length in self._lengths:  # a longer match ends no later than a shorter one
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        # A prompt may hold tokens that the model cannot say.
        return (ord(text[end]), matched) if matched and ord(text[end]) < self._vocabulary else None


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % 0x110000) for token in tokens])
