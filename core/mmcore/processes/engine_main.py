"""The engine process.

It answers its set-up with a WorkerInfo or a StartupError. Then it takes lists of requests to add
and of ids to drop, and sends lists of updates. Heartbeats come in between.
"""

from __future__ import annotations

import gc
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from mmcore.engine.core import EngineCore
from mmcore.engine.request import Request
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.processes.assembly import start_core
from mmcore.processes.child import join_parent
from mmcore.processes.reports import Heartbeat, StepRecord


class EngineProcess:
    def __init__(self) -> None:
        self._channel, (self._args, self._source, self._predecessor, descriptor) = join_parent()
        self._record = StepRecord(descriptor)
        self._inbox: SimpleQueue[list[Request | int]] = SimpleQueue()
        self._core: EngineCore | None = None
        self._advanced = self._idle = False

    def run(self) -> None:
        for work in (self._listen, self._beat):
            threading.Thread(target=_until_disconnected, args=(work,), daemon=True).start()
        try:
            family = Family(self._args, self._source, quiet=True)
            core, worker = start_core(self._args, family, self._predecessor, self._note_progress)
        except StartupError as error:
            self._channel.send(error)
            return
        core.before_launch = self._record.write
        gc.freeze()  # so that collections during serving do not walk torch's objects
        self._channel.send(worker)
        self._core = core
        while True:
            self._take_commands(core)
            if updates := core.step():
                self._channel.send(updates)
            self._advanced = True

    def _take_commands(self, core: EngineCore) -> None:
        while not core.busy or not self._inbox.empty():
            self._idle = True
            commands = self._inbox.get()
            self._idle = False
            for command in commands:
                if isinstance(command, Request):
                    core.add(command)
                else:
                    core.scheduler.remove(command)

    def _note_progress(self) -> None:
        self._advanced = True

    def _listen(self) -> None:
        while True:
            self._inbox.put(self._channel.receive())

    def _beat(self) -> None:
        while True:
            time.sleep(min(0.5, self._args.step_timeout / 8))
            if self._advanced or self._idle:
                self._advanced, beat = False, Heartbeat()
                if self._core:
                    blocks, pieces = self._core.scheduler.blocks, self._core.scheduler.pieces
                    beat = Heartbeat(blocks.size - blocks.available, pieces.pinned_rows)
                self._channel.send(beat)


def _until_disconnected(work: Callable[[], None]) -> None:
    """Whatever ends a thread ends the process, so that the front notices and replaces it."""
    try:
        with suppress(EOFError):
            work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    _until_disconnected(lambda: EngineProcess().run())
