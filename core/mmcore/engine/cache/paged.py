"""Self-attention's keys and values: an entry for each run of tokens, shared by equal prefixes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmcore.engine.cache.base import GroupCache
from mmcore.layer_state import PagedState
from mmcore.step import CacheOp


class PagedCache(GroupCache):
    """Under a sliding window, the blocks that no later token can see go back to the pool.

    Their places stay in the block table, which is indexed by position, and are never read. The
    table is flat: each entry's blocks in turn.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        group, request = self.group, self.state.request
        assert isinstance(group.layer_state, PagedState)
        window = group.layer_state.window
        self._window = window if window and window < len(request.prompt) + request.max_tokens else 0
        self._size, self._parts = group.block_rows, group.entry_blocks
        self._table: list[int] = []
        self._freed = 0  # leading entries whose blocks it does not hold
        self._published = 0  # leading entries that the prefix cache has been offered

    def longest_hit(self, limit: int) -> int:
        hit, first_after_miss = 0, 0
        for index in range(limit // self._size):
            end = (index + 1) * self._size
            if not self.is_cached(index):
                if not self._window:
                    break
                first_after_miss = index + 1
            elif first_after_miss <= self._first_visible(end):
                hit = end
        return hit

    def cached_blocks(self, hit: int) -> list[int]:
        indices = range(self._first_visible(hit), hit // self._size)
        return [self.pool.block_of(key) for index in indices for key in self.keys(index)]

    def blocks_needed(self, hit: int) -> int:
        return (self._wanted_entries(self._first_visible(hit)) - hit // self._size) * self._parts

    def allocate(self, hit: int, cached: list[int], new: list[int]) -> None:
        self._freed, self._published = self._first_visible(hit), hit // self._size
        self._table = [0] * (self._freed * self._parts) + cached + new

    def grow(self) -> bool:
        stop = min(self.state.length, self.state.planned + self.capacity.step_rows)
        return self._extend_to(-(-stop // self._size))

    def chunk_end(self, stop: int, ops: list[CacheOp]) -> int:
        return next((span.start for span in self._spans() if stop in span), stop)

    def least_end(self) -> int:
        start = self.state.planned
        return next((span.stop for span in self._spans() if start in span), start + 1)

    def reach(self, stop: int, spare: int) -> int:
        self._extend_to(-(-stop // self._size), spare)
        return min(stop, len(self._table) // self._parts * self._size)

    def view(self, start: int, stop: int) -> list[int]:
        return self._table

    def commit(self) -> None:
        computed, parts = self.state.computed, self._parts
        while self.publishes and self._published < computed // self._size:
            for place, key in enumerate(self.keys(self._published), self._published * parts):
                self.pool.publish(self._table[place], key)
            self._published += 1
        # Freeing only what is behind the committed tokens leaves a rollback all that it needs.
        if (first := self._first_visible(computed)) > self._freed:
            self.pool.release(self._table[self._freed * parts : first * parts])
            self._freed = first
            self._extend_to(self._wanted_entries(first))  # before a newcomer takes the room

    def steady_until(self) -> int:
        """Until a block is full, or the window leaves one behind."""
        end = (self.state.computed // self._size + 1) * self._size
        if self._window:
            end = min(end, (self._freed + 1) * self._size + self._window - 1)
        return min(end, len(self._table) // self._parts * self._size)

    def free(self) -> None:
        self.pool.release(self._table[self._freed * self._parts :])
        # The blocks that were freed first begin the prefix, so they are the last to be evicted.
        for index in reversed(range(min(self._freed, self._published))):
            for key in self.keys(index):
                self.pool.touch(key)
        self._table, self._freed = [], 0

    def _wanted_entries(self, first: int) -> int:
        """The table's length when it holds all that it may, from entry `first` on."""
        length = self.state.length
        return min(-(-length // self._size), first + self.capacity.entries(self.group, length))

    def _extend_to(self, entries: int, spare: int = 0) -> bool:
        while len(self._table) < entries * self._parts:
            if self.pool.available < self._parts + spare:
                return False
            self._table += [self.pool.allocate() for _ in range(self._parts)]
        return True

    def _first_visible(self, position: int) -> int:
        """The first entry that the token at `position` attends to."""
        return max(0, position + 1 - self._window) // self._size if self._window else 0

    def _spans(self) -> Iterator[range]:
        """The tokens of each are computed together, or after a prefix hit, all that are left."""
        for image in self.state.pending_images if self.group.two_way else ():
            yield from image.unbroken_spans
