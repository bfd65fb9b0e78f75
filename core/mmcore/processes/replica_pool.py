"""Starts the replicas, reads their reports, and restarts any that is lost. It holds no requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Protocol

from mmcore.args import EngineArgs
from mmcore.background import in_background
from mmcore.errors import StartupError
from mmcore.family import Source
from mmcore.log import logger
from mmcore.processes.engine_group import EngineLost, EngineProcesses
from mmcore.processes.messages import Report
from mmcore.processes.replica import Replica
from mmcore.step import WorkerInfo

_MOST_FAILED_RESTARTS = 5  # in a row, with no token produced and no request to blame


class Crash(Enum):
    WHILE_IDLE = auto()
    BY_A_REQUEST = auto()
    UNEXPLAINED = auto()


class ReplicaListener(Protocol):
    """Each replica's own thread calls these, and holds no lock."""

    def on_ready(self, replica: Replica) -> None:
        """It has started or restarted, and knows of no request."""

    def on_report(self, report: Report) -> None: ...

    def on_crash(self, replica: Replica, why: str, in_step: Sequence[int], alone: bool) -> Crash:
        """`in_step` has the requests of its last step; with `alone`, one suspect by itself."""

    def on_failed_start(self, replica: Replica) -> None: ...

    def on_given_up(self, replica: Replica, why: str) -> None:
        """It will not be started again. The listener marks it as retired."""


class ReplicaPool:
    def __init__(self, args: EngineArgs, source: Source) -> None:
        self.replicas = [Replica(args, source, n) for n in range(args.data_parallel_size)]
        self._starts = [in_background(replica.start) for replica in self.replicas]

    def wait_until_ready(self) -> WorkerInfo:
        """The smallest replica's limits, so that any request may go to any replica."""
        for start in self._starts:
            start.result()
        workers = [replica.worker_info for replica in self.replicas if replica.worker_info]
        return min(workers, key=lambda worker: (worker.capacity.context, worker.capacity.blocks))

    def serve(self, listener: ReplicaListener, shut_down: Callable[[str], None]) -> None:
        """`shut_down` is called, with the cause, if no request can be served any more."""
        for replica, start in zip(self.replicas, self._starts, strict=True):
            listener.on_ready(replica)
            in_background(self._supervise, listener, shut_down, replica, start.result())

    @property
    def healthy(self) -> bool:
        return any(r.serving and r.group and r.group.alive for r in self.replicas)

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    def stop(self) -> None:
        for replica in self.replicas:
            replica.retire()

    def _supervise(
        self,
        listener: ReplicaListener,
        shut_down: Callable[[str], None],
        replica: Replica,
        group: EngineProcesses | None,
    ) -> None:
        failures = 0
        try:
            while group:
                try:
                    report = group.receive()
                except EngineLost as lost:
                    crash = listener.on_crash(replica, str(lost), *group.last_step())
                    if crash is not Crash.WHILE_IDLE:
                        failures = failures + 1 if crash is Crash.UNEXPLAINED else 0
                    group = _restart(listener, replica, str(lost), failures)
                else:
                    failures = 0 if report.steps else failures
                    listener.on_report(report)
        except Exception as error:
            logger.error("The engine can no longer be supervised.", exc_info=error)
            shut_down(f"The engine has stopped: {type(error).__name__}: {error}")
        if all(other.retired for other in self.replicas):
            shut_down("The engine has stopped.")


def _restart(
    listener: ReplicaListener, replica: Replica, why: str, failures: int
) -> EngineProcesses | None:
    for _ in range(failures, _MOST_FAILED_RESTARTS):
        if replica.retired:
            return None
        logger.warning("%s Restarting the engine; open requests will continue.", why)
        replica.restarts += 1
        try:
            group = replica.start()
        except StartupError as error:
            why = str(error)
            listener.on_failed_start(replica)
        else:
            listener.on_ready(replica)
            return group
    logger.error("%s Giving up on it.", why)
    listener.on_given_up(replica, why)
    return None
