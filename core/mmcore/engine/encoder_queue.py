"""Shares the piece cache's room, and the encoder's time, among callers."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from mmcore.engine.callers import MUCH, PATIENCE, Caller, Callers
from mmcore.engine.piece_cache import PieceCache
from mmcore.engine.request_state import RequestState
from mmcore.step import Capacity, PlacedImage


class EncoderQueue:
    """Pieces are encoded in turn, but much smaller callers may take up to half of the time."""

    def __init__(self, capacity: Capacity, callers: Callers, pieces: PieceCache) -> None:
        self._capacity, self._callers, self._pieces = capacity, callers, pieces
        self._credit = capacity.piece_budget  # the cost that express jobs may still take
        # The first request that found no room, and how many have taken room since.
        self._blocked: RequestState | None = None
        self._passes = 0

    def tokens_ready(self, state: RequestState) -> int:
        """How many it could prefill without waiting for the encoder."""
        for index, image in enumerate(state.pending_images):
            if index == state.reserved_images or not self._pieces.is_encoded(image):
                return max(0, image.span.start - state.planned)
        return state.prefill_left

    def encoded_until(self, state: RequestState, stop: int, *, alone: bool = False) -> int:
        """Where the first image that is not encoded starts, or `stop`. Queues that image."""
        for index, image in enumerate(state.pending_images):
            if image.span.start >= stop:
                break
            if index == state.reserved_images:
                if not (self._pieces.reserve(image) if alone else self._reserve(state, image)):
                    return image.span.start
                state.reserved_images += 1
            if not self._pieces.is_encoded(image):
                if self._capacity.steps_in_flight > 1 and not alone:
                    self._look_ahead(state, index)
                return image.span.start
        return stop

    def _look_ahead(self, state: RequestState, first: int) -> None:
        """A GPU wants many pieces in a job, so the images or frames that follow are queued too."""
        pieces, cost = self._pieces, 0
        for index, image in enumerate(state.pending_images[first:], first):
            cost += sum(piece.cost for piece in image.pieces)
            if index < state.reserved_images:
                continue
            crowds = pieces.pinned_rows + pieces.rows_to_pin(image) > self._capacity.piece_rows // 2
            if cost > self._capacity.piece_budget or crowds or self._blocked:
                return
            pieces.reserve(image)
            state.reserved_images += 1

    def release_first(self, state: RequestState) -> None:
        self._pieces.release(state.pop_image())

    def release_all(self, state: RequestState) -> None:
        while state.reserved_images:
            self.release_first(state)
        if state is self._blocked:
            self._blocked = None

    def start_job(self, budget: int, only: Iterable[RequestState] | None = None) -> None:
        pieces = self._pieces
        if only is not None:
            pieces.start_job(budget, reserved_pieces(only))
        elif pieces.awaited and not self._start_express(budget) and pieces.start_job(budget):
            assert pieces.job
            self._credit = min(self._credit + pieces.job.cost, self._capacity.piece_budget)

    def _reserve(self, state: RequestState, image: PlacedImage) -> bool:
        if self._blocked not in (None, state) and self._passes >= PATIENCE:
            return False
        # Half of the room is left for callers that have none.
        rows = self._pieces.rows_to_pin(image)
        if rows and self._pieces.pinned_rows + rows > self._capacity.piece_rows // 2:
            siblings = self._callers.of(state).running.values()
            if any(one.reserved_images for one in siblings):
                self._blocked = None if state is self._blocked else self._blocked
                return False
        if not self._pieces.reserve(image):
            if self._blocked is None:
                self._blocked, self._passes = state, 0
            return False
        self._blocked = None if state is self._blocked else self._blocked
        self._passes += 1
        return True

    def _start_express(self, budget: int) -> bool:
        pieces, job = self._pieces, self._pieces.job
        if job and (job.express or not self._capacity.pausable_jobs):
            return False
        if len(self._callers.with_running) < 2:
            return False
        wanted = {
            caller: keys
            for caller in self._callers.with_running
            if (keys := reserved_pieces(caller.running.values()) & pieces.awaited.keys())
        }
        first = job.pieces[0].key if job else next(iter(pieces.awaited))
        in_turn = [caller for caller, keys in wanted.items() if first in keys]
        if not in_turn or not (caller := self._ahead_of(min(in_turn, key=_by_size), wanted)):
            return False
        # A paused job keeps its activations, so only a small one may run beside it.
        if not pieces.start_express(job.cost // MUCH if job else budget, wanted[caller]):
            return False
        assert pieces.job
        self._credit = max(self._credit - pieces.job.cost, -self._capacity.piece_budget)
        return True

    def _ahead_of(self, in_turn: Caller, callers: Collection[Caller]) -> Caller | None:
        least = min(callers, key=_by_size)
        if least.priority < in_turn.priority:
            return least
        return least if self._credit > 0 and MUCH * least.cost_left <= in_turn.cost_left else None


def reserved_pieces(states: Iterable[RequestState]) -> set[bytes]:
    images = (image for state in states for image in state.pending_images[: state.reserved_images])
    return {piece.key for image in images for piece in image.pieces}


def _by_size(caller: Caller) -> tuple[int, int]:
    return caller.priority, caller.cost_left
