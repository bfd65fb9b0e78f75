"""Image work in child processes, where a crash or a hang costs one request."""

from __future__ import annotations

import os
import socket
import threading
import time
from dataclasses import replace
from typing import Any

from mmcore.args import EngineArgs
from mmcore.child_process import Channel, Process, describe_exit, send_setup
from mmcore.errors import EngineError
from mmcore.family import Family
from mmcore.inputs.documents import Document, title
from mmcore.inputs.image_work import ImageInfo, LocalImageWork
from mmcore.plugin import ImageOptions
from mmcore.step import Piece

_START_SECONDS = 60
_LEAST_SECONDS = 10  # a plugin may import torch for its first image
_PIXELS_PER_SECOND = 2e6  # far slower than any decoder
_SLOW_SECONDS = 1.0
_PING_SECONDS = 2.0
_SPARES = 4  # started only while every worker is held up by something slow


class _Worker:
    def __init__(self, args: EngineArgs, family: Family) -> None:
        ours, theirs = socket.socketpair()
        self.process, self._channel = Process("mmcore.processes.image_main", theirs), Channel(ours)
        send_setup(self._channel, (args, family.source))
        self.ready = False

    def responds(self) -> bool:
        """Asked before each call, so that no image is blamed for what happened while it idled."""
        try:
            self._wait_until_ready()
            self._channel.send(None, _PING_SECONDS)
            return bool(self._channel.receive(_PING_SECONDS))
        except (EOFError, TimeoutError):
            return False

    def call(self, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        self._wait_until_ready()
        source, *rest = arguments
        if isinstance(source, Document):  # the worker may have its bytes from another page
            reply = self._ask(method, (replace(source, data=b""), *rest), seconds)
            if reply is not None:
                return reply
        return self._ask(method, arguments, seconds)

    def _ask(self, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        self._channel.send((method, arguments), seconds)
        return self._channel.receive(seconds)

    def _wait_until_ready(self) -> None:
        self.ready = self.ready or bool(self._channel.receive(_START_SECONDS))


class ImageWorkers:
    """Only files go to a worker. An image that the caller has opened is the caller's own."""

    def __init__(self, args: EngineArgs, family: Family) -> None:
        self._args, self._family = args, family
        self._local = LocalImageWork(args, family)
        self._usual = max(1, min(16, (os.cpu_count() or 1) // 2))
        self._idle = [_Worker(args, family)] if family.takes_images else []
        self._busy: dict[_Worker, float] = {}  # since when
        self._changed = threading.Condition()
        self._stopped = False

    def count_pages(self, document: Document) -> int:
        count: int = self._call("count_pages", 0, document)
        return count

    def inspect(self, source: Any, number: int, options: ImageOptions) -> ImageInfo:
        inspected: ImageInfo = self._call("inspect", 0, source, number, options)
        return inspected

    def cut(self, source: Any, number: int, inspected: ImageInfo) -> list[Piece]:
        pieces: list[Piece] = self._call("cut", inspected.pixels, source, number, inspected)
        return pieces

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            for worker in [*self._idle, *self._busy]:
                worker.process.kill()

    def _call(self, method: str, pixels: int, *arguments: Any) -> Any:
        if not isinstance(arguments[0], bytes | Document):
            return getattr(self._local, method)(*arguments)
        seconds = max(self._args.step_timeout, _LEAST_SECONDS) + pixels / _PIXELS_PER_SECOND
        for _ in range(2):  # a worker may have been killed for reasons of its own
            worker = self._borrow_sound()
            try:
                reply = worker.call(method, arguments, seconds)
            except EOFError:
                why = (
                    f"the process that was reading it {describe_exit(worker.process.kill(grace=1))}"
                )
                continue
            except TimeoutError:
                worker.process.kill()
                why = f"it was not done after {seconds:.0f} s"
                break
            finally:
                self._give_back(worker)
            if isinstance(reply, Exception):
                raise reply
            return reply
        raise EngineError(f"{title(*arguments[:2])} could not be prepared: {why}.")

    def _borrow_sound(self) -> _Worker:
        for _ in range(len(self._idle)):
            if (worker := self._borrow()).responds():
                return worker
            worker.process.kill()
            self._give_back(worker)
        return self._borrow()

    def _borrow(self) -> _Worker:
        with self._changed:
            while not (self._idle or self._may_start_another() or self._stopped):
                self._changed.wait(_SLOW_SECONDS / 2)
            if self._stopped:
                raise EngineError("The engine has been shut down.")
            worker = self._idle.pop() if self._idle else _Worker(self._args, self._family)
            self._busy[worker] = time.monotonic()
            return worker

    def _may_start_another(self) -> bool:
        all_slow = all(time.monotonic() - since > _SLOW_SECONDS for since in self._busy.values())
        return len(self._busy) < self._usual + (_SPARES if all_slow else 0)

    def _give_back(self, worker: _Worker) -> None:
        with self._changed:
            del self._busy[worker]
            if worker.process.alive:
                self._idle.append(worker)
            self._changed.notify()
