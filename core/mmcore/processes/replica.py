"""One copy of the model: starts its ranks, and starts them another way if that hangs."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from mmcore.args import EngineArgs
from mmcore.errors import StartupError
from mmcore.family import Source
from mmcore.log import logger
from mmcore.processes.engine_group import EngineLost, EngineProcesses
from mmcore.processes.launching import Launcher, launch_locally, take_early_launch
from mmcore.processes.messages import Command, EngineCounters, EngineLoad, Setup
from mmcore.step import WorkerInfo
from mmcore.worker import rank_info as stages

_NO_PEER_TO_PEER = "NCCL_P2P_DISABLE"
_NETWORK = "Check that the ranks can reach each other, or set GLOO_SOCKET_IFNAME."
_REMEDIES = {
    stages.RENDEZVOUS: _NETWORK,
    stages.GLOO_TEST: _NETWORK,
    stages.NCCL_TEST: (
        "Run `mmcore doctor` with NCCL_DEBUG=INFO. In a container, enlarge /dev/shm or "
        "set NCCL_SHM_DISABLE=1; across machines, set NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1."
    ),
}
_OTHER_REMEDY = "The log above has any cause. If the machine is only slow, raise --step-timeout."


class Replica:
    def __init__(self, args: EngineArgs, source: Source | None, number: int = 0) -> None:
        self.number = number
        self.worker_info: WorkerInfo | None = None
        self.group: EngineProcesses | None = None
        self.serving = False  # whether `group` has been sent the requests assigned to it
        self.retired = False  # for good
        self.restarts = 0
        self.environment: dict[str, str] = {}
        self._args, self._source = args, source
        self._early_launch = take_early_launch(number)
        self._earlier_counters = EngineCounters()  # of the groups that were lost
        self._lock = threading.RLock()

    @property
    def load(self) -> EngineLoad:
        return self.group.load if self.serving and self.group else EngineLoad()

    @property
    def counters(self) -> EngineCounters:
        with self._lock:
            latest = self.group.counters if self.group else EngineCounters()
            return EngineCounters(*map(operator.add, self._earlier_counters, latest))

    def start(self) -> EngineProcesses:
        """Blocks until it is ready. What had to be turned off stays off for later starts."""
        while True:
            early, self._early_launch = self._early_launch, None
            launch = early or _launcher(self._args)(self._args, self.number, self.environment)
            with self._lock:
                group = EngineProcesses(launch, Setup(self._args, self._source, self.worker_info))
                self._earlier_counters, self.group = self.counters, group
                if self.retired:
                    group.stop()
            try:
                self.worker_info = group.wait_until_ready()
                return group
            except EngineLost as lost:
                if self.retired or not self._try_another_way(lost):
                    remedy = _REMEDIES.get(lost.stage, "" if lost.reported else _OTHER_REMEDY)
                    raise StartupError(f"{lost} {remedy}".strip()) from None

    def send(self, commands: Sequence[Command]) -> None:
        """Never blocks. A replica that is restarting is sent its requests once it is ready."""
        if self.serving and self.group:
            self.group.send(commands)

    def retire(self) -> None:
        with self._lock:
            self.retired, self.serving = True, False
        if self.group:
            self.group.stop()

    def _try_another_way(self, lost: EngineLost) -> bool:
        if lost.killed and self.worker_info:  # this way has worked before
            return False
        peer_to_peer = {**os.environ, **self.environment}.get(_NO_PEER_TO_PEER) != "1"
        if lost.stage == stages.NCCL_TEST and peer_to_peer:
            self.environment[_NO_PEER_TO_PEER] = "1"
            logger.warning("%s Starting again without peer-to-peer (%s=1).", lost, _NO_PEER_TO_PEER)
            return True
        if lost.stage == stages.CAPTURE and not self._args.enforce_eager:
            self._args = replace(self._args, enforce_eager=True)
            logger.warning("%s Starting again without graphs.", lost)
            return True
        return False


def _launcher(args: EngineArgs) -> Launcher:
    if args.distributed_executor_backend != "ray":
        return launch_locally
    from mmcore.processes.ray_launching import launch_on_ray

    return launch_on_ray
