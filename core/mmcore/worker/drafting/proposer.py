"""Chooses a step's drafts. Each is made only if it is expected to save more time than it takes."""

from __future__ import annotations

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmcore.speculative_config import Speculation
from mmcore.step import Chunk, SamplingInput
from mmcore.worker.drafting.chain import Chain, Guess
from mmcore.worker.drafting.drafter import Drafter
from mmcore.worker.drafting.earnings import Chances, Costs
from mmcore.worker.drafting.lookup import Lookup
from mmcore.worker.sampler import Sampler, takes_largest
from mmcore.worker.transfers import read

# A model's guesses are told apart by how far their logit is above every other.
_MARGINS = (0.0, 0.15, 0.35, 0.7, 1.5)
_CHANCE_BY_MARGIN = (0.6, 0.5, 0.65, 0.8, 0.9, 0.97)
_CHANCE_OF_MODEL, _CHANCE_OF_FORCED = 0.85, 0.9
_CHANCE_BY_MATCH = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
_TOKENS_AT_STAKE = 2  # a wrong draft also loses those after it


@dataclass
class Prices:
    """In plain steps, as `Costs` has them."""

    token: float
    row: float
    draft_step: float

    def profit(self, chance: float) -> float:
        return chance * self.token - self.row


_FREE = Prices(token=1, row=-math.inf, draft_step=0)


class Proposer:
    """It runs on rank 0 alone, with a sampler of its own."""

    def __init__(
        self, speculation: Speculation, sampler: Sampler, drafter: Drafter | None, vocabulary: int
    ) -> None:
        self.chances = Chances()
        self._sampler, self._drafter, self._vocabulary = sampler, drafter, vocabulary
        self._adaptive, self._forces = speculation.adaptive, "grammar" in speculation.sources
        lengths = speculation.shortest_match, speculation.longest_match
        self._lookup = Lookup(*lengths, vocabulary) if "ngram" in speculation.sources else None
        self._rows = 0

    def start(self, chunks: Sequence[Chunk]) -> list[Chain]:
        self.chances.now += 1
        if self._lookup:
            self._lookup.keep_only([chunk.run_id for chunk in chunks])
        chains = [Chain(chunk) for chunk in chunks if chunk.sampling]
        for chain in chains:
            self._guess_freely(chain)
        return chains

    def expected_profit(self, chains: Sequence[Chain], prices: Prices) -> float:
        """Of about two drafts for each chain."""
        if not self._adaptive:
            return math.inf

        def profit(chance: float) -> float:
            return max(0, prices.profit(chance)) + max(0, prices.profit(chance**2))

        free = sum(profit(chain.free_guess.chance) for chain in chains if chain.free_guess)
        if not self._drafter:
            return free
        return max(free, sum(profit(self._usual(c)) for c in chains) - 2 * prices.draft_step)

    def extend(
        self,
        chains: Sequence[Chain],
        rows: int,
        prices: Prices,
        costs: Costs,
        run_drafter: Callable[[Sequence[Chain]], Tensor],
        must_hurry: Callable[[], bool],
    ) -> None:
        """Gives the chains up to `rows` drafts in all."""
        self._rows = rows
        prices = prices if self._adaptive else _FREE
        while self._drafter and not must_hurry():
            self._take_free_guesses(chains, prices, rival=prices.draft_step / len(chains))
            if not (wanting := self._worth_a_draft_step(chains, prices)):
                break
            began = time.perf_counter()
            for chain, guess in zip(
                wanting, self._read(wanting, run_drafter(wanting)), strict=True
            ):
                self._offer(chain, guess, prices)
            costs.note_draft_step(time.perf_counter() - began)
        self._take_free_guesses(chains, prices, rival=None)

    def _take_free_guesses(
        self, chains: Sequence[Chain], prices: Prices, rival: float | None
    ) -> None:
        """In turns, so that the chains share the rows. `rival` is what the model's guess costs."""

        def will_do(chain: Chain) -> bool:
            if not (chain.is_open and chain.free_guess):
                return False
            if rival is None:
                return True
            worse_by = chain.chance * (self._usual(chain) - chain.free_guess.chance)
            return worse_by * prices.token * _TOKENS_AT_STAKE < rival

        while chains := [*filter(will_do, chains)]:
            for chain in chains:
                assert chain.free_guess
                self._offer(chain, chain.free_guess, prices)

    def _offer(self, chain: Chain, guess: Guess, prices: Prices) -> None:
        if self._rows <= 0 or prices.profit(chain.chance * guess.chance) <= 0:
            chain.is_open = False
            return
        self._rows -= 1
        chain.add(guess)
        if chain.is_open:
            self._guess_freely(chain)

    def _worth_a_draft_step(self, chains: Sequence[Chain], prices: Prices) -> list[Chain]:
        assert self._drafter
        profits = {c: prices.profit(c.chance * self._usual(c)) for c in chains if c.is_open}
        wanting = [chain for chain, profit in profits.items() if profit > 0][: self._rows]
        able = self._drafter.can_draft([c.chunk for c in wanting], [c.drafts for c in wanting])
        wanting = [chain for chain, can in zip(wanting, able, strict=True) if can]
        return wanting if sum(profits[chain] for chain in wanting) > prices.draft_step else []

    def _usual(self, chain: Chain) -> float:
        """The chance of a guess that the model has yet to make."""
        return self.chances.of(("model", chain.mode), _CHANCE_OF_MODEL)

    def _read(self, chains: Sequence[Chain], logits: Tensor) -> list[Guess]:
        """The sampler draws with the numbers that the check will use, so they mostly agree."""
        inputs = [chain.sampling.after(chain.drafts, tentative=True) for chain in chains]
        guesses = []
        for chain, (token, margin) in zip(chains, self._choose(logits, inputs), strict=True):
            level = bisect_right(_MARGINS, margin)
            kind = "model", chain.mode, level
            chance = self.chances.of(kind, _CHANCE_BY_MARGIN[level])
            guesses.append(chain.record(Guess(token, chance, (kind, kind[:2]))))
        return guesses

    def _choose(self, logits: Tensor, inputs: Sequence[SamplingInput]) -> list[tuple[int, float]]:
        """Each row's token, and how far its logit is above every other. `logits` is overwritten."""
        if logits.is_cpu and all(map(takes_largest, inputs)):  # a tenth of the time
            return [*map(_largest, logits.numpy())]
        tokens, _ = self._sampler.choose(logits, inputs, [None] * len(inputs))
        own = logits.gather(1, tokens[:, None])[:, 0]
        margins = own - logits.scatter_(1, tokens[:, None], -math.inf).amax(dim=1)
        return [*zip(read(tokens), read(margins), strict=True)]

    def _guess_freely(self, chain: Chain) -> None:
        chain.free_guess, kind = None, ("forced", chain.mode, 0)
        forces = self._forces and chain.mode == "grammar" and chain.is_open
        if forces and (
            forced := self._sampler.forced(chain.sampling, chain.drafts, self._vocabulary)
        ):
            token, prior = forced[0], _CHANCE_OF_FORCED
        elif self._lookup and (found := self._lookup.guess(chain.chunk, chain.drafts)):
            token, level = found[0], min(found[1], len(_CHANCE_BY_MATCH)) - 1
            kind, prior = ("lookup", chain.mode, level), _CHANCE_BY_MATCH[level]
        else:
            return
        chain.free_guess = chain.record(Guess(token, self.chances.of(kind, prior), (kind,)))


def _largest(row: NDArray[np.float32]) -> tuple[int, float]:
    token = int(row.argmax())
    top, row[token] = float(row[token]), -math.inf
    return token, top - float(row.max())
