"""What an engine was doing when it crashed."""

from __future__ import annotations

import mmap
import struct

_MOST_REQUESTS = 1 << 16


class StepRecord:
    """The requests in the engine's latest step, in a mapped file, which survives a crash."""

    SIZE = 8 * (2 + _MOST_REQUESTS)

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def write(self, request_ids: list[int], alone: bool) -> None:
        ids = request_ids[:_MOST_REQUESTS]
        struct.pack_into(f"{2 + len(ids)}q", self._memory, 0, alone, len(ids), *ids)

    def read(self) -> tuple[list[int], bool]:
        """The requests, and whether they were one suspect that was being run alone."""
        alone, count = struct.unpack_from("2q", self._memory)
        return list(struct.unpack_from(f"{count}q", self._memory, 16)), bool(alone)
