"""The frontend with its engines in other processes, as the server and AsyncLLMEngine use it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from contextvars import copy_context
from typing import Any, TypeVar

from mmcore.api.dispatcher import Dispatcher
from mmcore.api.frontend import Frontend, open_family
from mmcore.api.request_table import RequestTable
from mmcore.api.streams import Job, Streams
from mmcore.args import EngineArgs
from mmcore.engine.request import Request
from mmcore.errors import EngineError, InvalidRequest
from mmcore.inputs.prompts import Prompt
from mmcore.machine import usable_cores
from mmcore.outputs import RequestOutput
from mmcore.processes.image_workers import ImageWorkers
from mmcore.processes.launching import launching_early
from mmcore.processes.replica_pool import ReplicaPool
from mmcore.progress import showing_progress
from mmcore.tokenizing.base import ChatOptions

T = TypeVar("T")

_FEW_CORES = 2
_GREETING = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


class EngineClient:
    def __init__(
        self, args: EngineArgs, threads: int = 256, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Blocks until the model is loaded. `threads` prepare requests, and mostly wait."""
        with launching_early(args):
            self.args, family = args, open_family(args)
            if args.load_format != "dummy":  # a download would look like an engine that is stuck
                with showing_progress(lambda: "the download of the weights"):
                    family.checkpoint.weight_files(family.claim.weights_file)
            self.pool = ReplicaPool(args, family.source)
        # With few cores, an image worker's imports would hold the engine's start up.
        self._image_workers = ImageWorkers(args, family, start=usable_cores() > _FEW_CORES)
        try:
            meanwhile()
            with suppress(InvalidRequest):  # spare the first request these imports
                family.tokenizer.encode_chat(_GREETING, ChatOptions(template=family.chat_template))
            self.frontend = Frontend(
                args, family, self.pool.wait_until_ready(), self._image_workers
            )
            self._image_workers.start()
            if self.frontend.worker_info.asynchronous:
                self._image_workers.serve_gpus(args.tensor_parallel_size * args.data_parallel_size)
        except BaseException:
            self._stop_processes()
            raise
        self.dispatcher = Dispatcher(self.pool.replicas, RequestTable(family.tokenizer))
        self._threads = ThreadPoolExecutor(threads, "mmcore-prepare")
        self.pool.serve(self.dispatcher, self.shutdown)

    @property
    def failure(self) -> str | None:
        """Why it has stopped for good, if it has."""
        return self.dispatcher.failure

    @property
    def unhealthy_reason(self) -> str | None:
        return self.failure or (None if self.pool.healthy else "The engine is being restarted.")

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        def guarded() -> T:
            try:
                return work(*arguments)
            except SystemExit as error:  # asyncio would let it end the program
                raise EngineError("A plugin tried to exit while preparing this request.") from error

        return await asyncio.wrap_future(self._threads.submit(copy_context().run, guarded))

    async def stream(
        self, request_id: str, prompt: Prompt, requests: list[Request], *, aborted: bool = False
    ) -> AsyncGenerator[RequestOutput, None]:
        streams = self.streams([Job(request_id, prompt.text, requests)])
        async with aclosing(streams.outputs(aborted=aborted)) as outputs:
            async for _, output in outputs:
                yield output

    def streams(self, jobs: Iterable[Job], *, for_client: bool = False) -> Streams:
        """For the prompts of one caller."""
        window = self.frontend.window * len(self.pool.replicas)
        return Streams(self.dispatcher, jobs, window, for_client=for_client)

    def shutdown(self, why: str = "The engine has been shut down.") -> None:
        self.dispatcher.close(why)
        self._stop_processes()

    def _stop_processes(self) -> None:
        self.pool.stop()
        self._image_workers.stop()
