"""Self-attention's keys and values: a block for each run of tokens, shared by equal prefixes."""

from __future__ import annotations

from mmcore.engine.cache.base import GroupCache
from mmcore.engine.cache.block_pool import BlockKey, BlockPool
from mmcore.engine.request_state import RequestState
from mmcore.layer_state import PagedState
from mmcore.step import CacheGroup


class PagedCache(GroupCache):
    """Under a sliding window, the blocks that no later token can see go back to the pool.

    Their entries stay in the block table, which is indexed by position, and are never read.
    """

    def __init__(self, group: CacheGroup, pool: BlockPool, state: RequestState) -> None:
        super().__init__(group, pool, state)
        assert isinstance(group.layer_state, PagedState)
        window, request = group.layer_state.window, state.request
        outgrown = window and window < len(request.prompt) + request.max_tokens
        self._window, self._size = window if outgrown else None, group.block_rows
        self._table: list[int] = []
        self._freed = 0  # leading entries whose blocks it does not hold
        self._published = 0  # leading entries that the prefix cache has been offered

    def longest_hit(self, limit: int) -> int:
        hit, first_after_miss = 0, 0
        for index in range(limit // self._size):
            end = (index + 1) * self._size
            if self.pool.find(self._key(index)) is None:
                if not self._window:
                    break
                first_after_miss = index + 1
            elif first_after_miss <= self._first_visible(end):
                hit = end
        return hit

    def cached_blocks(self, hit: int) -> list[int]:
        indices = range(self._first_visible(hit), hit // self._size)
        return [self.pool.block_of(self._key(index)) for index in indices]

    def blocks_needed(self, hit: int) -> int:
        return -(-(self.state.length - hit) // self._size)

    def allocate(self, hit: int, cached: list[int], new: list[int]) -> None:
        self._freed, self._published = self._first_visible(hit), hit // self._size
        self._table = [0] * self._freed + cached + new

    def grow(self) -> bool:
        while len(self._table) * self._size < self.state.length:
            if not self.pool.available:
                return False
            self._table.append(self.pool.allocate())
        return True

    def view(self, start: int, stop: int) -> list[int]:
        return self._table

    def commit(self, *, publish: bool) -> None:
        computed = self.state.computed
        while publish and self._published < computed // self._size:
            self.pool.publish(self._table[self._published], self._key(self._published))
            self._published += 1
        # Freeing only what is behind the committed tokens leaves a rollback all that it needs.
        if (first := self._first_visible(computed)) > self._freed:
            self.pool.release(self._table[self._freed : first])
            self._freed = first

    def free(self) -> None:
        self.pool.release(self._table[self._freed :])
        # The blocks that were freed first begin the prefix, so they are the last to be evicted.
        for index in reversed(range(min(self._freed, self._published))):
            self.pool.touch(self._key(index))
        self._table, self._freed = [], 0

    def _first_visible(self, position: int) -> int:
        """The first block that the token at `position` attends to."""
        return max(0, position + 1 - self._window) // self._size if self._window else 0

    def _key(self, index: int) -> BlockKey:
        return self.group.index, self.state.block_hash(index)
