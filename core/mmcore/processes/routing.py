"""Chooses a request's replica: the one that has most of it cached, unless that one is swamped."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from mmcore.engine.request import Request
from mmcore.lru import LRUCache

Cacheable = dict[Hashable, int]

_STRIDE = 32
_REMEMBERED_KEYS = 200_000
_TOKENS_PER_REQUEST = 256  # what a cache must save to be worth one more request in the queue
_LEAST_WORTH = 2  # so that a short conversation stays where it is under a slightly uneven load


class Router:
    def __init__(self) -> None:
        self._holders: LRUCache[Hashable, int] = LRUCache(_REMEMBERED_KEYS)

    def choose(self, worth: Cacheable, loads: Mapping[int, int]) -> int:
        """`loads` has the number of requests on each replica that may be chosen."""
        saved = dict.fromkeys(loads, 0)
        for key, tokens in worth.items():
            if (holder := self._holders.get(key)) in saved:
                saved[holder] += tokens

        def cost(replica: int) -> float:
            pull = saved[replica] and _LEAST_WORTH + saved[replica] / _TOKENS_PER_REQUEST
            return loads[replica] - pull

        chosen = min(loads, key=cost)
        for key in worth:
            self._holders.put(key, chosen)
        return chosen


def cacheable(request: Request) -> Cacheable:
    """Keys for its pieces and its prefixes, with the tokens of work that each would save."""
    worth: Cacheable = {p.key: p.cost for image in request.images for p in image.pieces}
    prefix = hash(request.cache_salt)
    if request.adapter:  # a replica that has it in a slot need not load it
        prefix, worth[request.adapter.key] = hash((prefix, request.adapter.key)), _STRIDE
    keys: dict[int, list[bytes]] = {}
    for image in request.images:
        keys.setdefault(image.start // _STRIDE, []).append(image.key)
    for start in range(0, len(request.prompt) - _STRIDE + 1, _STRIDE):
        images = keys.get(start // _STRIDE, ())
        prefix = hash((prefix, *request.prompt[start : start + _STRIDE], *images))
        worth[prefix] = _STRIDE
    return worth
