"""Starts an engine process and talks to it without ever blocking the caller."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from mmcore.api.channel import Channel
from mmcore.args import EngineArgs
from mmcore.engine.request import Request, Update
from mmcore.errors import StartupError
from mmcore.family import Source
from mmcore.log import logger
from mmcore.worker.step import WorkerInfo


class EngineProcess:
    def __init__(self, args: EngineArgs, source: Source) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "mmcore.api.engine_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C reaches the front only, which then stops this
            )
        self._channel = Channel(ours)
        self._outbox: SimpleQueue[Sequence[Request | int] | None] = SimpleQueue()
        self._channel.send((args, source, logger.getEffectiveLevel()))

    def wait_until_ready(self) -> WorkerInfo:
        try:
            reply: WorkerInfo | StartupError = self._channel.receive()
        except EOFError:
            raise StartupError(f"{self._obituary()} It was still starting.") from None
        if isinstance(reply, StartupError):
            raise reply
        return reply

    def listen(
        self, on_updates: Callable[[list[Update]], None], on_exit: Callable[[str], None]
    ) -> None:
        """Both are called from another thread."""

        def receive() -> None:
            with suppress(EOFError):
                while True:
                    on_updates(self._channel.receive())
            on_exit(self._obituary())

        def transmit() -> None:
            with suppress(EOFError):
                while (commands := self._outbox.get()) is not None:
                    self._channel.send(commands)

        for work in (receive, transmit):
            threading.Thread(target=work, name=f"mmcore-{work.__name__}", daemon=True).start()

    def send(self, commands: Sequence[Request | int]) -> None:
        """Add requests, or drop those with the given ids."""
        if commands:
            self._outbox.put(commands)

    def stop(self) -> None:
        self._outbox.put(None)
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _obituary(self) -> str:
        status = self._process.wait()
        if status == -9:
            return "The engine process was killed, as happens when the machine runs out of memory."
        return f"The engine process ended with status {status}; its log has the cause."
