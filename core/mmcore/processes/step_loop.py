"""Rank 0's loop: takes the frontend's commands, runs steps, and reports."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from mmcore.args import EngineArgs
from mmcore.child_process import Channel
from mmcore.engine.request import EngineOutput
from mmcore.log import current_request
from mmcore.processes.gathering import may_gather
from mmcore.processes.inbox import Inbox
from mmcore.processes.local_engine import build_engine_core
from mmcore.processes.messages import (
    AddRequest,
    Command,
    EngineCounters,
    EngineLoad,
    Report,
    SetPaused,
)
from mmcore.processes.step_record import StepRecord
from mmcore.worker.rank_info import Heartbeat

if TYPE_CHECKING:
    from mmcore.worker.startup import Worker


class StepLoop:
    def __init__(
        self,
        args: EngineArgs,
        worker: Worker,
        channel: Channel,
        record: StepRecord,
        queue: SimpleQueue[list[Command]],
    ) -> None:
        self._channel, self._record = channel, record
        self._encoder = worker.runner.encoder
        self._start_up_seconds = self._encoder.seconds
        self._core = build_engine_core(args, worker)
        self._core.before_launch = self._before_launch
        self._log_ids: dict[int, str] = {}
        self._unstarted: set[int] = set()
        self._in_step = 0
        self._reported = EngineLoad(), EngineCounters()
        self._shares_cores = not worker.info.asynchronous
        self._unsent: list[list[EngineOutput]] = []
        self._last_sent = 0.0
        compile_grammar = partial(worker.sampler.compile, width=worker.info.output_vocab_size)
        self._inbox = Inbox(queue, worker.sampler.has_compiled, compile_grammar)
        if self._shares_cores and not worker.group:  # ranks cannot leave a step one by one
            slices, callers = worker.runner.time_slices, self._core.scheduler.callers
            slices.newcomer_waits = partial(self._inbox.has_newcomer, callers)
            slices.share_cores()

    def run(self, heartbeat: Heartbeat) -> None:
        while True:
            while self._inbox.has_commands() or not self._core.busy:
                heartbeat.idle = True
                commands = self._inbox.take()
                heartbeat.idle = False
                self._handle_commands(commands)
                del commands  # or their pixels would stay until the next ones come
            outputs = self._core.step()
            for output in outputs:
                if output.finish_reason:
                    self._forget(output.request_id)
            self._unsent += [outputs] if outputs else []
            if not self._can_wait(outputs):
                self._report()
            heartbeat.beat()

    def _can_wait(self, outputs: list[EngineOutput]) -> bool:
        """Only in the middle of answers, and only if the next step will be as short as this one."""
        return (
            self._shares_cores
            and may_gather(len(outputs), len(self._unsent), time.monotonic() - self._last_sent)
            and len(outputs) == self._in_step
            and not any(o.finish_reason or o.cached_tokens is not None for o in outputs)
        )

    def _handle_commands(self, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, AddRequest):
                self._log_ids[command.request.id] = command.log_id
                self._unstarted.add(command.request.id)
                self._core.add(command.request)
            elif isinstance(command, SetPaused):
                self._core.scheduler.callers.set_paused(*command)
            else:
                self._forget(command)
                self._core.scheduler.remove(command)
        self._report()

    def _forget(self, request_id: int) -> None:
        self._log_ids.pop(request_id, None)
        self._unstarted.discard(request_id)

    def _before_launch(self, request_ids: list[int], alone: bool) -> None:
        self._record.write(request_ids, alone)
        self._in_step = len(request_ids)
        current_request.set(self._log_ids.get(request_ids[0], "") if self._in_step == 1 else "")
        if self._unstarted and (started := self._unstarted.intersection(request_ids)):
            self._unstarted -= started
            self._report(started)

    def _report(self, started: Collection[int] = ()) -> None:
        steps, self._unsent = self._unsent, []
        scheduler = self._core.scheduler
        blocks, pieces, drafts = scheduler.cache.pool, scheduler.piece_cache, scheduler.drafts
        running = min(self._in_step, len(scheduler.callers.running))
        seconds = self._encoder.seconds - self._start_up_seconds
        figures = (
            EngineLoad(running, blocks.size - blocks.available, pieces.pinned_rows),
            EngineCounters(
                *(scheduler.preemptions, pieces.queries, pieces.hits, seconds),
                *(drafts.drafts, drafts.draft_tokens, drafts.accepted_tokens),
                Counter({n: count for n, count in enumerate(drafts.accepted_by_position) if count}),
            ),
        )
        if steps or started or figures != self._reported:
            self._reported, self._last_sent = figures, time.monotonic()
            self._channel.send(Report(steps, started, *figures))
