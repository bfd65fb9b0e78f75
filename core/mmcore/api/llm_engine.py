"""An engine that the caller drives a step at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mmcore.api.script_helpers import users_tokenizer
from mmcore.api.stepping import LocalSteps, RemoteSteps
from mmcore.args import EngineArgs
from mmcore.compat.rules import also_takes
from mmcore.compat.table import ABORTS, CALLS
from mmcore.errors import InvalidRequest
from mmcore.inputs.adapters import LoRARequest
from mmcore.outputs import RequestOutput
from mmcore.sampling_params import SamplingParams


class LLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        args = engine_args
        one_device = args.tensor_parallel_size * args.data_parallel_size == 1
        in_process = one_device and args.distributed_executor_backend != "ray"
        self._steps = LocalSteps(args) if in_process else RemoteSteps(args)
        self._frontend = self._steps.frontend

    @classmethod
    @also_takes(CALLS)
    def from_engine_args(cls, engine_args: EngineArgs) -> LLMEngine:
        return cls(engine_args)

    @also_takes(CALLS)
    def add_request(
        self,
        request_id: str,
        prompt: Any = None,
        params: SamplingParams | None = None,
        *,
        inputs: Any = None,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> None:
        """Queue a request, or raise InvalidRequest. `inputs` is an older name of `prompt`."""
        if (prompt is None) == (inputs is None):
            raise InvalidRequest("Give the prompt once, as prompt= or as inputs=.", "prompt")
        if params is None:
            params = self._frontend.family.sampling_defaults.params()
        prompt = inputs if prompt is None else prompt
        origin = self._frontend.admission.new_origin(priority)
        prepared = self._frontend.prepare(prompt, params, None, origin, lora_request)
        self._steps.add(request_id, *prepared)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Check an adapter ahead of its first request, or raise InvalidRequest."""
        return self._frontend.admission.adapters.find(lora_request) is not None

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the requests that it moved on."""
        return self._steps.step()

    @also_takes(ABORTS)
    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Free what the requests hold. They give no more output; unknown ids are ignored."""
        many = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        for one in list(request_id) if many else [request_id]:
            self._steps.abort(one)  # type: ignore[arg-type]

    def has_unfinished_requests(self) -> bool:
        return len(self._steps) > 0

    def get_num_unfinished_requests(self) -> int:
        return len(self._steps)

    def get_tokenizer(self) -> Any:
        return users_tokenizer(self._frontend.family)
