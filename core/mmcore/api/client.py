"""The front's side of an engine process: streams each request's results to an event loop."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator
from contextlib import suppress

from mmcore.api.engine_process import EngineProcess
from mmcore.api.front import Front, open_family
from mmcore.args import EngineArgs
from mmcore.engine.request import Request, Update
from mmcore.errors import EngineError, InvalidRequest
from mmcore.inputs.prompts import Prompt
from mmcore.log import logger
from mmcore.outputs import RequestOutput
from mmcore.tokenizing.base import ChatOptions

_GREETING = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


class EngineClient:
    def __init__(self, engine_args: EngineArgs) -> None:
        """Blocks until the model is loaded."""
        family = open_family(engine_args)
        self._process = EngineProcess(engine_args, family.source)
        self._stop_process = weakref.finalize(self, self._process.stop)
        try:
            with suppress(InvalidRequest):  # meanwhile, spare the first request these imports
                family.tokenizer.encode_chat(_GREETING, ChatOptions(template=family.chat_template))
            self.front = Front(engine_args, family, self._process.wait_until_ready())
        except BaseException:
            self._stop_process()
            raise
        self._lock = threading.Lock()  # guards the front, which the process's listener updates
        self._waiters: dict[str, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self.failure: str | None = None
        this = weakref.ref(self)  # the listener must not keep a forgotten engine alive
        self._process.listen(
            lambda updates: engine._on_updates(updates) if (engine := this()) else None,
            lambda why: engine._on_exit(why) if (engine := this()) else None,
        )

    def abort(self, request_id: str) -> None:
        with self._lock:
            self._process.send(self.front.end(request_id, "abort"))
            self._wake([request_id])

    def shutdown(self) -> None:
        self._on_exit("The engine has been shut down.", expected=True)
        self._stop_process()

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
            self._process.send(requests)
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
                    self._process.send(self.front.end(request_id, "abort"))

    def _on_updates(self, updates: list[Update]) -> None:
        with self._lock:
            answers, ended = self.front.apply(updates)
            self._process.send(ended)
            self._wake([answer.request_id for answer in answers])

    def _on_exit(self, why: str, *, expected: bool = False) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = why
            for request_id in list(self.front.answers):
                self.front.end(request_id, "error", why)
            self._wake(list(self._waiters))
        if not expected:
            logger.error("%s", why)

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
