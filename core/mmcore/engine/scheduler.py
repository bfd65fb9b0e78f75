"""Decides what each step computes.

Planning advances on token counts, never on values, so a step can be planned while the one before is
in flight. Only `commit` publishes to a cache, so `roll_back` can abandon any planned step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial

from mmcore.engine.cache.manager import CacheManager
from mmcore.engine.callers import Callers
from mmcore.engine.draft_counts import DraftCounts
from mmcore.engine.encoder_queue import EncoderQueue, reserved_pieces
from mmcore.engine.head_start import HeadStart, is_heavy
from mmcore.engine.piece_cache import PieceCache
from mmcore.engine.request import EngineOutput, Request
from mmcore.engine.request_state import RequestState
from mmcore.engine.slots import Slots
from mmcore.engine.step_budget import StepBudget
from mmcore.engine.step_shares import decode_rows, prefill_stops
from mmcore.step import Capacity, Chunk, ChunkResult, Phase, StepPlan, StepResult

# Prefills slow down only for answers that are past this many tokens, so a burst starts together.
_TOKENS_BEFORE_PACING = 3
_COSTLY_MASK_SECONDS = 0.004  # each draft would take two more such masks


class Scheduler:
    """`head_start` is for a device on which each row of a step adds to its time."""

    def __init__(
        self, capacity: Capacity, *, prefix_caching: bool = True, head_start: bool = False
    ) -> None:
        self.cache = CacheManager(capacity, prefix_caching=prefix_caching)
        self.piece_cache = PieceCache(capacity.piece_rows)
        self.step_budget = StepBudget(capacity)
        self.callers = Callers()
        self.drafts = DraftCounts()
        self._capacity = capacity
        self._requests: dict[int, RequestState] = {}
        self._running = self.callers.running
        self._encoder = EncoderQueue(capacity, self.callers, self.piece_cache)
        self._slots = Slots(capacity, self.callers, self.cache, self._encoder)
        self._head_start = HeadStart() if head_start else None
        self._was_interrupted = False
        self._worker_wants_drafts = True
        self._steps = 0

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    @property
    def has_work(self) -> bool:
        """Requests that are paused do not count."""
        return bool(self._running or self.callers.with_waiting)

    @property
    def preemptions(self) -> int:
        return self._slots.preemptions

    @property
    def would_draft(self) -> bool:
        """Only while nothing but decoding is under way, since drafts would hold the rest up."""
        if not (self._capacity.most_drafts and self._worker_wants_drafts) or self.piece_cache.job:
            return False
        return all(state.phase is Phase.DECODE for state in self._running.values())

    def add(self, request: Request) -> None:
        state = self._requests[request.id] = RequestState(request, self._capacity)
        self.cache.add(state)
        self.callers.add(state)

    def remove(self, request_id: int) -> None:
        """Drop a request and free what it holds, even while a step with it is in flight."""
        if state := self._requests.pop(request_id, None):
            self.callers.remove(state)
            self.cache.remove(state)
            self._encoder.release_all(state)

    # Planning

    def plan(self, only: Collection[int] | None = None, *, drafts: bool = False) -> StepPlan | None:
        """The next step, or None if nothing can run. `only` confines it to those requests.

        Allow `drafts` only if no step is in flight. Nor can one be planned after a step that has
        room for them, until that is committed.
        """
        self._steps += 1
        plan = self._plan_shared() if only is None else self._plan_apart(only)
        if drafts and only is None and self.would_draft:
            self._leave_room_for_drafts(plan)
        plan.job = None if plan.job_waits else self.piece_cache.job
        if not (plan.chunks or plan.cache_ops or plan.job):
            return None
        plan.dropped = self.piece_cache.take_dropped()
        return plan

    def _plan_shared(self) -> StepPlan:
        self._slots.start_waiting(self.step_budget.tokens)
        callers, head_start = self.callers.with_running, self._head_start
        if head_start and (ahead := head_start.confine(callers)):
            plan = StepPlan(job_waits=True)
            self._add_chunks([caller.youngest for caller in ahead], plan)
            return plan
        running = list(self._running.values())
        streams = len(callers) > 1 and any(s.generated > _TOKENS_BEFORE_PACING for s in running)
        plan = StepPlan(paced=streams or bool(head_start and head_start.recent))
        # After an interruption the heavy callers get a whole step, or they might never have one.
        if head_start and not self._was_interrupted:
            plan.interruptible = any(map(is_heavy, callers))
        self._was_interrupted = False
        self._add_chunks(running, plan)
        self._encoder.start_job(self.step_budget.piece_cost)
        return plan

    def _plan_apart(self, only: Collection[int]) -> StepPlan:
        if len(only) == 1 and (state := self._requests.get(min(only))):
            self._slots.force_start(state)
        plan, running = StepPlan(finish_job=True), self._running.values()
        states = [state for state in running if state.request.id in only]
        self._add_chunks(states, plan)
        self._encoder.start_job(self.step_budget.piece_cost, states)
        return plan

    def _add_chunks(self, states: list[RequestState], plan: StepPlan) -> None:
        prefilling = [s for s in states if s.planned < s.prefill_end]
        decoding = [
            s
            for s in states
            if s.planned + 1 < s.steady_until or (s.planned >= s.prefill_end and s.unplanned)
        ]
        budget, running = self.step_budget, self._running
        if len(running) > len(self.callers.with_running):  # some caller has several
            groups = self.callers.group(decoding)
            if plan.paced:
                extra = budget.extra_rows(len(groups), beside_prefill=bool(prefilling))
                decoding = decode_rows(groups, extra)
            plan.extra_rows = len(decoding) - len(groups)
        tokens = budget.tokens_beside(len(decoding), paced=plan.paced)
        # All grow before any is planned, since one that grows may preempt any other.
        for state in prefilling:
            self._slots.grow(state)
        ready = [
            s for s in decoding[:tokens] if s.planned + 1 < s.steady_until or self._make_room(s)
        ]
        for state in ready:
            if tokens and state.planned + 1 < state.steady_until:  # so it has not been preempted
                plan.chunks.append(state.take_steady_chunk())
                state.last_step, tokens = self._steps, tokens - 1
            elif state.run_id in running:
                stop = state.planned + min(state.unplanned, tokens)
                tokens -= self._add_chunk(state, stop, plan)
        if prefilling := [s for s in prefilling if s.run_id in running]:  # not preempted
            reach = partial(self._encoder.encoded_until, alone=plan.finish_job)
            stops = prefill_stops(self.callers.group(prefilling), tokens, self._steps, reach)
            self._add_prefills(stops, plan)

    def _add_prefills(self, stops: dict[RequestState, int], plan: StepPlan) -> None:
        """Of those whose share is less than their smallest chunk, one passes the budget."""
        stuck, least = [], self.cache.least_end
        for state, stop in stops.items():
            end = self.cache.chunk_end(state, stop, plan.cache_ops)
            if not self._add_chunk(state, end, plan) and least(state) > state.planned + 1:
                stuck.append(state)
        if stuck:
            state = min(stuck, key=lambda state: state.last_step)
            self._add_chunk(state, least(state), plan)

    def _make_room(self, state: RequestState) -> bool:
        """For its next token."""
        if not state.has_left_regime:
            return self._slots.grow(state)
        if not state.in_flight and state.run_id in self._running:
            self._slots.preempt(state)
        return False

    def _add_chunk(self, state: RequestState, stop: int, plan: StepPlan) -> int:
        """Returns its number of tokens."""
        if stop <= (start := state.planned):
            return 0
        plan.chunks.append(state.take_chunk(stop, self.cache.views(state, start, stop)))
        state.last_step = self._steps
        return stop - start

    def _leave_room_for_drafts(self, plan: StepPlan) -> None:
        """They take only the rows and blocks that nobody else needs."""
        chunks, capacity = plan.chunks, self._capacity
        if len(chunks) < len(self._running) or any(c.phase is Phase.PREFILL for c in chunks):
            return
        rows = self.step_budget.tokens_beside(len(chunks), paced=plan.paced)
        rows -= sum(len(chunk.token_ids) for chunk in chunks)
        spare = len(chunks) * capacity.token_blocks
        for chunk in chunks:
            state = self._running[chunk.run_id]
            if chunk.sampling and state.mask_seconds < _COSTLY_MASK_SECONDS:
                longest = chunk.start + 1 + capacity.most_drafts
                stop = min(chunk.stop + rows, longest, state.furthest_draft)
                chunk.draft_room = max(0, self.cache.reach(state, stop, spare) - chunk.stop)
        plan.draft_rows = min(rows, sum(chunk.draft_room for chunk in chunks))

    # Results

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Requests that ended or were preempted while the step was in flight are passed over.

        Later plans may reuse the plan's chunks.
        """
        self.step_budget.note_success(result)
        self._worker_wants_drafts = result.wants_drafts
        if plan.job and result.job_done:
            self.piece_cache.finish_job(plan.job)
        for op in plan.cache_ops:
            if state := self._running.get(op.run_id):
                self.cache.commit_op(state, op)
                if op.image:
                    self._encoder.release_first(state)
        outputs = []
        for chunk, chunk_result in zip(plan.chunks, result.chunks, strict=True):
            if (state := self._running.get(chunk.run_id)) is None:
                continue
            if chunk_result.error:
                outputs.append(self.fail(state.request.id, chunk_result.error))
                continue
            output: EngineOutput | None
            if chunk.start + 1 < state.steady_until and not chunk_result.drafted:
                output = state.take_steady_result(chunk, chunk_result)
            else:
                output = state.take_result(chunk_result)
                self._advance(state, chunk, chunk_result, output)
            if output:
                outputs.append(output)
                if output.finish_reason:
                    self.remove(output.request_id)
        return outputs

    def _advance(
        self, state: RequestState, chunk: Chunk, result: ChunkResult, output: EngineOutput | None
    ) -> None:
        """Keep the state of a chunk's tokens, and of the drafts that were accepted."""
        stop = chunk.stop
        if result.drafted:
            assert output
            accepted = len(output.token_ids) - 1
            self.drafts.add(result.drafted, accepted)
            if accepted < result.drafted and not self.cache.can_wind_back:
                # The next chunk starts where this one did. Its extra rows cost less than keeping
                # a state for each draft.
                state.planned = state.computed
                self.cache.roll_back(state)
                return
            state.planned = stop = stop + accepted
        state.computed = stop
        self.cache.commit(state)
        while state.pending_images and state.pending_images[0].span.stop <= state.computed:
            self._encoder.release_first(state)

    def involved_in(self, plans: Iterable[StepPlan]) -> list[int]:
        """The requests whose tokens or pieces are in `plans`."""
        run_ids: set[int] = set()
        keys: set[bytes] = set()
        for plan in plans:
            run_ids.update([chunk.run_id for chunk in plan.chunks])
            run_ids.update(op.run_id for op in plan.cache_ops)
            keys.update(piece.key for piece in (plan.job.pieces if plan.job else ()))
        return [
            state.request.id
            for run_id, state in self._running.items()
            if run_id in run_ids or (keys and not keys.isdisjoint(reserved_pieces([state])))
        ]

    def roll_back(self, plans: Iterable[StepPlan], *, interrupted: bool = False) -> None:
        """Abandon `plans`, which are all those not committed.

        A step that was interrupted never reached the encoder, so its job can go on.
        """
        for plan in plans:
            self.piece_cache.drop_again(plan.dropped)
            if interrupted:
                self.step_budget.note_interruption(plan)
        self._was_interrupted = interrupted
        if not interrupted:
            self.piece_cache.cancel_jobs()
        for state in self._running.values():
            state.planned, state.in_flight = state.computed, 0
            self.cache.roll_back(state)

    def fail(self, request_id: int, cause: object) -> EngineOutput:
        self.remove(request_id)
        why = f"The model failed on this request: {cause}"
        return EngineOutput(request_id, finish_reason="error", error=why)
