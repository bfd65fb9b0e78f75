"""Lets requests start only while their adapters fit the slots, and has adapters take turns."""

from __future__ import annotations

from mmcore.engine.callers import PATIENCE, Caller, Callers
from mmcore.engine.request_state import RequestState

# A request that gives way has first made this many tokens, so turns cannot crowd out the work.
TURN_TOKENS = 64


class AdapterTurns:
    """Callers queue for a slot, each with one request, so a caller's many adapters count once.

    While one has none, the adapter that has run longest starts no more requests. Those that
    it has either end or, after their turn, are preempted.
    """

    def __init__(self, slots: int, callers: Callers) -> None:
        self._slots, self._callers = slots, callers
        self._held: dict[bytes, int] = {}  # the step in which each got its slot, oldest first
        self._queue: dict[Caller, RequestState] = {}
        self._claims: list[bytes] = []  # of the queue, in order, for adapters that have no slot
        self._closing: bytes | None = None
        self._step = 0

    def begin_step(self) -> list[RequestState]:
        """Returns the requests that must give way now."""
        self._step += 1
        running = self._running()
        self._held = {key: step for key, step in self._held.items() if key in running}
        self._queue = {
            caller: state
            for caller, state in self._queue.items()
            if caller in self._callers.with_waiting and state.request.id in caller.waiting
        }
        self._closing, unserved = None, self._order_claims()
        if not unserved:
            return []
        for key, since in self._held.items():
            callers = {*map(self._callers.of, running[key])}
            priority = min(caller.priority for caller in callers)
            if priority > unserved[0].priority:
                return self._hand_over(key, running[key])
            is_wanted = any(one.priority == priority and callers != {one} for one in unserved)
            if is_wanted and self._step - since >= PATIENCE:
                self._closing = self._closing or key
        if self._closing:
            states = running[self._closing]
            if all(state.generated_in_run >= TURN_TOKENS for state in states):
                return self._hand_over(self._closing, states)
        return []

    def may_start(self, state: RequestState) -> bool:
        """If not, its caller joins the queue."""
        if (adapter := state.request.adapter) is None:
            return True
        if adapter.key in self._held and adapter.key != self._closing:
            return True
        if (caller := self._callers.of(state)) not in self._queue:
            self._queue[caller] = state
            self._order_claims()
        if adapter.key == self._closing:
            return False
        claims = self._claims
        place = claims.index(adapter.key) if adapter.key in claims else len(claims)
        return place < self._slots - len(self._held)

    def has_room(self, state: RequestState) -> bool:
        """Whoever is in the queue."""
        adapter, running = state.request.adapter, self._running()
        return adapter is None or adapter.key in running or len(running) < self._slots

    def note_start(self, state: RequestState) -> None:
        adapter = state.request.adapter
        if adapter and adapter.key not in self._held:
            self._held[adapter.key] = self._step
            self._order_claims()

    def _hand_over(self, key: bytes, states: list[RequestState]) -> list[RequestState]:
        del self._held[key]
        self._closing = None
        # Those who wait for it go behind the claim that it gives way to.
        for caller in [c for c, state in self._queue.items() if _key(state) == key]:
            self._queue[caller] = self._queue.pop(caller)
        self._order_claims()
        return states[::-1]

    def _order_claims(self) -> list[Caller]:
        """Returns the callers for which no slot is free, in order."""
        callers = sorted(self._queue, key=lambda caller: caller.priority)
        keys = [_key(self._queue[caller]) for caller in callers]
        self._claims = [key for key in dict.fromkeys(keys) if key not in self._held]
        unserved = {*self._claims[max(0, self._slots - len(self._held)) :]}
        return [caller for caller, key in zip(callers, keys, strict=True) if key in unserved]

    def _running(self) -> dict[bytes, list[RequestState]]:
        by_key: dict[bytes, list[RequestState]] = {}
        for state in self._callers.running.values():
            if state.request.adapter:
                by_key.setdefault(_key(state), []).append(state)
        return by_key


def _key(state: RequestState) -> bytes:
    assert state.request.adapter
    return state.request.adapter.key
