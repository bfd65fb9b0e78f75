"""A worker's place among the ranks, and how it shows that it is getting somewhere."""

from __future__ import annotations

from dataclasses import dataclass

STARTING, RENDEZVOUS, LOADING = "start-up", "the rendezvous", "loading"
PROFILING, CAPTURE, SERVING = "memory profiling", "graph capture", "a step"
GLOO_TEST, NCCL_TEST = "the collective test (gloo)", "the collective test (NCCL)"

OUT_OF_STEP = 70  # the exit status of a rank that leaves because of the others


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    rendezvous: str = ""  # torch.distributed's init_method
    device_index: int | None = None
    neighbours: int = 1  # workers on this machine, which on a CPU share its cores and memory


class Heartbeat:
    """Written by the worker's thread, and read by the one that sends heartbeats."""

    def __init__(self) -> None:
        self.stage = STARTING
        self.advanced = False
        self.idle = False
        self.waiting = False  # for other ranks

    def beat(self) -> None:
        self.advanced = True

    def enter(self, stage: str) -> None:
        self.stage, self.advanced = stage, True
