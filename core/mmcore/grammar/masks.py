"""The worker's side: which tokens each constrained answer may go on with.

Matchers are only a cache. Each is checked against the answer's tokens and, if a step was rolled
back or the answer comes from another engine, rebuilt from them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from mmcore.family import Family
from mmcore.grammar.constraint import Constraint
from mmcore.grammar.matcher import new_matcher
from mmcore.grammar.special import SpecialTokens
from mmcore.grammar.vocabulary import Vocabulary
from mmcore.log import logger
from mmcore.lru import LRUCache

Mask = NDArray[np.uint8]  # a bit for each token, lowest first. It may be shared, so is not changed.

_COMPILED_GRAMMARS = 32
_IDLE_STEPS = 64  # after which an answer's matcher is dropped
# An answer with costly masks takes turns with its caller's others, so its matcher is kept longer.
_COSTLY_SECONDS, _COSTLY_IDLE_STEPS = 0.05, 2048
# The processor time that one answer's masks may take from everybody's steps.
_SECONDS = 2.0
_SECONDS_PER_TOKEN = 0.025
_DRAFT_SECONDS, _DRAFT_SECONDS_PER_TOKEN = 0.2, 0.004  # after which drafts go without the grammar


@dataclass
class _MatcherState:
    matcher: LLMatcher
    consumed: list[int] = field(default_factory=list)
    seconds: float = 0.0
    last_step: int = 0

    @property
    def kept_until(self) -> int:
        is_costly = self.seconds > _COSTLY_SECONDS
        return self.last_step + (_COSTLY_IDLE_STEPS if is_costly else _IDLE_STEPS)


@lru_cache(maxsize=64)
def _all_but(tokens: frozenset[int], size: int) -> Mask:
    allowed = np.ones(size, np.bool_)
    allowed[[*tokens]] = False
    return np.packbits(allowed, bitorder="little")


class Masks:
    def __init__(self, family: Family, vocabulary_size: int) -> None:
        special, tokenizer = SpecialTokens.of(family, vocabulary_size), family.tokenizer
        tokens = [special.names.get(t) or tokenizer.token_bytes(t) for t in range(vocabulary_size)]
        vocabulary = Vocabulary(tokens, [*special.names], special.eos, tokenizer.encode)
        self._tokenizer, self._size = vocabulary.for_llguidance(), vocabulary_size
        self._compiled: LRUCache[str, LLMatcher] = LRUCache(_COMPILED_GRAMMARS)
        self._lock = threading.Lock()
        self._states: dict[int, _MatcherState] = {}  # by request id
        # Drafts have matchers of their own, which are wound back, so they cannot change an answer.
        self._draft_states: dict[int, _MatcherState] = {}
        self._step = 0
        self._anything = _all_but(frozenset(), vocabulary_size)
        self._nothing = np.zeros_like(self._anything)

    def has_compiled(self, grammar: str) -> bool:
        return grammar in self._compiled

    def compiled(self, grammar: str) -> LLMatcher:
        """Any thread may call this one."""
        with self._lock:
            matcher = self._compiled.get(grammar)
        if matcher is None:
            matcher = new_matcher(self._tokenizer, grammar)
            with self._lock:
                self._compiled.put(grammar, matcher)
        return matcher

    def begin_step(self) -> None:
        self._step += 1
        if self._step % _IDLE_STEPS == 0:
            self._states, self._draft_states = (
                {key: state for key, state in states.items() if state.kept_until >= self._step}
                for states in (self._states, self._draft_states)
            )

    def allowed(
        self, request_id: int, constraint: Constraint, output: list[int], *, may_end: bool
    ) -> Mask:
        """What may follow `output`; nothing, if the grammar cannot go on.

        Without `may_end`, the answer ends only when nothing else is allowed.
        """
        if output and output[-1] in constraint.stop_token_ids:  # a step planned before it ended
            return self._anything
        state = self._state_of(request_id, constraint, output)
        if state.seconds > _SECONDS + _SECONDS_PER_TOKEN * len(output):
            logger.warning("A grammar took %.1f s over %d tokens.", state.seconds, len(output))
            return self._nothing
        matcher, began = state.matcher, time.thread_time()
        matcher.consume_tokens(output[len(state.consumed) :])
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        state.consumed, state.seconds = output, state.seconds + time.thread_time() - began
        if matcher.is_error():
            logger.warning("A grammar could not go on: %.200r", matcher.get_error())
            return self._nothing
        return self._with_stops(bits, matcher, constraint, may_end)

    def allowed_for_draft(
        self, request_id: int, constraint: Constraint, output: list[int], *, may_end: bool
    ) -> Mask:
        """As `allowed`, for an `output` that may end in drafts. Anything, if that is unknown."""
        with self._after_drafts(request_id, constraint, output) as matcher:
            if matcher:
                bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                return self._with_stops(bits, matcher, constraint, may_end)
        return self._anything

    def forced(self, request_id: int, constraint: Constraint, output: list[int]) -> list[int]:
        """The usual tokens for the text that must follow `output`, which may end in drafts."""
        with self._after_drafts(request_id, constraint, output) as matcher:
            return matcher.compute_ff_tokens() if matcher else []

    def _with_stops(
        self, bits: NDArray[np.uint8], matcher: LLMatcher, constraint: Constraint, may_end: bool
    ) -> Mask:
        others = _all_but(constraint.stop_token_ids, self._size)
        mask = bits[: len(others)] & others
        if matcher.is_accepting() and (may_end or not mask.any()):
            mask |= self._anything ^ others
        return mask

    @contextmanager
    def _after_drafts(
        self, request_id: int, constraint: Constraint, output: list[int]
    ) -> Iterator[LLMatcher | None]:
        """None if the grammar does not allow `output`, or has taken too long over drafts."""
        state, began = self._draft_states.get(request_id), time.thread_time()
        if state is None:
            state = _MatcherState(self.compiled(constraint.grammar).deep_copy())
            self._draft_states[request_id] = state
        state.last_step = self._step
        if state.seconds > _DRAFT_SECONDS + _DRAFT_SECONDS_PER_TOKEN * len(output):
            yield None
            return
        kept = min(len(state.consumed), len(output))
        while state.consumed[:kept] != output[:kept]:
            kept -= 1
        if kept < len(state.consumed):
            state.matcher.rollback(len(state.consumed) - kept)
        if state.matcher.is_error():  # some grammars cannot be wound back
            state.matcher, kept = self.compiled(constraint.grammar).deep_copy(), 0
        state.consumed = output[: kept + state.matcher.try_consume_tokens(output[kept:])]
        try:
            yield state.matcher if len(state.consumed) == len(output) else None
        finally:
            state.seconds += time.thread_time() - began

    def _state_of(
        self, request_id: int, constraint: Constraint, output: list[int]
    ) -> _MatcherState:
        state = self._states.get(request_id)
        if not state or output[: len(state.consumed)] != state.consumed:
            matcher = self.compiled(constraint.grammar).deep_copy()
            state = _MatcherState(matcher, seconds=state.seconds if state else 0.0)
            self._states[request_id] = state
        state.last_step = self._step
        return state
