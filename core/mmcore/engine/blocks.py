"""KV blocks: who uses each, and which prefix it holds."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """A block that nobody uses keeps its prefix until its space is needed."""

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self._idle_limit = idle_limit or size
        self._untouched = 0  # blocks from here on have never been used, and cost a CPU no memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, least recently used first
        self._users: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def is_idle(self, block: int) -> bool:
        return block in self._idle

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._untouched < self.size and len(self._idle) < self._idle_limit:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.forget(block)
        self._users[block] = 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash], self._hash_of[block] = block, block_hash

    def forget(self, block: int) -> None:
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
