"""Starts and preempts requests, so that callers share the running slots and the cache's blocks."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import count, islice

from mmcore.engine import displacing
from mmcore.engine.adapter_turns import AdapterTurns
from mmcore.engine.cache.manager import CacheManager
from mmcore.engine.callers import MUCH, Caller, Callers
from mmcore.engine.encoder_queue import EncoderQueue
from mmcore.engine.request_state import RequestState
from mmcore.step import Capacity


class Slots:
    def __init__(
        self, capacity: Capacity, callers: Callers, cache: CacheManager, encoder: EncoderQueue
    ) -> None:
        self.preemptions = 0
        self._capacity, self._callers = capacity, callers
        self._cache, self._encoder = cache, encoder
        self._run_ids = count()
        self._turns = AdapterTurns(capacity.adapter_slots, callers)

    def start_waiting(self, step_tokens: int) -> None:
        """The caller that runs the fewest requests goes next; among equals, the first to come."""
        for caller in [c for c in self._callers.with_running if c.paused]:
            while caller.running:
                self.preempt(caller.youngest)
        for state in self._turns.begin_step() if self._capacity.adapter_slots else ():
            self.preempt(state)
            self.preemptions += 1
        slots = min(self._capacity.sequences, step_tokens)
        queue = [_in_order(caller) for caller in self._callers.with_waiting]
        heapq.heapify(queue)
        candidates: dict[Caller, Iterator[tuple[RequestState, int]]] = {}
        blocked: list[Caller] = []
        while queue:
            caller = heapq.heappop(queue)[-1]
            if self._can_have_slot(caller, slots):
                if caller not in candidates:
                    candidates[caller] = self._candidates(caller, slots, step_tokens)
                if (candidate := next(candidates[caller], None)) is None:
                    continue
                if self._start_by_displacing(*candidate, slots):
                    for passed in blocked:
                        passed.passed_over += 1
                    if any(passed.overdue for passed in blocked):
                        return
                    if caller.waiting and not blocked:
                        heapq.heappush(queue, _in_order(caller))
                    continue
            blocked.append(caller)
            queue = [entry for entry in queue if displacing.may_pass(entry[-1], caller)]
            heapq.heapify(queue)

    def force_start(self, state: RequestState) -> None:
        """For a request that is to run alone: the others give way."""
        running = self._callers.running
        while state.run_id not in running:
            has_slot = len(running) < self._capacity.sequences and self._turns.has_room(state)
            if not (has_slot and self._start(state, self._cache.prefix_hit(state))):
                self.preempt(next(reversed(running.values())))

    def grow(self, state: RequestState) -> bool:
        """Preempts requests, perhaps this one, until there is room for its next chunk."""
        while state.run_id in self._callers.running:
            if self._cache.grow(state):
                return True
            self._displace(displacing.for_growth(self._callers.with_running))
        return False

    def preempt(self, state: RequestState) -> None:
        """It will be computed again from its tokens, or from what the prefix cache has kept."""
        self._cache.free(state)
        self._encoder.release_all(state)
        self._callers.put_back(state)
        state.reset()

    def _can_have_slot(self, caller: Caller, slots: int) -> bool:
        callers = self._callers
        return len(callers.running) < slots or bool(
            displacing.for_a_slot(caller, callers.with_running)
        )

    def _candidates(
        self, caller: Caller, slots: int, step_tokens: int
    ) -> Iterator[tuple[RequestState, int]]:
        """Its requests that could start, with their prefix hits, until it has a step's work."""
        backlog = sum(map(self._encoder.tokens_ready, caller.running.values()))
        awaited = None
        may_start = self._turns.may_start
        for state in list(islice(filter(may_start, caller.waiting.values()), slots)):
            if backlog >= step_tokens:
                return
            if state.request.prompt is awaited or not may_start(state):  # others may have started
                continue
            hit = self._cache.prefix_hit(state)
            if self._prefix_is_coming(state, hit):
                awaited = state.request.prompt
                continue
            yield state, hit
            backlog += self._encoder.tokens_ready(state)

    def _prefix_is_coming(self, state: RequestState, hit: int) -> bool:
        """Then it waits and reuses it, but not at the pace of a much larger caller."""
        own = self._callers.of(state)
        others = self._cache.computing_next_hit(state, hit, self._callers.running.values())
        return any(
            other is own or (other.priority <= own.priority and not _dwarfs(other, own))
            for other in map(self._callers.of, others)
        )

    def _start_by_displacing(self, state: RequestState, hit: int, slots: int) -> bool:
        callers, caller = self._callers, self._callers.of(state)
        cache_tokens = self._capacity.cache_tokens
        while len(callers.running) >= slots or not self._start(state, hit):
            if len(callers.running) >= slots:
                victim = displacing.for_a_slot(caller, callers.with_running)
            else:
                tokens = state.length - hit
                victim = displacing.for_blocks(caller, tokens, callers.with_running, cache_tokens)
            if victim is None:
                return False
            victim.passed_over += len(victim.running) == 1
            self._displace(victim)
        return True

    def _start(self, state: RequestState, hit: int) -> bool:
        """A request starts only if all its tokens fit, and each other one has room to grow."""
        spare = len(self._callers.running) * self._capacity.token_blocks
        if not self._cache.allocate(state, hit, spare):
            return False
        state.begin(next(self._run_ids), hit)
        self._callers.start(state)
        self._turns.note_start(state)
        return True

    def _displace(self, caller: Caller) -> None:
        self.preempt(caller.youngest)
        self.preemptions += 1


def _in_order(caller: Caller) -> tuple[int, int, int, Caller]:
    return caller.priority, len(caller.running), caller.turn, caller


def _dwarfs(one: Caller, other: Caller) -> bool:
    return one.tokens_left > MUCH * other.tokens_left
