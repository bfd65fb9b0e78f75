"""An engine for asyncio programs. The model runs in a child process."""

from __future__ import annotations

import weakref
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, closing
from typing import Any

from mmcore.api.client import EngineClient
from mmcore.api.script_helpers import users_tokenizer
from mmcore.args import EngineArgs
from mmcore.compat.rules import also_takes
from mmcore.compat.table import CALLS
from mmcore.errors import EngineError
from mmcore.inputs.adapters import LoRARequest
from mmcore.inputs.budget import Reservations
from mmcore.outputs import RequestOutput
from mmcore.sampling_params import SamplingParams


class AsyncLLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        """Blocks until the model is loaded."""
        self._client = EngineClient(engine_args)
        weakref.finalize(self, self._client.shutdown)
        self._preparing: dict[str, bool] = {}  # whether each has been aborted meanwhile

    @classmethod
    @also_takes(CALLS)
    def from_engine_args(cls, engine_args: EngineArgs) -> AsyncLLMEngine:
        return cls(engine_args)

    @also_takes(CALLS)
    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as they grow. Leaving the loop early, or cancelling it, aborts the request.

        Raises InvalidRequest before the first result, or EngineError if the request fails.
        """
        client, reservations = self._client, Reservations()
        origin = client.frontend.admission.new_origin(priority)
        with closing(reservations):
            self._preparing[request_id] = False
            try:
                prepared = await client.in_thread(
                    client.frontend.prepare,
                    prompt,
                    sampling_params,
                    reservations,
                    origin,
                    lora_request,
                )
            finally:
                aborted = self._preparing.pop(request_id, False)
            async with aclosing(client.stream(request_id, *prepared, aborted=aborted)) as outputs:
                async for output in outputs:
                    yield output

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Check an adapter ahead of its first request, or raise InvalidRequest."""
        find = self._client.frontend.admission.adapters.find
        return await self._client.in_thread(find, lora_request) is not None

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The requests' streams end with the finish reason "abort". Unknown ids are ignored."""
        for one in [request_id] if isinstance(request_id, str) else request_id:
            if one in self._preparing:
                self._preparing[one] = True
            self._client.dispatcher.abort(one)

    async def check_health(self) -> None:
        """Raises EngineError while the engine is being restarted, or once it has stopped."""
        if unhealthy_reason := self._client.unhealthy_reason:
            raise EngineError(unhealthy_reason)

    def get_tokenizer(self) -> Any:
        return users_tokenizer(self._client.frontend.family)

    def shutdown(self) -> None:
        self._client.shutdown()
