"""An engine that runs in the caller's process, a step at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mmcore.api.front import Front, open_family
from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.inputs.image_work import LocalImageWork
from mmcore.outputs import RequestOutput
from mmcore.processes.assembly import start_core
from mmcore.sampling_params import SamplingParams


class LLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        family = open_family(engine_args)
        family.tokenizer  # noqa: B018  # if it is broken, say so before loading the weights
        self._core, worker = start_core(engine_args, family)
        self._front = Front(engine_args, family, worker, LocalImageWork(engine_args, family))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLMEngine:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: Any = None,
        params: SamplingParams | None = None,
        *,
        inputs: Any = None,
    ) -> None:
        """Queue a request, or raise InvalidRequest. `inputs` is an older name of `prompt`."""
        if (prompt is None) == (inputs is None):
            raise InvalidRequest("Give the prompt once, as prompt= or as inputs=.", "prompt")
        if params is None:
            params = SamplingParams(**self._front.sampling_defaults)
        built, requests = self._front.prepare(inputs if prompt is None else prompt, params)
        self._front.open(request_id, built, requests)
        for request in requests:
            self._core.add(request)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the requests that it moved on."""
        answers, ended = self._front.apply(self._core.step())
        self._drop(ended)
        return [output for answer in answers if (output := answer.take())]

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Free what the requests hold. They give no more output; unknown ids are ignored."""
        many = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        for one in list(request_id) if many else [request_id]:
            self._drop(self._front.end(one, "abort"))  # type: ignore[arg-type]

    def has_unfinished_requests(self) -> bool:
        return bool(self._front.answers)

    def get_num_unfinished_requests(self) -> int:
        return len(self._front.answers)

    def _drop(self, engine_ids: list[int]) -> None:
        for engine_id in engine_ids:
            self._core.scheduler.remove(engine_id)
