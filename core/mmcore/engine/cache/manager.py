"""The one owner of the block pool. The scheduler asks it, and never looks at a kind of state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import cycle

from mmcore.engine.cache.base import GroupCache
from mmcore.engine.cache.block_pool import BlockPool
from mmcore.engine.cache.cross import CrossCache
from mmcore.engine.cache.paged import PagedCache
from mmcore.engine.cache.recurrent import RecurrentCache
from mmcore.engine.request_state import RequestState
from mmcore.layer_state import CrossState, LayerState, PagedState, RecurrentState
from mmcore.step import CacheOp, Capacity

KINDS: dict[type[LayerState], type[GroupCache]] = {
    PagedState: PagedCache,
    CrossState: CrossCache,
    RecurrentState: RecurrentCache,
}


class CacheManager:
    """Gives each request a `GroupCache` for each cache group, and combines their answers."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.blocks, capacity.max_idle_blocks)
        self._groups, self._block_size = capacity.groups, capacity.block_size
        self._capacity, self._prefix_caching = capacity, prefix_caching
        self.can_wind_back = all(KINDS[type(g.layer_state)].can_wind_back for g in self._groups)
        self._caches: dict[RequestState, list[GroupCache]] = {}

    def add(self, state: RequestState) -> None:
        shared = self.pool, state, self._capacity, self._prefix_caching
        self._caches[state] = [KINDS[type(g.layer_state)](g, *shared) for g in self._groups]

    def remove(self, state: RequestState) -> None:
        self.free(state)
        del self._caches[state]

    def prefix_hit(self, state: RequestState) -> int:
        """The leading tokens that need not be computed. The last is always needed, for logits."""
        if not self._may_reuse(state):
            return 0
        hit = (state.length - 1) // self._block_size * self._block_size
        caches, agreed = cycle(self._caches[state]), 0
        # A group that can go on from one position may be unable to from an earlier one.
        while agreed < len(self._groups):
            limit, hit = hit, next(caches).longest_hit(hit)
            agreed = agreed + 1 if hit == limit else 1
        return hit

    def computing_next_hit(
        self, state: RequestState, hit: int, running: Iterable[RequestState]
    ) -> Iterator[RequestState]:
        """The running requests that are about to publish blocks that would lengthen the hit."""
        for other in running if self._may_reuse(state) else ():
            if other.computed >= (prompt := len(other.request.prompt)):
                continue
            end = max(cache.next_hit(hit) for cache in self._caches[other])
            if other.computed < end <= min(prompt, state.length - 1):
                index = end // self._block_size - 1
                if other.block_hash(index) == state.block_hash(index):
                    yield other

    def allocate(self, state: RequestState, hit: int, spare: int) -> bool:
        """Allocate all that its prefill needs, if that leaves `spare` blocks free."""
        caches = self._caches[state]
        cached = [cache.cached_blocks(hit) for cache in caches]
        needed = [cache.blocks_needed(hit) for cache in caches]
        reused = [block for blocks in cached for block in blocks]
        if sum(needed) + sum(map(self.pool.is_idle, reused)) + spare > self.pool.available:
            return False
        self.pool.share(reused)  # first, or allocating could evict them
        for cache, own, count in zip(caches, cached, needed, strict=True):
            cache.allocate(hit, own, [self.pool.allocate() for _ in range(count)])
        return True

    def grow(self, state: RequestState) -> bool:
        return all(cache.grow() for cache in self._caches[state])

    def chunk_end(self, state: RequestState, stop: int, ops: list[CacheOp]) -> int:
        while True:
            end = min(cache.chunk_end(stop, ops) for cache in self._caches[state])
            if end == stop or end <= state.planned:
                return end
            stop = end

    def least_end(self, state: RequestState) -> int:
        return max(cache.least_end() for cache in self._caches[state])

    def reach(self, state: RequestState, stop: int, spare: int) -> int:
        for cache in self._caches[state]:
            stop = cache.reach(stop, spare)
        return stop

    def views(self, state: RequestState, start: int, stop: int) -> list[object]:
        state.views = [cache.view(start, stop) for cache in self._caches[state]]
        return state.views

    def commit_op(self, state: RequestState, op: CacheOp) -> None:
        self._caches[state][op.group].commit_op(op)

    def commit(self, state: RequestState) -> None:
        caches = self._caches[state]
        for cache in caches:
            cache.commit()
        state.note_steady(min([cache.steady_until() for cache in caches], default=0))

    def roll_back(self, state: RequestState) -> None:
        for cache in self._caches[state]:
            cache.roll_back()

    def free(self, state: RequestState) -> None:
        for cache in self._caches[state]:
            cache.free()

    def _may_reuse(self, state: RequestState) -> bool:
        return self._prefix_caching and not state.wants_prompt_logprobs
