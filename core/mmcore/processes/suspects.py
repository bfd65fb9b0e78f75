"""Decides, after each crash, which requests run alone and which one is to blame."""

from __future__ import annotations

from dataclasses import replace

from mmcore.engine.request import Request


class Suspects:
    def __init__(self) -> None:
        self._strikes: dict[int, int] = {}
        self._on_trial: set[int] = set()

    def judge(self, in_step: list[int], alone: bool, unfinished: set[int]) -> int | None:
        """Returns the request that crashed the engine while it was being run alone, if one did."""
        self._strikes = {key: count for key, count in self._strikes.items() if key in unfinished}
        if alone:  # any others that were waiting for their turn still get it
            return next(iter(unfinished.intersection(in_step)), None)
        self._on_trial = unfinished.intersection(in_step) or unfinished
        for key in self._on_trial:
            self._strikes[key] = self._strikes.get(key, 0) + 1
        return None

    def marked(self, request: Request) -> Request:
        """A trial covers a prefill and a decode step, and doubles each time it has to be held."""
        if request.id not in self._on_trial:
            return request
        return replace(request, trial_tokens=2 ** self._strikes[request.id])
