"""The front's side of engines in other processes: takes requests, and wakes who waits for them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

from mmcore.api.answers import Answer
from mmcore.api.frontend import Frontend, open_family
from mmcore.args import EngineArgs
from mmcore.engine.request import EngineOutput, Request
from mmcore.errors import EngineError, InvalidRequest
from mmcore.inputs.prompts import Prompt
from mmcore.outputs import RequestOutput
from mmcore.processes.image_workers import ImageWorkers
from mmcore.processes.replica_pool import ReplicaPool
from mmcore.tokenizing.base import ChatOptions

T = TypeVar("T")

_GREETING = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


class EngineClient:
    def __init__(self, args: EngineArgs, threads: int = 256) -> None:
        """Blocks until the model is loaded. `threads` prepare requests, and mostly wait."""
        family = open_family(args)
        if args.load_format != "dummy":  # a download shows no progress, so the engine makes none
            family.checkpoint.weight_files(family.claim.weights_file)
        self.pool = ReplicaPool(args, family.source)
        self._image_workers = ImageWorkers(args, family)
        try:
            with suppress(InvalidRequest):  # meanwhile, spare the first request these imports
                family.tokenizer.encode_chat(_GREETING, ChatOptions(template=family.chat_template))
            self.frontend = Frontend(
                args, family, self.pool.wait_until_ready(), self._image_workers
            )
        except BaseException:
            self._stop_processes()
            raise
        self.failure: str | None = None  # set once, for good
        self._lock = self.pool.lock  # guards the front too
        self._wakers: dict[str, Callable[[], None]] = {}
        self._threads = ThreadPoolExecutor(threads, "mmcore-prepare")
        self.pool.serve(self)

    @property
    def trouble(self) -> str | None:
        return self.failure or (None if self.pool.healthy else "The engine is being restarted.")

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        def guarded() -> T:
            try:
                return work(*arguments)
            except SystemExit as error:  # asyncio would let it end the program
                raise EngineError("A plugin tried to exit while preparing this request.") from error

        return await asyncio.wrap_future(self._threads.submit(copy_context().run, guarded))

    def submit(
        self, request_id: str, prompt: Prompt, requests: list[Request], wake: Callable[[], None]
    ) -> Answer:
        """`wake` is called from another thread whenever `take` may have something new."""
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            answer = self.frontend.open(request_id, prompt, requests)
            self._wakers[request_id] = wake
            self.pool.add(requests)
            return answer

    def take(self, answer: Answer) -> RequestOutput | None:
        with self._lock:
            return answer.take()

    async def stream(
        self, request_id: str, prompt: Prompt, requests: list[Request], *, aborted: bool = False
    ) -> AsyncGenerator[RequestOutput, None]:
        loop, moved = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(moved.set)

        answer = self.submit(request_id, prompt, requests, wake)
        reasons = ["abort"] * len(requests)
        try:
            if aborted:
                self.abort(request_id)
            while True:
                await moved.wait()
                moved.clear()
                output = self.take(answer)
                if output is None:
                    continue
                for part in output.outputs:
                    reasons[part.index] = part.finish_reason or "abort"
                if output.error:
                    raise EngineError(output.error)
                yield output
                if output.finished:
                    return
        finally:
            with self._lock:
                if not answer.finished:  # else its id may already be another request's
                    self.abort(request_id)
                self.pool.stat_logger.ended(requests, reasons)

    def abort(self, request_id: str, error: str | None = None) -> None:
        with self._lock:
            self.pool.drop(self.frontend.end(request_id, "error" if error else "abort", error))
            if wake := self._wakers.pop(request_id, None):
                wake()

    def shutdown(self, why: str = "The engine has been shut down.") -> None:
        with self._lock:
            self.failure = self.failure or why
            for request_id in list(self.frontend.answers):
                self.abort(request_id, why)
        self._stop_processes()

    def deliver(self, updates: list[EngineOutput]) -> None:
        answers, ended = self.frontend.apply(updates)
        self.pool.drop(ended)
        for answer in answers:
            self._wakers[answer.request_id]()
            if answer.finished:
                del self._wakers[answer.request_id]

    def unfinished(self) -> list[Request]:
        return [
            request for answer in self.frontend.answers.values() for request in answer.resumable()
        ]

    def _stop_processes(self) -> None:
        self.pool.stop()
        self._image_workers.stop()
