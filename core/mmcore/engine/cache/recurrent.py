"""A recurrent state: one entry that sums up all of a request's tokens so far."""

from __future__ import annotations

from typing import Any

from mmcore.engine.cache.base import GroupCache
from mmcore.engine.cache.block_pool import BlockKey
from mmcore.step import UNENDING, CacheOp, StateBlocks


class RecurrentCache(GroupCache):
    """Each chunk reads one entry and writes another, so that a rollback loses nothing.

    A state cannot be wound back, so a prefix is reused only up to a snapshot: an entry that a chunk
    wrote at a block's end, and that is then left to the prefix cache instead of written again. Each
    is as large as thousands of tokens' keys, so a request leaves only those at its marks, where
    others are likely to part from it, and its latest.
    """

    can_wind_back = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._size, self._parts = self.group.block_rows, self.group.entry_blocks
        self._states: list[list[int]] = []  # the committed one, and then those that are planned
        self._spare: list[list[int]] = []
        self._is_snapshot = False  # the committed one
        self._latest: list[BlockKey] = []  # of its last snapshot that is at no mark
        self._shared = 0  # the tokens for which the other groups have had a hit
        self._marks: list[int] = []

    def longest_hit(self, limit: int) -> int:
        self._shared = max(self._shared, limit)
        ends = range(limit, 0, -self._size)
        return next((end for end in ends if self.is_cached(end // self._size - 1)), 0)

    def next_hit(self, hit: int) -> int:
        return next((mark for mark in self._marks if mark > hit), UNENDING)

    def cached_blocks(self, hit: int) -> list[int]:
        return [*map(self.pool.block_of, self.keys(hit // self._size - 1))] if hit else []

    def blocks_needed(self, hit: int) -> int:
        return (self.capacity.entries(self.group, self.state.length) - bool(hit)) * self._parts

    def allocate(self, hit: int, cached: list[int], new: list[int]) -> None:
        self._states, self._is_snapshot = [cached], bool(cached)
        self._spare = [new[at : at + self._parts] for at in range(0, len(new), self._parts)]
        request = self.state.request
        # In the next turn, a chat template may rewrite the last few tokens of this prompt.
        ends = [self._shared, len(request.prompt) - 1 - self._size // 4]
        ends += [image.run.stop for image in request.images[-1:]]  # for another question about it
        marks = {end // self._size * self._size for end in ends if self.publishes}
        self._marks = sorted(mark for mark in marks if mark > hit)

    def grow(self) -> bool:
        return bool(self._spare) or self._add_spare()

    def chunk_end(self, stop: int, ops: list[CacheOp]) -> int:
        return min(stop, self.next_hit(self.state.planned))

    def reach(self, stop: int, spare: int) -> int:
        """Drafts stop at a block's end, so that the answer can leave a snapshot there."""
        return min(stop, -(-self.state.planned // self._size) * self._size)

    def view(self, start: int, stop: int) -> StateBlocks:
        self._states.append(self._spare.pop())
        return StateBlocks(*self._states[-2:])

    def commit(self) -> None:
        old, computed = self._states.pop(0), self.state.computed
        if self._is_snapshot:
            self.pool.release(old)
            self._add_spare()  # before a newcomer takes the room
        elif old:
            self._spare.append(old)
        index, rest = divmod(computed, self._size)
        self._is_snapshot = self.publishes and not rest and not self.is_cached(index - 1)
        if not self._is_snapshot:
            return
        keys = self.keys(index - 1)
        for block, key in zip(self._states[0], keys, strict=True):
            self.pool.publish(block, key)
        for key in self._latest:
            self.pool.forget(key)
        self._latest = [] if computed in self._marks else keys

    def roll_back(self) -> None:
        self._spare += self._states[1:]
        del self._states[1:]

    def free(self) -> None:
        self.pool.release([block for entry in self._states + self._spare for block in entry])
        self._states, self._spare, self._latest = [], [], []

    def _add_spare(self) -> bool:
        if fits := self.pool.available >= self._parts:
            self._spare.append([self.pool.allocate() for _ in range(self._parts)])
        return fits
