"""The one owner of the block pool. The scheduler asks it, and never looks at a kind of state."""

from __future__ import annotations

from collections.abc import Iterable

from mmcore.engine.cache.base import GroupCache
from mmcore.engine.cache.block_pool import BlockPool
from mmcore.engine.cache.cross import CrossCache
from mmcore.engine.cache.paged import PagedCache
from mmcore.engine.request_state import RequestState
from mmcore.layer_state import CrossState, LayerState, PagedState
from mmcore.step import CacheOp, Capacity

KINDS: dict[type[LayerState], type[GroupCache]] = {PagedState: PagedCache, CrossState: CrossCache}


class CacheManager:
    """Gives each request a `GroupCache` for each cache group, and combines their answers."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.blocks, capacity.idle_blocks)
        self._groups, self._block_size = capacity.groups, capacity.block_size
        self._prefix_caching = prefix_caching
        self._caches: dict[RequestState, list[GroupCache]] = {}

    def add(self, request: RequestState) -> None:
        self._caches[request] = [
            KINDS[type(group.state)](group, self.pool, request) for group in self._groups
        ]

    def remove(self, request: RequestState) -> None:
        self.free(request)
        del self._caches[request]

    def prefix_hit(self, request: RequestState) -> int:
        """The leading tokens that need not be computed. The last is always needed, for logits."""
        if not self._may_reuse(request):
            return 0
        limit = (request.length - 1) // self._block_size * self._block_size
        while True:
            # A group that can go on from one position may be unable to from an earlier one.
            hit = min(cache.longest_hit(limit) for cache in self._caches[request])
            if hit == limit:
                return hit
            limit = hit

    def is_being_computed(
        self, request: RequestState, hit: int, running: Iterable[RequestState]
    ) -> bool:
        """Whether a running request is about to publish the block that follows the hit."""
        index, end = hit // self._block_size, hit + self._block_size
        if not self._may_reuse(request) or end >= request.length:
            return False
        return any(
            other.computed < end <= len(other.request.prompt)
            and other.block_hash(index) == request.block_hash(index)
            for other in running
        )

    def admit(self, request: RequestState, hit: int, spare: int) -> bool:
        """Allocate all that its prefill needs, if that leaves `spare` blocks free."""
        caches = self._caches[request]
        cached = [cache.cached_blocks(hit) for cache in caches]
        needed = [cache.blocks_needed(hit) for cache in caches]
        reused = [block for blocks in cached for block in blocks]
        if sum(needed) + sum(map(self.pool.is_idle, reused)) + spare > self.pool.available:
            return False
        self.pool.share(reused)  # first, or allocating could evict them
        for cache, own, count in zip(caches, cached, needed, strict=True):
            cache.admit(hit, own, [self.pool.allocate() for _ in range(count)])
        return True

    def grow(self, request: RequestState) -> bool:
        return all(cache.grow() for cache in self._caches[request])

    def chunk_end(self, request: RequestState, stop: int, ops: list[CacheOp]) -> int:
        while True:
            end = min(cache.chunk_end(stop, ops) for cache in self._caches[request])
            if end == stop or end <= request.planned:
                return end
            stop = end

    def views(self, request: RequestState, start: int, stop: int) -> list[object]:
        return [cache.view(start, stop) for cache in self._caches[request]]

    def commit_op(self, request: RequestState, op: CacheOp) -> None:
        self._caches[request][op.group].commit_op(op)

    def commit(self, request: RequestState) -> None:
        for cache in self._caches[request]:
            cache.commit(publish=self._prefix_caching)

    def roll_back(self, request: RequestState) -> None:
        for cache in self._caches[request]:
            cache.roll_back()

    def free(self, request: RequestState) -> None:
        for cache in self._caches[request]:
            cache.free()

    def _may_reuse(self, request: RequestState) -> bool:
        return self._prefix_caching and not request.wants_prompt_logprobs
