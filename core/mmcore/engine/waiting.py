"""The queue of requests that are not running."""

from __future__ import annotations

from collections import Counter, OrderedDict
from itertools import islice

from mmcore.engine.request_state import RequestState


class WaitingQueue:
    """First come, first served, except that one caller's answers never take every running slot."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._share = max(1, slots * 3 // 4)
        self._queue: OrderedDict[int, RequestState] = OrderedDict()
        self._active: Counter[int] = Counter()  # by caller: queued or running
        self._held: dict[int, OrderedDict[int, RequestState]] = {}  # by caller: beyond its share

    def add(self, state: RequestState) -> None:
        request = state.request
        if request.caller_id is not None:
            if self._active[request.caller_id] >= self._share and not request.isolated_tokens:
                self._held.setdefault(request.caller_id, OrderedDict())[request.id] = state
                return
            self._active[request.caller_id] += 1
        self._queue[request.id] = state

    def put_first(self, state: RequestState) -> None:
        self._queue[state.request.id] = state
        self._queue.move_to_end(state.request.id, last=False)

    def first_few(self) -> list[RequestState]:
        return list(islice(self._queue.values(), self._slots))

    def get(self, request_id: int) -> RequestState | None:
        return self._queue.get(request_id)

    def take(self, state: RequestState) -> None:
        del self._queue[state.request.id]

    def forget(self, state: RequestState) -> None:
        """The request has ended, wherever it was."""
        caller_id = state.request.caller_id
        self._queue.pop(state.request.id, None)
        if caller_id is None:
            return
        held = self._held.get(caller_id, OrderedDict())
        if held.pop(state.request.id, None) is None:
            self._active[caller_id] -= 1
            if held and self._active[caller_id] < self._share:
                self.add(held.popitem(last=False)[1])
        if not held:
            self._held.pop(caller_id, None)
        if not self._active[caller_id]:
            del self._active[caller_id]
