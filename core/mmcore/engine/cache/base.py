"""What the cache manager asks of each kind of layer state."""

from __future__ import annotations

from abc import ABC, abstractmethod

from mmcore.engine.cache.block_pool import BlockKey, BlockPool
from mmcore.engine.request_state import RequestState
from mmcore.step import CacheGroup, CacheOp, Capacity


class GroupCache(ABC):
    """The blocks that one request holds for one cache group. Positions count tokens.

    The calls come in the order of the methods below. After `free`, a preempted request starts again
    from `longest_hit`. A kind overrides only what it needs.
    """

    can_wind_back = True  # whether it can keep a chunk's first tokens, and drop the rest

    def __init__(
        self,
        group: CacheGroup,
        pool: BlockPool,
        state: RequestState,
        capacity: Capacity,
        publishes: bool,
    ) -> None:
        self.group, self.pool, self.state, self.capacity = group, pool, state, capacity
        self.publishes = publishes  # whether it offers blocks to the prefix cache

    def keys(self, index: int) -> list[BlockKey]:
        """Those of the blocks of one entry, whose last token is in the request's block `index`."""
        digest = self.state.block_hash(index)
        return [(self.group.index, part, digest) for part in range(self.group.entry_blocks)]

    def is_cached(self, index: int) -> bool:
        return None not in map(self.pool.find, self.keys(index))

    # Starting

    def longest_hit(self, limit: int) -> int:
        """The furthest position, up to `limit`, from which the prefix cache lets this kind go on.

        Both are multiples of the block size.
        """
        return limit

    def next_hit(self, hit: int) -> int:
        """The first position after `hit` from which its blocks will let another request go on."""
        return hit + self.capacity.block_size

    def cached_blocks(self, hit: int) -> list[int]:
        """The blocks of the prefix cache that it needs in order to go on from `hit`."""
        return []

    @abstractmethod
    def blocks_needed(self, hit: int) -> int:
        """The new blocks that the whole prefill needs, if it reuses those that it frees."""

    @abstractmethod
    def allocate(self, hit: int, cached: list[int], new: list[int]) -> None:
        """Take over the blocks that were asked for above."""

    # Planning

    def grow(self) -> bool:
        """Allocate what its next chunk needs. Returns False if the pool has run out."""
        return True

    def chunk_end(self, stop: int, ops: list[CacheOp]) -> int:
        """The furthest position, up to `stop`, at which the next prefill chunk may end.

        It may add to `ops`, which the worker runs before this step's chunks.
        """
        return stop

    def least_end(self) -> int:
        """The nearest position at which the next prefill chunk may end."""
        return self.state.planned + 1

    def reach(self, stop: int, spare: int) -> int:
        """The furthest position, up to `stop`, at which the drafts of the planned chunk may end.

        It allocates what they need, as long as that leaves `spare` blocks free.
        """
        return stop

    @abstractmethod
    def view(self, start: int, stop: int) -> object:
        """What the worker needs to run this chunk, as plain data; None if it needs nothing."""

    # Results

    def commit_op(self, op: CacheOp) -> None:  # noqa: B027
        """The step with one of its own ops has succeeded."""

    def commit(self) -> None:  # noqa: B027
        """A chunk has succeeded, and `state.computed` has advanced."""

    def steady_until(self) -> int:
        """A decode chunk that ends before this position needs no call, and keeps the last view.

        It is asked after `commit`.
        """
        return 0

    def roll_back(self) -> None:  # noqa: B027
        """Forget every chunk and op that has been planned and not committed."""

    @abstractmethod
    def free(self) -> None:
        """Return every block to the pool."""
