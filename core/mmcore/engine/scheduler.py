"""Decides what each step computes.

Planning advances on token counts, never on values, so a step can be planned while the one before is
in flight. Only `commit` publishes to a cache, so `roll_back` can abandon any planned step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count

from mmcore.engine.blocks import BlockPool
from mmcore.engine.pieces import PieceCache
from mmcore.engine.request import EngineOutput, Request
from mmcore.engine.request_state import RequestState
from mmcore.engine.step_budget import StepBudget
from mmcore.engine.waiting import WaitingQueue
from mmcore.step import Capacity, Chunk, ChunkResult, CrossWrite, StepPlan, StepResult

# Until an answer is past these, prefills do not slow down for it, so that a burst starts together.
_OPENING_TOKENS = 3


@dataclass
class _Draft:
    budget: int
    chunks: list[Chunk] = field(default_factory=list)
    preempted: bool = False
    cross_write: CrossWrite | None = None
    piece_cache_full: bool = False  # then younger requests may not take what frees up


class Scheduler:
    def __init__(self, capacity: Capacity, *, prefix_caching: bool = True) -> None:
        self.blocks = BlockPool(capacity.blocks, capacity.idle_blocks)
        self.pieces = PieceCache(capacity.piece_rows)
        self.step_budget = StepBudget(capacity)
        self.preemptions = 0
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._requests: dict[int, RequestState] = {}
        self._waiting = WaitingQueue(capacity.sequences)
        self._running: dict[int, RequestState] = {}  # by run_id, oldest first
        self._run_ids = count()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    def add(self, request: Request) -> None:
        state = RequestState(request, self._capacity)
        self._requests[request.id] = state
        self._waiting.add(state)

    def remove(self, request_id: int) -> None:
        """Drop a request and free what it holds, even while a step with it is in flight."""
        if state := self._requests.pop(request_id, None):
            self._waiting.forget(state)
            self._release(state)

    # Planning

    def plan(self, only: Collection[int] | None = None) -> StepPlan | None:
        """The next step, or None if nothing can run. `only` confines it to those requests."""
        if only is not None and len(only) == 1:
            self._force_admission(*only)
        running = [p for p in self._running.values() if only is None or p.request.id in only]
        draft = _Draft(self.step_budget.beside(sum(p.generated > _OPENING_TOKENS for p in running)))
        prefilling = [state for state in running if state.unplanned > 1]
        for state in [state for state in running if state.unplanned == 1]:
            if state.has_left_regime:
                if not state.in_flight and state.run_id in self._running:
                    self._requeue(state)
            elif self._make_room(state, draft):
                self._advance(state, draft)
        for state in prefilling:
            if state.run_id in self._running:
                self._advance(state, draft)
        if only is None:
            self._admit_waiting(draft)
            self.pieces.start_job(self.step_budget.piece_cost)
        else:
            held = {key for state in running for key in _held_keys(state)}
            self.pieces.start_job(self.step_budget.piece_cost, held)
        if not (draft.chunks or draft.cross_write or self.pieces.job):
            return None
        dropped = self.pieces.take_dropped()
        return StepPlan(draft.chunks, self.pieces.job, only is not None, dropped, draft.cross_write)

    def _make_room(self, state: RequestState, draft: _Draft) -> bool:
        """Give a decoding request its next block, preempting the youngest requests if need be."""
        while state.run_id in self._running:
            if state.length <= len(state.blocks) * self._capacity.block_size:
                return True
            if self.blocks.available:
                state.blocks.append(self.blocks.allocate())
            else:
                self._requeue(next(reversed(self._running.values())))
                self.preemptions += 1
                draft.preempted = True
        return False

    def _requeue(self, state: RequestState) -> None:
        self._release(state)
        self._waiting.put_first(state)

    def _advance(self, state: RequestState, draft: _Draft) -> None:
        """Plan as many tokens as the budget allows, up to the first image that is not encoded."""
        if not draft.budget:
            return
        start = state.planned
        stop = start + min(state.unplanned, draft.budget)
        for index, image in enumerate(state.awaited):
            if image.span.start >= stop:
                break
            if not self._make_ready(state, index, draft):
                stop = image.span.start
                break
        if stop > start:
            draft.chunks.append(state.take_chunk(stop))
            draft.budget -= stop - start

    def _make_ready(self, state: RequestState, index: int, draft: _Draft) -> bool:
        """Move an awaited image on. Returns whether this step's tokens can use it."""
        image = state.awaited[index]
        if index == state.resident:
            if draft.piece_cache_full or not self.pieces.reserve(image):
                draft.piece_cache_full = True
                return False
            state.resident += 1
        if not self.pieces.is_encoded(image):
            return False
        if state.cross and index == state.writing and not draft.cross_write:
            draft.cross_write = state.take_write(state.cross)
        return not state.cross or index < state.writing

    def _admit_waiting(self, draft: _Draft) -> None:
        for state in [] if draft.preempted else self._waiting.first_few():
            if not draft.budget or len(self._running) == self._capacity.sequences:
                return
            cached, being_computed = self._cached_prefix(state)
            if being_computed:
                continue
            if not self._admit(state, cached):
                return
            self._advance(state, draft)

    def _force_admission(self, request_id: int) -> None:
        """For a request that is to run alone: the others give way."""
        while state := self._waiting.get(request_id):
            has_slot = len(self._running) < self._capacity.sequences
            if not (has_slot and self._admit(state, self._cached_prefix(state)[0])):
                self._requeue(next(reversed(self._running.values())))

    def _cached_prefix(self, state: RequestState) -> tuple[list[int], bool]:
        """Cached leading blocks, and whether a running request is about to add the next one."""
        blocks: list[int] = []
        if not self._prefix_caching or state.scores_prompt:
            return blocks, False
        size = self._capacity.block_size
        for index in range((state.length - 1) // size):  # the last token must be computed
            block_hash = state.block_hash(index)
            block = self.blocks.find(block_hash)
            if block is None:
                return blocks, any(
                    other.published <= index < len(other.request.prompt) // size
                    and other.block_hash(index) == block_hash
                    for other in self._running.values()
                )
            blocks.append(block)
        return blocks, False

    def _admit(self, state: RequestState, cached: list[int]) -> bool:
        """A request starts only if all its tokens fit, with a block to spare for each other one."""
        size = self._capacity.block_size
        fresh = -(-state.length // size) - len(cached)
        cross = state.cross_blocks_from(len(cached) * size)
        revived = sum(map(self.blocks.is_idle, cached))
        if fresh + cross + revived + len(self._running) > self.blocks.available:
            return False
        self.blocks.share(cached)
        blocks = [self.blocks.allocate() for _ in range(fresh + cross)]
        state.begin(next(self._run_ids), cached, blocks[:fresh], blocks[fresh:])
        self._running[state.run_id] = state
        self._waiting.take(state)
        return True

    # Results

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        self.step_budget.note_success(result)
        if plan.job and result.job_done:
            self.pieces.finish_job(plan.job)
        if plan.cross_write and (writer := self._running.get(plan.cross_write.run_id)):
            writer.writing -= 1
            self._release_first_image(writer)
        updates = []
        for chunk, outcome in zip(plan.chunks, result.chunks, strict=True):
            state = self._running.get(chunk.run_id)
            if state is None:  # finished, aborted or preempted while the step was in flight
                continue
            self._note_computed(state, chunk.stop)
            state.prompt_scores += outcome.target_scores
            if outcome.token_id is not None:
                updates.append(self._append(state, outcome.token_id, outcome))
        return updates

    def _note_computed(self, state: RequestState, stop: int) -> None:
        state.computed = stop
        while self._prefix_caching and state.published < stop // self._capacity.block_size:
            index = state.published
            self.blocks.publish(state.blocks[index], state.block_hash(index))
            state.published += 1
        while state.awaited and state.awaited[0].span.stop <= stop:
            self._release_first_image(state)

    def _release_first_image(self, state: RequestState) -> None:
        self.pieces.release(state.awaited.pop(0))
        state.resident -= 1

    def _append(self, state: RequestState, token_id: int, outcome: ChunkResult) -> EngineOutput:
        request = state.request
        update = EngineOutput(request.id, token_id, outcome.scores)
        if not state.generated:
            update.cached_tokens = state.cached_tokens
            update.prompt_scores = state.prompt_scores if state.scores_prompt else None
        state.tokens.append(token_id)
        state.in_flight -= 1
        if token_id in request.stop_token_ids:
            update.finish_reason = "stop"
        elif state.generated >= request.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason:
            self.remove(request.id)
        return update

    def involved_in(self, plans: Iterable[StepPlan]) -> list[int]:
        """The requests whose tokens or pieces are in `plans`."""
        run_ids: set[int] = set()
        keys: set[bytes] = set()
        for plan in plans:
            run_ids.update(chunk.run_id for chunk in plan.chunks)
            run_ids.update([plan.cross_write.run_id] if plan.cross_write else ())
            keys.update(piece.key for piece in (plan.job.pieces if plan.job else ()))
        return [
            state.request.id
            for run_id, state in self._running.items()
            if run_id in run_ids or (keys and not keys.isdisjoint(_held_keys(state)))
        ]

    def roll_back(self, plans: Iterable[StepPlan]) -> None:
        """Abandon `plans`, which are all those not committed."""
        for plan in plans:
            self.pieces.drop_again(plan.dropped)
        self.pieces.cancel_job()
        for state in self._running.values():
            state.planned, state.in_flight, state.writing = state.computed, 0, 0

    def fail(self, request_id: int, why: str) -> EngineOutput:
        self.remove(request_id)
        return EngineOutput(request_id, finish_reason="error", error=why)

    def _release(self, state: RequestState) -> None:
        self._running.pop(state.run_id, None)
        self.blocks.release(state.blocks)
        self.blocks.release(state.cross.blocks if state.cross else ())
        while state.resident:
            self._release_first_image(state)
        state.reset()


def _held_keys(state: RequestState) -> Iterable[bytes]:
    return (piece.key for image in state.awaited[: state.resident] for piece in image.pieces)
