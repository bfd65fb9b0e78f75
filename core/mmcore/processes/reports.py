"""What a front and its engine processes tell each other, besides requests and tokens."""

from __future__ import annotations

import mmap
import struct
from dataclasses import dataclass, field

from mmcore.args import EngineArgs
from mmcore.family import Source
from mmcore.worker.seat import STARTING, Seat
from mmcore.worker.step import WorkerInfo

_MOST_REQUESTS = 1 << 16


@dataclass(frozen=True)
class Setup:
    args: EngineArgs
    source: Source | None  # None: only join the other ranks and test the connection
    predecessor: WorkerInfo | None = None
    seat: Seat = field(default_factory=Seat)

    @property
    def beat_seconds(self) -> float:
        return min(0.5, self.args.step_timeout / 8)


@dataclass(frozen=True)
class Ready:
    worker: WorkerInfo | None


@dataclass(frozen=True)
class Failed:
    stage: str
    why: str


@dataclass(frozen=True)
class Heartbeat:
    stage: str = STARTING
    advanced: bool = False  # since the last one
    idle: bool = False
    waiting: bool = False  # for other ranks
    kv_blocks: int = 0  # in use
    piece_rows: int = 0  # in use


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
