"""Keeps requests running on replicas that may be lost: restarts them and resumes the requests."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Protocol

from mmcore.args import EngineArgs
from mmcore.background import in_background
from mmcore.engine.request import EngineOutput, Request
from mmcore.errors import StartupError
from mmcore.family import Source
from mmcore.log import current_request, logger
from mmcore.processes.engine_group import EngineGroup, EngineLost
from mmcore.processes.messages import Added
from mmcore.processes.replica import Replica
from mmcore.processes.routing import Router
from mmcore.processes.stat_logger import StatLogger
from mmcore.step import WorkerInfo

_MOST_FAILED_RESTARTS = 5  # in a row, with no token produced and no request to blame


class Owner(Protocol):
    """Called with the pool's lock held."""

    def deliver(self, updates: list[EngineOutput]) -> None: ...

    def unfinished(self) -> list[Request]:
        """With the tokens that each has produced."""

    def shutdown(self, why: str) -> None: ...


class ReplicaPool:
    """Hold `lock` around `add` and `drop`."""

    def __init__(self, args: EngineArgs, source: Source) -> None:
        self.lock = threading.RLock()
        self.stat_logger = StatLogger()
        self.replicas = [Replica(args, source, n) for n in range(args.data_parallel_size)]
        self._router = Router()
        self._labels: dict[int, str] = {}  # the HTTP request that each one came with
        self._starts = [in_background(replica.start) for replica in self.replicas]

    def wait_until_ready(self) -> WorkerInfo:
        """The smallest replica's limits, so that any request may go to any replica."""
        for start in self._starts:
            start.result()
        workers = [replica.worker for replica in self.replicas if replica.worker]
        return min(workers, key=lambda worker: (worker.capacity.context, worker.capacity.blocks))

    def serve(self, owner: Owner) -> None:
        for replica, start in zip(self.replicas, self._starts, strict=True):
            replica.serving = True
            in_background(self._supervise, owner, replica, start.result())

    @property
    def healthy(self) -> bool:
        return any(r.serving and r.group and r.group.alive for r in self.replicas)

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    def add(self, requests: Sequence[Request]) -> None:
        self._labels.update(dict.fromkeys((r.id for r in requests), current_request.get()))
        self._place(requests)

    def _place(self, requests: Sequence[Request]) -> None:
        """They go to one replica, since they share a prompt. One that is restarting queues them."""
        usable = [r for r in self.replicas if r.serving] or [
            r for r in self.replicas if not r.retired
        ]
        replica = usable[0]
        if len(usable) > 1:
            loads = {r.number: len(r.requests) for r in usable}
            replica = self.replicas[self._router.choose(requests[0], loads)]
        replica.requests.update(request.id for request in requests)
        self.stat_logger.queued(replica.number, requests)
        if replica.serving and replica.group:
            replica.group.send(self._labelled(requests))

    def _labelled(self, requests: Sequence[Request]) -> list[Added]:
        return [Added(request, self._labels[request.id]) for request in requests]

    def _forget(self, replica: Replica, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            replica.requests.remove(request_id)
            del self._labels[request_id]

    def drop(self, request_ids: Sequence[int]) -> None:
        for replica in self.replicas if request_ids else ():
            own = replica.requests.intersection(request_ids)
            self._forget(replica, own)
            if replica.serving and replica.group:
                replica.group.send(sorted(own))

    def stop(self) -> None:
        for replica in self.replicas:
            replica.retire()

    def _supervise(self, owner: Owner, replica: Replica, group: EngineGroup | None) -> None:
        failures = 0
        try:
            while group:
                try:
                    report = group.receive()
                except EngineLost as lost:
                    failures = self._assign_blame(owner, replica, group, str(lost), failures)
                    group = self._restart(owner, replica, str(lost), failures)
                else:
                    with self.lock:  # throughout, so that a stream takes its tokens at once
                        if report.started:
                            self.stat_logger.started(report.started)
                        for updates in report.steps:
                            failures = 0
                            self._deliver(owner, replica, updates)
        except Exception as error:
            logger.error("The engine can no longer be supervised.", exc_info=error)
            owner.shutdown(f"The engine has stopped: {type(error).__name__}: {error}")

    def _deliver(self, owner: Owner, replica: Replica, updates: list[EngineOutput]) -> None:
        with self.lock:
            updates = [u for u in updates if u.request_id in replica.requests]  # others are dropped
            self._forget(replica, (u.request_id for u in updates if u.finish_reason))
            self.stat_logger.advanced(replica.number, updates)
            owner.deliver(updates)

    def _assign_blame(
        self, owner: Owner, replica: Replica, lost: EngineGroup, why: str, failures: int
    ) -> int:
        with self.lock:
            replica.serving = False
            if replica.retired or not replica.requests:
                return failures
            culprit = replica.suspects.judge(*lost.last_step(), set(replica.requests))
            if culprit is not None:
                error = f"This request stops the engine even when it runs alone. {why}"
                self._deliver(
                    owner, replica, [EngineOutput(culprit, finish_reason="error", error=error)]
                )
            self._move_away(owner, replica, suspects_too=False)
            return failures + 1 if culprit is None else 0

    def _restart(
        self, owner: Owner, replica: Replica, why: str, failures: int
    ) -> EngineGroup | None:
        for _ in range(failures, _MOST_FAILED_RESTARTS):
            if replica.retired:
                return None
            logger.warning("%s Restarting the engine; open requests will continue.", why)
            replica.restarts += 1
            try:
                group = replica.start()
            except StartupError as error:
                why = str(error)
                self._move_away(owner, replica, suspects_too=True)
                continue
            with self.lock:
                replica.serving = not replica.retired
                group.send(self._labelled(self._resumable(owner, replica)))
            return group
        logger.error("%s Giving up on it.", why)
        with self.lock:
            replica.retire()
            if all(other.retired for other in self.replicas):
                owner.shutdown(f"The engine keeps failing, and the server must be restarted. {why}")
            self._move_away(owner, replica, suspects_too=True)
        return None

    def _resumable(self, owner: Owner, replica: Replica) -> list[Request]:
        return [replica.suspects.marked(r) for r in owner.unfinished() if r.id in replica.requests]

    def _move_away(self, owner: Owner, replica: Replica, *, suspects_too: bool) -> None:
        """A suspect waits for its own replica if it can, rather than risk a second one."""
        with self.lock:
            if replica.retired or any(other.serving for other in self.replicas):
                for request in self._resumable(owner, replica):
                    if suspects_too or not request.isolated_tokens:
                        replica.requests.remove(request.id)
                        self._place([request])
