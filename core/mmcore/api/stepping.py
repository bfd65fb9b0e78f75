"""What is behind LLMEngine: an engine in this process, or engines in others."""

from __future__ import annotations

import threading
import weakref

from mmcore.api.answers import Answer
from mmcore.api.client import EngineClient
from mmcore.api.frontend import Frontend, open_family
from mmcore.args import EngineArgs
from mmcore.engine.request import Request
from mmcore.errors import InvalidRequest
from mmcore.inputs.image_work import LocalImageWork
from mmcore.inputs.prompts import Prompt
from mmcore.outputs import RequestOutput
from mmcore.processes.assembly import core_for

_STEP_SECONDS = 0.5  # a step that has nothing to report returns after this long


class LocalSteps:
    def __init__(self, args: EngineArgs) -> None:
        from mmcore.worker.startup import start_worker

        family = open_family(args)
        worker = start_worker(args, family)
        self.core = core_for(args, worker)
        self.frontend = Frontend(args, family, worker.info, LocalImageWork(args, family))

    def __len__(self) -> int:
        return len(self.frontend.answers)

    def add(self, request_id: str, prompt: Prompt, requests: list[Request]) -> None:
        self.frontend.open(request_id, prompt, requests)
        for request in requests:
            self.core.add(request)

    def step(self) -> list[RequestOutput]:
        answers, ended = self.frontend.apply(self.core.step())
        self._drop(ended)
        return [output for answer in answers if (output := answer.take())]

    def abort(self, request_id: str) -> None:
        self._drop(self.frontend.end(request_id, "abort"))

    def _drop(self, engine_ids: list[int]) -> None:
        for engine_id in engine_ids:
            self.core.scheduler.remove(engine_id)


class RemoteSteps:
    """The engines run on by themselves, so a step collects whatever has come since the last."""

    def __init__(self, args: EngineArgs) -> None:
        self._client = EngineClient(args)
        weakref.finalize(self, self._client.shutdown)
        self.frontend = self._client.frontend
        self._answers: dict[str, Answer] = {}
        self._moved = threading.Event()

    def __len__(self) -> int:
        return len(self._answers)

    def add(self, request_id: str, prompt: Prompt, requests: list[Request]) -> None:
        if request_id in self._answers:
            raise InvalidRequest(f"The request id {request_id!r} is in use. Choose another.")
        self._answers[request_id] = self._client.submit(
            request_id, prompt, requests, self._moved.set
        )

    def step(self) -> list[RequestOutput]:
        if not self._answers or not self._moved.wait(_STEP_SECONDS):
            return []
        self._moved.clear()
        outputs = [o for answer in self._answers.values() if (o := self._client.take(answer))]
        for output in outputs:
            if output.finished:
                del self._answers[output.request_id]
        return outputs

    def abort(self, request_id: str) -> None:
        self._answers.pop(request_id, None)
        self._client.abort(request_id)
