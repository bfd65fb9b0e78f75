"""The front's handle on one engine process."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from mmcore.args import EngineArgs
from mmcore.engine.request import Request, Update
from mmcore.errors import StartupError
from mmcore.family import Source
from mmcore.processes.child import Child
from mmcore.processes.reports import Heartbeat, StepRecord
from mmcore.worker.step import WorkerInfo

_IMPORT_SECONDS = 60  # a start shows no progress until torch has been imported


class EngineLost(Exception):
    """The process has died, or was stuck and has been killed."""


class EngineHandle:
    def __init__(
        self, args: EngineArgs, source: Source, predecessor: WorkerInfo | None = None
    ) -> None:
        self._patience = args.step_timeout
        self._outbox: SimpleQueue[Sequence[Request | int] | None] = SimpleQueue()
        with tempfile.TemporaryFile() as file:
            file.truncate(StepRecord.SIZE)
            self.last_step = StepRecord(file.fileno())
            setup = (args, source, predecessor, file.fileno())
            self._child = Child("mmcore.processes.engine_main", *setup, files=[file.fileno()])
        threading.Thread(target=self._transmit, name="mmcore-transmit", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._child.alive

    def wait_until_ready(self) -> WorkerInfo:
        try:
            while isinstance(reply := self._receive(self._patience + _IMPORT_SECONDS), Heartbeat):
                pass
        except EngineLost as lost:
            raise StartupError(f"{lost} It was still starting; the log has any cause.") from None
        if isinstance(reply, WorkerInfo):
            return reply
        self.stop()
        raise reply

    def receive(self) -> list[Update] | Heartbeat:
        message: list[Update] | Heartbeat = self._receive(self._patience)
        return message

    def send(self, commands: Sequence[Request | int]) -> None:
        """Add requests, or drop those with the given ids. Never blocks."""
        if commands:
            self._outbox.put(commands)

    def stop(self) -> str:
        self._outbox.put(None)
        return self._child.kill()

    def _receive(self, patience: float) -> Any:
        try:
            return self._child.channel.receive(patience)
        except EOFError:
            raise EngineLost(f"The engine process {self.stop()}.") from None
        except TimeoutError:
            self.stop()
            raise EngineLost(f"The engine process made no progress for {patience:g} s.") from None

    def _transmit(self) -> None:
        with suppress(EOFError):
            while (commands := self._outbox.get()) is not None:
                self._child.channel.send(commands)
