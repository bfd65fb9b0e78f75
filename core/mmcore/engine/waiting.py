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
        self._active: Counter[int] = Counter()  # by group: queued or running
        self._held: dict[int, OrderedDict[int, RequestState]] = {}  # by group: beyond its share

    def add(self, state: RequestState) -> None:
        request = state.request
        if request.group is not None:
            if self._active[request.group] >= self._share and not request.isolated_tokens:
                self._held.setdefault(request.group, OrderedDict())[request.id] = state
                return
            self._active[request.group] += 1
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
        group = state.request.group
        self._queue.pop(state.request.id, None)
        if group is None:
            return
        held = self._held.get(group, OrderedDict())
        if held.pop(state.request.id, None) is None:
            self._active[group] -= 1
            if held and self._active[group] < self._share:
                self.add(held.popitem(last=False)[1])
        if not held:
            self._held.pop(group, None)
        if not self._active[group]:
            del self._active[group]
