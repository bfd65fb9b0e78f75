"""Decides, after each crash, which requests run alone and which one is to blame."""

from __future__ import annotations

from dataclasses import replace

from mmcore.engine.request import Request


class Suspects:
    def __init__(self) -> None:
        self._strikes: dict[int, int] = {}
        self._isolated: set[int] = set()

    def judge(self, in_step: list[int], alone: bool, unfinished: set[int]) -> int | None:
        """Returns the request that crashed the engine while it was being run alone, if one did."""
        self._strikes = {key: count for key, count in self._strikes.items() if key in unfinished}
        if alone:  # any others that were waiting for their turn still get it
            return next(iter(unfinished.intersection(in_step)), None)
        self._isolated = unfinished.intersection(in_step) or unfinished
        for key in self._isolated:
            self._strikes[key] = self._strikes.get(key, 0) + 1
        return None

    def marked(self, request: Request) -> Request:
        """Isolation covers a prefill and a decode step, and doubles with each crash."""
        if request.id not in self._isolated:
            return request
        return replace(request, isolated_tokens=2 ** self._strikes[request.id])
