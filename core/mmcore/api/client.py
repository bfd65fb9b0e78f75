"""The front's side of an engine process: streams results, and resumes them after a crash."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from mmcore.api.front import Front, open_family
from mmcore.args import EngineArgs
from mmcore.engine.request import Request, Update
from mmcore.errors import EngineError, InvalidRequest, StartupError
from mmcore.inputs.prompts import Prompt
from mmcore.log import logger
from mmcore.outputs import RequestOutput
from mmcore.processes.engine_handle import EngineHandle, EngineLost
from mmcore.processes.image_workers import ImageWorkers
from mmcore.processes.reports import Heartbeat
from mmcore.processes.suspects import Suspects
from mmcore.tokenizing.base import ChatOptions

T = TypeVar("T")

_GREETING = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
_FRUITLESS_RESTARTS = 5  # in a row, with no token produced and no request to blame


class EngineClient:
    def __init__(self, args: EngineArgs, threads: int = 256) -> None:
        """Blocks until the model is loaded. `threads` prepare requests, and mostly wait."""
        self._args, family = args, open_family(args)
        if args.load_format != "dummy":  # a download shows no progress, so the engine makes none
            family.checkpoint.weight_files(family.claim.weights_file)
        self._engine = EngineHandle(args, family.source)
        self._image_workers = ImageWorkers(args, family)
        try:
            with suppress(InvalidRequest):  # meanwhile, spare the first request these imports
                family.tokenizer.encode_chat(_GREETING, ChatOptions(template=family.chat_template))
            self.front = Front(args, family, self._engine.wait_until_ready(), self._image_workers)
        except BaseException:
            self._stop_processes()
            raise
        self.restarts = 0
        self.load = Heartbeat()
        self.failure: str | None = None  # set once, for good
        self._restarting = False
        self._lock = threading.RLock()  # guards the front, which the supervisor updates
        self._waiters: dict[str, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self._threads = ThreadPoolExecutor(threads, "mmcore-prepare")
        self._suspects, self._fruitless = Suspects(), 0
        threading.Thread(target=self._supervise, name="mmcore-supervise", daemon=True).start()

    @property
    def trouble(self) -> str | None:
        restarting = self._restarting or not self._engine.alive
        return self.failure or ("The engine is being restarted." if restarting else None)

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        def guarded() -> T:
            try:
                return work(*arguments)
            except SystemExit as error:  # asyncio would let it end the program
                raise EngineError("A plugin tried to exit while preparing this request.") from error

        return await asyncio.wrap_future(self._threads.submit(guarded))

    async def stream(
        self, request_id: str, prompt: Prompt, requests: list[Request], *, aborted: bool = False
    ) -> AsyncGenerator[RequestOutput, None]:
        moved = asyncio.Event()
        waiter = asyncio.get_running_loop(), moved
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            answer = self.front.open(request_id, prompt, requests)
            self._waiters[request_id] = waiter
            self._send(requests)
        try:
            if aborted:
                self.abort(request_id)
            while True:
                await moved.wait()
                moved.clear()
                with self._lock:
                    output = answer.take()
                if output and output.error:
                    raise EngineError(output.error)
                if output:
                    yield output
                    if output.finished:
                        return
        finally:
            with self._lock:
                if self._waiters.get(request_id) is waiter:
                    del self._waiters[request_id]
                    self._send(self.front.end(request_id, "abort"))

    def abort(self, request_id: str) -> None:
        with self._lock:
            self._send(self.front.end(request_id, "abort"))
            self._wake([request_id])

    def shutdown(self, why: str = "The engine has been shut down.") -> None:
        with self._lock:
            self.failure = self.failure or why
            for request_id in list(self.front.answers):
                self.front.end(request_id, "error", why)
            self._wake(list(self._waiters))
            self._stop_processes()

    def _stop_processes(self) -> None:
        self._engine.stop()
        self._image_workers.stop()

    def _send(self, commands: list[Request] | list[int]) -> None:
        if not self._restarting:  # the next engine is told of whatever is unfinished by then
            self._engine.send(commands)

    def _supervise(self) -> None:
        try:
            while not self.failure:
                try:
                    message = self._engine.receive()
                except EngineLost as lost:
                    self._restart(str(lost))
                else:
                    if isinstance(message, Heartbeat):
                        self.load = message
                    else:
                        self._deliver(message)
        except Exception as error:
            logger.error("The engine can no longer be supervised.", exc_info=error)
            self.shutdown(f"The engine has stopped: {type(error).__name__}: {error}")

    def _deliver(self, updates: list[Update]) -> None:
        with self._lock:
            self._fruitless = 0
            answers, ended = self.front.apply(updates)
            self._send(ended)
            self._wake([answer.request_id for answer in answers])

    def _restart(self, why: str) -> None:
        with self._lock:
            self._restarting = True
            unfinished = {request.id for request in self._unfinished()}
            culprit = self._suspects.judge(*self._engine.last_step.read(), unfinished)
            self._fruitless += bool(unfinished)
            if culprit is not None:
                error = f"This request stops the engine even when it runs alone. {why}"
                self._deliver([Update(culprit, finish_reason="error", error=error)])
        while self._fruitless <= _FRUITLESS_RESTARTS:
            with self._lock:
                if self.failure:
                    return
                logger.warning("%s Restarting it; open requests will continue.", why)
                self.restarts += 1
                self._engine = EngineHandle(self._args, self.front.family.source, self.front.worker)
            try:
                self._engine.wait_until_ready()
            except StartupError as error:
                why, self._fruitless = str(error), self._fruitless + 1
                continue
            with self._lock:
                self._restarting = False
                self._send([*map(self._suspects.marked, self._unfinished())])
            return
        logger.error("%s Giving up.", why)
        self.shutdown(f"The engine keeps failing, and the server must be restarted. {why}")

    def _unfinished(self) -> list[Request]:
        return [request for answer in self.front.answers.values() for request in answer.resumable()]

    def _wake(self, request_ids: list[str]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for loop, event in filter(None, map(self._waiters.get, request_ids)):
            by_loop.setdefault(loop, []).append(event)
        for loop, events in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
