"""What happens to requests, for whoever keeps statistics."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmcore.engine.request import EngineOutput, Request


class StatLogger:
    """This one keeps none. Methods are called with the pool's lock held, so they must be quick."""

    def queued(self, replica: int, requests: Sequence[Request]) -> None:
        """First from the caller's own task, and again if they move to another replica."""

    def started(self, request_ids: Collection[int]) -> None:
        """Again after a restart."""

    def advanced(self, replica: int, updates: Sequence[EngineOutput]) -> None:
        """One step's tokens."""

    def ended(self, requests: Sequence[Request], reasons: Sequence[str]) -> None:
        """One prompt's answers, when its stream closes."""
