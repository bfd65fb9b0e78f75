"""One chunk's drafts as they grow, and every guess that was made along the way."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mmcore.grammar.constraint import constraint_of
from mmcore.step import Chunk
from mmcore.worker.drafting.earnings import Chances


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if the drafts before it are
    kinds: tuple[Hashable, ...]  # under which `Chances` counts it


class Chain:
    def __init__(self, chunk: Chunk) -> None:
        assert chunk.sampling
        self.chunk, self.sampling, params = chunk, chunk.sampling, chunk.sampling.params
        # Guesses fare differently under each of these.
        self.mode = "grammar" if constraint_of(params) else "greedy" if params.greedy else "sampled"
        self.drafts: list[int] = []
        self.chance = 1.0  # that all the drafts are right
        self.is_open = chunk.draft_room > 0
        self.free_guess: Guess | None = None  # at the next token, from a source that costs nothing
        self._guesses: list[tuple[int, Guess]] = []

    def record(self, guess: Guess) -> Guess:
        """A guess is scored whether it becomes a draft or not, so learning costs nothing."""
        self._guesses.append((len(self.drafts), guess))
        return guess

    def add(self, guess: Guess) -> None:
        if guess.token in self.sampling.stop_token_ids:  # no token follows, so it needs no row
            self.is_open = False
            return
        self.drafts.append(guess.token)
        self.chance *= guess.chance
        self.is_open = len(self.drafts) < self.chunk.draft_room

    def score(self, tokens: Sequence[int], chances: Chances) -> None:
        for place, guess in self._guesses:
            for kind in guess.kinds if place < len(tokens) else ():
                chances.note(kind, guess.token == tokens[place])
