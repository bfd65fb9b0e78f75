"""Puts a worker and a scheduler together in this process."""

from __future__ import annotations

from collections.abc import Callable

from mmcore.args import EngineArgs
from mmcore.engine.core import EngineCore
from mmcore.engine.scheduler import Scheduler
from mmcore.family import Family
from mmcore.worker.step import WorkerInfo


def start_core(
    args: EngineArgs,
    family: Family,
    predecessor: WorkerInfo | None = None,
    on_progress: Callable[[], None] | None = None,
) -> tuple[EngineCore, WorkerInfo]:
    from mmcore.worker.startup import start_worker  # imports torch, which a front process need not

    runner, worker = start_worker(args, family, predecessor, on_progress)
    scheduler = Scheduler(worker.capacity, prefix_caching=args.enable_prefix_caching)
    return EngineCore(scheduler, runner, overlap=worker.asynchronous), worker
