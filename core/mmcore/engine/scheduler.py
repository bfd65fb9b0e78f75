"""Decides what each step computes.

Planning advances on token counts, never on values, so a step can be planned while the one before is
in flight. Only `commit` publishes to a cache, so `roll_back` can abandon any planned step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count

from mmcore.engine.cache.manager import CacheManager
from mmcore.engine.piece_cache import PieceCache
from mmcore.engine.request import EngineOutput, Request
from mmcore.engine.request_state import RequestState
from mmcore.engine.step_budget import StepBudget
from mmcore.engine.waiting import WaitingQueue
from mmcore.step import CacheOp, Capacity, Chunk, Phase, StepPlan, StepResult

# Prefills slow down only for answers that are past this many tokens, so a burst starts together.
_TOKENS_BEFORE_PACING = 3


@dataclass
class _PartialPlan:
    budget: int  # tokens
    chunks: list[Chunk] = field(default_factory=list)
    cache_ops: list[CacheOp] = field(default_factory=list)
    preempted: bool = False
    piece_cache_full: bool = False  # then younger requests may not take what frees up


class Scheduler:
    def __init__(self, capacity: Capacity, *, prefix_caching: bool = True) -> None:
        self.cache = CacheManager(capacity, prefix_caching=prefix_caching)
        self.piece_cache = PieceCache(capacity.piece_rows)
        self.step_budget = StepBudget(capacity)
        self.preemptions = 0
        self._capacity = capacity
        self._requests: dict[int, RequestState] = {}
        self._waiting = WaitingQueue(capacity.sequences)
        self._running: dict[int, RequestState] = {}  # by run id, oldest first
        self._run_ids = count()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    def add(self, request: Request) -> None:
        state = self._requests[request.id] = RequestState(request, self._capacity)
        self.cache.add(state)
        self._waiting.add(state)

    def remove(self, request_id: int) -> None:
        """Drop a request and free what it holds, even while a step with it is in flight."""
        if state := self._requests.pop(request_id, None):
            self._waiting.forget(state)
            self.cache.remove(state)
            self._stop_running(state)

    # Planning

    def plan(self, only: Collection[int] | None = None) -> StepPlan | None:
        """The next step, or None if nothing can run. `only` confines it to those requests."""
        if only is not None and len(only) == 1:
            self._force_start(*only)
        running = [s for s in self._running.values() if only is None or s.request.id in only]
        streams = sum(state.generated > _TOKENS_BEFORE_PACING for state in running)
        plan = _PartialPlan(self.step_budget.tokens_beside(streams))
        prefilling = [state for state in running if state.phase is Phase.PREFILL]
        for state in [s for s in running if s.phase is Phase.DECODE and s.unplanned]:
            self._plan_decode(state, plan)
        for state in prefilling:
            if state.run_id in self._running:  # unless it has just been preempted
                self._plan_prefill(state, plan)
        if only is None:
            self._start_waiting(plan)
            self.piece_cache.start_job(self.step_budget.piece_cost)
        else:
            reserved = {key for state in running for key in _reserved_pieces(state)}
            self.piece_cache.start_job(self.step_budget.piece_cost, reserved)
        if not (plan.chunks or plan.cache_ops or self.piece_cache.job):
            return None
        dropped = self.piece_cache.take_dropped()
        return StepPlan(
            plan.chunks, self.piece_cache.job, only is not None, dropped, plan.cache_ops
        )

    def _plan_decode(self, state: RequestState, plan: _PartialPlan) -> None:
        """Preempts the youngest requests, perhaps this one, until there is room for its token."""
        if state.has_left_regime:
            if not state.in_flight and state.run_id in self._running:
                self._preempt(state)
            return
        while state.run_id in self._running and not self.cache.grow(state):
            self._preempt(self._youngest())
            self.preemptions += 1
            plan.preempted = True
        if state.run_id in self._running:
            self._add_chunk(state, state.planned + min(state.unplanned, plan.budget), plan)

    def _plan_prefill(self, state: RequestState, plan: _PartialPlan) -> None:
        """Takes what the budget allows, up to the first image that is not encoded."""
        if plan.budget:
            stop = state.planned + min(state.unplanned, plan.budget)
            stop = self._encoded_until(state, stop, plan)
            self._add_chunk(state, self.cache.chunk_end(state, stop, plan.cache_ops), plan)

    def _add_chunk(self, state: RequestState, stop: int, plan: _PartialPlan) -> None:
        if stop > (start := state.planned):
            plan.chunks.append(state.take_chunk(stop, self.cache.views(state, start, stop)))
            plan.budget -= stop - start

    def _encoded_until(self, state: RequestState, stop: int, plan: _PartialPlan) -> int:
        """Where the first image that is not encoded starts, or `stop`. Queues that image."""
        for index, image in enumerate(state.pending_images):
            if image.span.start >= stop:
                break
            if index == state.reserved_images:
                if plan.piece_cache_full or not self.piece_cache.reserve(image):
                    plan.piece_cache_full = True
                    return image.span.start
                state.reserved_images += 1
            if not self.piece_cache.is_encoded(image):
                return image.span.start
        return stop

    def _start_waiting(self, plan: _PartialPlan) -> None:
        for state in [] if plan.preempted else self._waiting.first_few():
            if not plan.budget or len(self._running) == self._capacity.sequences:
                return
            hit = self.cache.prefix_hit(state)
            if self.cache.is_being_computed(state, hit, self._running.values()):
                continue  # it waits, and reuses that prefix
            if not self._start(state, hit):
                return
            self._plan_prefill(state, plan)

    def _force_start(self, request_id: int) -> None:
        """For a request that is to run alone: the others give way."""
        while state := self._waiting.get(request_id):
            has_slot = len(self._running) < self._capacity.sequences
            if not (has_slot and self._start(state, self.cache.prefix_hit(state))):
                self._preempt(self._youngest())

    def _start(self, state: RequestState, hit: int) -> bool:
        """A request starts only if all its tokens fit, with a block to spare for each other one."""
        if not self.cache.allocate(state, hit, spare=len(self._running)):
            return False
        state.begin(next(self._run_ids), hit)
        self._running[state.run_id] = state
        self._waiting.take(state)
        return True

    def _youngest(self) -> RequestState:
        return next(reversed(self._running.values()))

    def _preempt(self, state: RequestState) -> None:
        """It will be computed again from its tokens."""
        self.cache.free(state)
        self._stop_running(state)
        self._waiting.put_first(state)

    def _stop_running(self, state: RequestState) -> None:
        self._running.pop(state.run_id, None)
        while state.reserved_images:
            self._release_first_image(state)
        state.reset()

    def _release_first_image(self, state: RequestState) -> None:
        self.piece_cache.release(state.pending_images.pop(0))
        state.reserved_images -= 1

    # Results

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Requests that ended or were preempted while the step was in flight are passed over."""
        self.step_budget.note_success(result)
        if plan.job and result.job_done:
            self.piece_cache.finish_job(plan.job)
        for op in plan.cache_ops:
            if state := self._running.get(op.run_id):
                self.cache.commit_op(state, op)
                if op.image:
                    self._release_first_image(state)
        outputs = []
        for chunk, chunk_result in zip(plan.chunks, result.chunks, strict=True):
            if (state := self._running.get(chunk.run_id)) is None:
                continue
            state.computed = chunk.stop
            self.cache.commit(state)
            while state.pending_images and state.pending_images[0].span.stop <= state.computed:
                self._release_first_image(state)
            if output := state.take_result(chunk_result):
                outputs.append(output)
                if output.finish_reason:
                    self.remove(output.request_id)
        return outputs

    def involved_in(self, plans: Iterable[StepPlan]) -> list[int]:
        """The requests whose tokens or pieces are in `plans`."""
        run_ids: set[int] = set()
        keys: set[bytes] = set()
        for plan in plans:
            run_ids.update(chunk.run_id for chunk in plan.chunks)
            run_ids.update(op.run_id for op in plan.cache_ops)
            keys.update(piece.key for piece in (plan.job.pieces if plan.job else ()))
        return [
            state.request.id
            for run_id, state in self._running.items()
            if run_id in run_ids or (keys and not keys.isdisjoint(_reserved_pieces(state)))
        ]

    def roll_back(self, plans: Iterable[StepPlan]) -> None:
        """Abandon `plans`, which are all those not committed."""
        for plan in plans:
            self.piece_cache.drop_again(plan.dropped)
        self.piece_cache.cancel_job()
        for state in self._running.values():
            state.planned, state.in_flight = state.computed, 0
            self.cache.roll_back(state)

    def fail(self, request_id: int, why: str) -> EngineOutput:
        self.remove(request_id)
        return EngineOutput(request_id, finish_reason="error", error=why)


def _reserved_pieces(state: RequestState) -> Iterable[bytes]:
    images = state.pending_images[: state.reserved_images]
    return (piece.key for image in images for piece in image.pieces)
