"""Starts an engine's ranks on this machine."""

from __future__ import annotations

import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from mmcore.args import EngineArgs
from mmcore.child_process import Channel, Process
from mmcore.processes.step_record import StepRecord
from mmcore.worker.rank_info import RankInfo


class RankProcess(Protocol):
    @property
    def alive(self) -> bool: ...

    @property
    def suspended(self) -> bool: ...

    def kill(self, grace: float = 0) -> int | None:
        """Its exit status; None if that cannot be learnt."""

    def last_step(self) -> tuple[list[int], bool]: ...


@dataclass(frozen=True)
class Rank:
    rank_info: RankInfo
    process: RankProcess
    channel: Channel


@dataclass(frozen=True)
class Launch:
    ranks: Sequence[Rank]
    clean_up: Callable[[], None]


# From the arguments, the replica's number and additions to the environment.
Launcher = Callable[[EngineArgs, int, Mapping[str, str]], Launch]

# The launches that no replica has taken yet, by its number.
_early: ContextVar[dict[int, Launch] | None] = ContextVar("early_launches", default=None)


class LocalRankProcess(Process):
    def __init__(self, connection: socket.socket, environment: Mapping[str, str]) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(StepRecord.SIZE)
            self._record = StepRecord(file.fileno())
            super().__init__(
                "mmcore.processes.engine_main", connection, [file.fileno()], environment
            )

    def last_step(self) -> tuple[list[int], bool]:
        return self._record.read()


def launch_locally(args: EngineArgs, replica: int, environment: Mapping[str, str]) -> Launch:
    size, workers = args.tensor_parallel_size, args.tensor_parallel_size * args.data_parallel_size
    if size > 1:  # nothing listens beyond this machine, whatever its name resolves to
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment = {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            **environment,
        }
    ranks, folder = [], ""
    with ExitStack() as started:  # undone if a later rank cannot be started
        if size > 1:
            folder = tempfile.mkdtemp(prefix="mmcore-")
            started.callback(shutil.rmtree, folder, ignore_errors=True)
        for rank in range(size):
            ours, theirs = socket.socketpair()
            with theirs:
                channel, process = Channel(ours), LocalRankProcess(theirs, environment)
            started.callback(process.kill)
            rank_info = RankInfo(
                rank, size, f"file://{folder}/rendezvous", replica * size + rank, workers
            )
            ranks.append(Rank(rank_info, process, channel))
        return Launch(ranks, started.pop_all().close)


@contextmanager
def launching_early(args: EngineArgs) -> Iterator[None]:
    """Starts the ranks now, so that they import torch while this process finds the model.

    The replicas that this thread builds inside the block take them. Any others are stopped.
    """
    if _early.get() is not None or args.distributed_executor_backend == "ray":
        yield
        return
    launches: dict[int, Launch] = {}
    token = _early.set(launches)
    try:
        with suppress(OSError):  # the replica tries again, and says why it cannot
            for replica in range(args.data_parallel_size):
                launches[replica] = launch_locally(args, replica, {})
        yield
    finally:
        _early.reset(token)
        for launch in launches.values():
            launch.clean_up()


def take_early_launch(replica: int) -> Launch | None:
    return (_early.get() or {}).pop(replica, None)
