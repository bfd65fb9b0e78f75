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
from mmcore.engine.progress import Progress
from mmcore.engine.request import Request, Update
from mmcore.engine.step_size import StepSize
from mmcore.engine.waiting import WaitingLine
from mmcore.worker.step import Capacity, Chunk, ChunkResult, CrossWrite, StepPlan, StepResult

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
        self.step_size = StepSize(capacity)
        self.preemptions = 0
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._requests: dict[int, Progress] = {}
        self._waiting = WaitingLine(capacity.sequences)
        self._running: dict[int, Progress] = {}  # by ticket, oldest first
        self._tickets = count()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    def add(self, request: Request) -> None:
        progress = Progress(request, self._capacity)
        self._requests[request.id] = progress
        self._waiting.add(progress)

    def remove(self, request_id: int) -> None:
        """Drop a request and free what it holds, even while a step with it is in flight."""
        if progress := self._requests.pop(request_id, None):
            self._waiting.forget(progress)
            self._release(progress)

    # Planning

    def plan(self, only: Collection[int] | None = None) -> StepPlan | None:
        """The next step, or None if nothing can run. `only` confines it to those requests."""
        if only is not None and len(only) == 1:
            self._force_admission(*only)
        running = [p for p in self._running.values() if only is None or p.request.id in only]
        draft = _Draft(self.step_size.beside(sum(p.generated > _OPENING_TOKENS for p in running)))
        prefilling = [progress for progress in running if progress.unplanned > 1]
        for progress in [progress for progress in running if progress.unplanned == 1]:
            if progress.has_left_regime:
                if not progress.in_flight and progress.ticket in self._running:
                    self._requeue(progress)
            elif self._make_room(progress, draft):
                self._advance(progress, draft)
        for progress in prefilling:
            if progress.ticket in self._running:
                self._advance(progress, draft)
        if only is None:
            self._admit_waiting(draft)
            self.pieces.start_job(self.step_size.piece_cost)
        else:
            held = {key for progress in running for key in _held_keys(progress)}
            self.pieces.start_job(self.step_size.piece_cost, held)
        if not (draft.chunks or draft.cross_write or self.pieces.job):
            return None
        dropped = self.pieces.take_dropped()
        return StepPlan(draft.chunks, self.pieces.job, only is not None, dropped, draft.cross_write)

    def _make_room(self, progress: Progress, draft: _Draft) -> bool:
        """Give a decoding request its next block, preempting the youngest requests if need be."""
        while progress.ticket in self._running:
            if progress.length <= len(progress.blocks) * self._capacity.block_size:
                return True
            if self.blocks.available:
                progress.blocks.append(self.blocks.allocate())
            else:
                self._requeue(next(reversed(self._running.values())))
                self.preemptions += 1
                draft.preempted = True
        return False

    def _requeue(self, progress: Progress) -> None:
        self._release(progress)
        self._waiting.put_first(progress)

    def _advance(self, progress: Progress, draft: _Draft) -> None:
        """Plan as many tokens as the budget allows, up to the first image that is not encoded."""
        if not draft.budget:
            return
        start = progress.planned
        stop = start + min(progress.unplanned, draft.budget)
        for index, image in enumerate(progress.awaited):
            if image.span.start >= stop:
                break
            if not self._make_ready(progress, index, draft):
                stop = image.span.start
                break
        if stop > start:
            draft.chunks.append(progress.take_chunk(stop))
            draft.budget -= stop - start

    def _make_ready(self, progress: Progress, index: int, draft: _Draft) -> bool:
        """Move an awaited image on. Returns whether this step's tokens can use it."""
        image = progress.awaited[index]
        if index == progress.resident:
            if draft.piece_cache_full or not self.pieces.reserve(image):
                draft.piece_cache_full = True
                return False
            progress.resident += 1
        if not self.pieces.is_encoded(image):
            return False
        if progress.cross and index == progress.writing and not draft.cross_write:
            draft.cross_write = progress.take_write(progress.cross)
        return not progress.cross or index < progress.writing

    def _admit_waiting(self, draft: _Draft) -> None:
        for progress in [] if draft.preempted else self._waiting.first_few():
            if not draft.budget or len(self._running) == self._capacity.sequences:
                return
            cached, being_computed = self._cached_prefix(progress)
            if being_computed:
                continue
            if not self._admit(progress, cached):
                return
            self._advance(progress, draft)

    def _force_admission(self, request_id: int) -> None:
        """For a request that is to run alone: the others give way."""
        while progress := self._waiting.get(request_id):
            has_slot = len(self._running) < self._capacity.sequences
            if not (has_slot and self._admit(progress, self._cached_prefix(progress)[0])):
                self._requeue(next(reversed(self._running.values())))

    def _cached_prefix(self, progress: Progress) -> tuple[list[int], bool]:
        """Cached leading blocks, and whether a running request is about to add the next one."""
        blocks: list[int] = []
        if not self._prefix_caching or progress.scores_prompt:
            return blocks, False
        size = self._capacity.block_size
        for index in range((progress.length - 1) // size):  # the last token must be computed
            block_hash = progress.block_hash(index)
            block = self.blocks.find(block_hash)
            if block is None:
                return blocks, any(
                    other.published <= index < len(other.request.prompt) // size
                    and other.block_hash(index) == block_hash
                    for other in self._running.values()
                )
            blocks.append(block)
        return blocks, False

    def _admit(self, progress: Progress, cached: list[int]) -> bool:
        """A request starts only if all its tokens fit, with a block to spare for each other one."""
        size = self._capacity.block_size
        fresh = -(-progress.length // size) - len(cached)
        cross = progress.cross_blocks_from(len(cached) * size)
        revived = sum(map(self.blocks.is_idle, cached))
        if fresh + cross + revived + len(self._running) > self.blocks.available:
            return False
        self.blocks.share(cached)
        blocks = [self.blocks.allocate() for _ in range(fresh + cross)]
        progress.begin(next(self._tickets), cached, blocks[:fresh], blocks[fresh:])
        self._running[progress.ticket] = progress
        self._waiting.take(progress)
        return True

    # Results

    def commit(self, plan: StepPlan, result: StepResult) -> list[Update]:
        self.step_size.note_success(result)
        if plan.job and result.job_done:
            self.pieces.finish_job(plan.job)
        if plan.cross_write and (writer := self._running.get(plan.cross_write.ticket)):
            writer.writing -= 1
            self._release_first_image(writer)
        updates = []
        for chunk, outcome in zip(plan.chunks, result.chunks, strict=True):
            progress = self._running.get(chunk.ticket)
            if progress is None:  # finished, aborted or preempted while the step was in flight
                continue
            self._note_computed(progress, chunk.stop)
            progress.prompt_scores += outcome.target_scores
            if outcome.token_id is not None:
                updates.append(self._append(progress, outcome.token_id, outcome))
        return updates

    def _note_computed(self, progress: Progress, stop: int) -> None:
        progress.computed = stop
        while self._prefix_caching and progress.published < stop // self._capacity.block_size:
            index = progress.published
            self.blocks.publish(progress.blocks[index], progress.block_hash(index))
            progress.published += 1
        while progress.awaited and progress.awaited[0].span.stop <= stop:
            self._release_first_image(progress)

    def _release_first_image(self, progress: Progress) -> None:
        self.pieces.release(progress.awaited.pop(0))
        progress.resident -= 1

    def _append(self, progress: Progress, token_id: int, outcome: ChunkResult) -> Update:
        request = progress.request
        update = Update(request.id, token_id, outcome.scores)
        if not progress.generated:
            update.cached_tokens = progress.cached_tokens
            update.prompt_scores = progress.prompt_scores if progress.scores_prompt else None
        progress.tokens.append(token_id)
        progress.in_flight -= 1
        if token_id in request.stop_token_ids:
            update.finish_reason = "stop"
        elif progress.generated >= request.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason:
            self.remove(request.id)
        return update

    def involved_in(self, plans: Iterable[StepPlan]) -> list[int]:
        """The requests whose tokens or pieces are in `plans`."""
        tickets: set[int] = set()
        keys: set[bytes] = set()
        for plan in plans:
            tickets.update(chunk.ticket for chunk in plan.chunks)
            tickets.update([plan.cross_write.ticket] if plan.cross_write else ())
            keys.update(piece.key for piece in (plan.job.pieces if plan.job else ()))
        return [
            progress.request.id
            for ticket, progress in self._running.items()
            if ticket in tickets or (keys and not keys.isdisjoint(_held_keys(progress)))
        ]

    def roll_back(self, plans: Iterable[StepPlan]) -> None:
        """Abandon `plans`, which are all those not committed."""
        for plan in plans:
            self.pieces.drop_again(plan.dropped)
        self.pieces.cancel_job()
        for progress in self._running.values():
            progress.planned, progress.in_flight, progress.writing = progress.computed, 0, 0

    def fail(self, request_id: int, why: str) -> Update:
        self.remove(request_id)
        return Update(request_id, finish_reason="error", error=why)

    def _release(self, progress: Progress) -> None:
        self._running.pop(progress.ticket, None)
        self.blocks.release(progress.blocks)
        self.blocks.release(progress.cross.blocks if progress.cross else ())
        while progress.resident:
            self._release_first_image(progress)
        progress.reset()


def _held_keys(progress: Progress) -> Iterable[bytes]:
    return (piece.key for image in progress.awaited[: progress.resident] for piece in image.pieces)
