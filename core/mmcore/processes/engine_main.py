"""One rank of an engine.

It answers its Setup with Ready or Failed. Rank 0 then takes lists of commands, and sends reports.
Every rank sends heartbeats throughout.
"""

from __future__ import annotations

import gc
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from mmcore.background import in_background
from mmcore.child_process import channel_to_parent, receive_setup
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.log import logger
from mmcore.processes.importing import permanent_imports
from mmcore.processes.messages import Command, Failed, HeartbeatMessage, Ready, Setup
from mmcore.processes.step_loop import StepLoop
from mmcore.processes.step_record import StepRecord
from mmcore.worker.rank_info import SERVING, Heartbeat

# After each of a step's hundreds of kernels, a thread that is busy keeps the interpreter this long.
_SWITCH_SECONDS = 0.0001
# Indexing this many tokens for grammars holds the steps up no longer than a time slice or two.
_QUICKLY_INDEXED = 1 << 16
_LULL_SECONDS = 0.25


class EngineProcess:
    def __init__(self) -> None:
        self._channel = channel_to_parent()
        self._setup: Future[Setup] = Future()
        self._record = StepRecord(int(sys.argv[2]))
        self._inbox: SimpleQueue[list[Command]] = SimpleQueue()
        self._heartbeat = Heartbeat()

    def run(self) -> None:
        for work in (self._receive_commands, self._send_heartbeats):
            threading.Thread(target=_until_disconnected, args=(work,), daemon=True).start()
        try:
            serve = self._start()
        except Exception as error:
            if not isinstance(error, StartupError):
                traceback.print_exc()
            why = str(error) if isinstance(error, StartupError) else f"Start-up failed: {error!r}"
            self._channel.send(Failed(self._heartbeat.stage, why))
            serve = threading.Event().wait  # leaving first would make the other ranks fail too
        serve()

    def _start(self) -> Callable[[], object]:
        with permanent_imports():  # meanwhile the frontend finds the model, and sends the Setup
            from mmcore.worker.device import open_device
            from mmcore.worker.lockstep import follow
            from mmcore.worker.startup import start_worker

        setup = self._setup.result()
        args = setup.args
        if setup.rank_info.rank:
            logger.setLevel(max(logger.level, logging.WARNING))
        if setup.source is None:
            open_device(args, setup.rank_info, self._heartbeat, {})
            self._channel.send(Ready(None))
            return threading.Event().wait
        family = Family(args, setup.source.on_this_machine(), quiet=True)
        worker = start_worker(args, family, setup.rank_info, self._heartbeat, setup.predecessor)
        if not setup.rank_info.rank:
            width = worker.info.output_vocab_size
            index = partial(worker.sampler.index_vocabulary, width)
            if setup.predecessor or width > _QUICKLY_INDEXED:  # a successor may never be idle
                index()
            else:
                in_background(self._when_idle, index)
        gc.freeze()  # so that collections during serving do not walk torch's objects
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._heartbeat.enter(SERVING)
        self._channel.send(Ready(worker.info))
        if (group := worker.group) and setup.rank_info.rank:
            return lambda: follow(worker.runner, group, self._heartbeat)
        return lambda: StepLoop(args, worker, self._channel, self._record, self._inbox).run(
            self._heartbeat
        )

    def _when_idle(self, work: Callable[[], None]) -> None:
        """Whoever was waiting for the engine to start goes first."""
        was_idle = False
        while not (was_idle and self._heartbeat.idle):
            was_idle = self._heartbeat.idle
            time.sleep(_LULL_SECONDS)
        work()

    def _receive_commands(self) -> None:
        self._setup.set_result(receive_setup(self._channel))
        while True:
            self._inbox.put(self._channel.receive())

    def _send_heartbeats(self) -> None:
        heartbeat, modules = self._heartbeat, 0
        while True:
            time.sleep(self._setup.result().beat_seconds)
            advanced, heartbeat.advanced = heartbeat.advanced, False
            advanced |= modules != (modules := len(sys.modules))  # importing torch takes a while
            self._channel.send(
                HeartbeatMessage(heartbeat.stage, advanced, heartbeat.idle, heartbeat.waiting)
            )


def _until_disconnected(work: Callable[[], object]) -> None:
    """Whatever ends a thread ends the process, so that the frontend notices and replaces it."""
    try:
        with suppress(EOFError):
            work()
        os._exit(0)
    except BaseException:  # a lost device too
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    _until_disconnected(lambda: EngineProcess().run())
