"""What the chat and completion routes share: running prompts, usage, and the envelope."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import chain

from starlette.responses import Response

from mmcore.api.client import EngineClient
from mmcore.api.streams import Job
from mmcore.errors import InvalidRequest
from mmcore.inputs.adapters import LoRARequest
from mmcore.inputs.admission import short_salt
from mmcore.inputs.budget import Reservations
from mmcore.inputs.prompts import Prompt
from mmcore.outputs import CompletionOutput, Logprob, RequestOutput
from mmcore.sampling_params import SamplingParams
from mmcore.server.guard import Limits
from mmcore.server.lazy_json import Mapped
from mmcore.server.protocol import GenerationBody
from mmcore.server.transport import Json, json_response
from mmcore.server.truncation import truncated
from mmcore.server.writing import EventStream, LargeEvent, LargeJson

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# An answer or an event with more is encoded in parts, so that it holds no other stream up.
_SCORES_AT_ONCE, _TOKENS_AT_ONCE = 16, 8192


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def prompt_logprobs(output: RequestOutput, *, repeated: bool = False) -> Mapped | None:
    def entries(scores: dict[int, Logprob] | None) -> Json | None:
        if not scores:
            return None
        return {str(i): {**vars(p), "logprob": finite(p.logprob)} for i, p in scores.items()}

    if output.prompt_logprobs is None:
        return None
    return Mapped(entries, output.prompt_logprobs, repeated=repeated)


def alternatives(scores: dict[int, Logprob], count: int) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: -item[1].logprob)[:count]


@dataclass(frozen=True)
class RouteContext:
    """What a route has beside the body."""

    client: EngineClient
    limits: Limits
    reservations: Reservations
    model: str
    lora_request: LoRARequest | None = None  # if `model` is an adapter's name


class Generation(ABC):
    """One HTTP request. Build it in a thread: it tokenizes, and decodes images."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, route: RouteContext, body: GenerationBody) -> None:
        self._client, self._reservations, self._body = route.client, route.reservations, body
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": route.model,
        }
        self._origin = route.client.frontend.admission.new_origin(body.priority)
        self._salt, self._lora_request = short_salt(body.cache_salt), route.lora_request
        self._jobs: list[Job] = []
        self._cached: dict[int, int] = {}
        self._prompt_tokens = self._generated = 0

    @abstractmethod
    def choice(self, prompt_index: int, output: RequestOutput, part: CompletionOutput) -> Json:
        """A whole choice, or its next part if streaming."""

    def opening_choices(self) -> list[Json]:
        return []

    def extras(self, output: RequestOutput) -> Json:
        """More top-level fields for the answer, or for the first chunk with a token."""
        return {}

    def admit(self, prompt: Prompt, params: SamplingParams) -> None:
        """All its prompts have the same params, so those are checked and held only once."""
        frontend = self._client.frontend
        prompt = truncated(prompt, self._body, frontend.worker_info.capacity.context)
        admission = frontend.admission
        prompt = replace(prompt, cache_salt=self._salt, lora_request=self._lora_request)
        admission.check_prompt(prompt)
        first = self._jobs[0].requests[0] if self._jobs else None
        params = first.params if first else admission.check(prompt, params)
        context, length = frontend.worker_info.capacity.context, len(prompt.token_ids)
        if length + params.min_tokens > context:
            raise InvalidRequest(
                f"min_tokens is {params.min_tokens} and the prompt is {length} tokens, but the "
                f"maximum context length is {context} tokens. Ask for at most {context - length}.",
                "min_tokens",
            )
        stops = first.stop_token_ids if first else None
        requests = admission.build_requests(prompt, params, self._reservations, self._origin, stops)
        self._jobs.append(Job(f"{self._head['id']}-{len(self._jobs)}", prompt.text, requests))
        self._prompt_tokens += length

    def reserve(self) -> None:
        """Call it after the last `admit`. It may wait for memory."""
        requests = (request for job in self._jobs for request in job.requests)
        self._client.frontend.admission.reserve_scores(requests, self._reservations)

    def token_text(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._client.frontend.family.tokenizer.token_bytes(token_id).decode(errors="replace")

    async def respond(self) -> Response:
        if self._body.stream:
            return EventStream(self.events())
        whole, outputs = await self._run_whole()
        # Each choice may repeat its prompt.
        tokens = self._generated + self._prompt_tokens * len(self._jobs[0].requests)
        is_large = tokens > _TOKENS_AT_ONCE or sum(map(_scores, outputs)) > _SCORES_AT_ONCE
        return LargeJson(whole) if is_large else json_response(whole)

    async def whole(self) -> Json:
        """Run a request that does not stream, and return its answer."""
        whole, _ = await self._run_whole()
        return {**whole, "choices": list(whole["choices"])}

    async def _run_whole(self) -> tuple[Json, list[RequestOutput]]:
        """Each choice is made only when it is written."""
        async with aclosing(self._outputs()) as finished:
            by_index = {index: output async for index, output in finished}
        outputs = [by_index[index] for index in range(len(by_index))]
        choices = (self.choice(i, o, part) for i, o in enumerate(outputs) for part in o.outputs)
        whole = {**self._head, "object": self.whole_object, "choices": choices}
        return {**whole, "usage": self.usage(), **self.extras(outputs[-1])}, outputs

    async def events(self) -> AsyncGenerator[Json, None]:
        """Run a request that streams, and yield its chunks."""
        head = {**self._head, "object": self.chunk_object}
        options, first = self._body.stream_options, True
        async with aclosing(self._outputs()) as outputs:
            async for index, output in outputs:
                extras = self.extras(output) if first else {}
                is_large = _scores(output) > _SCORES_AT_ONCE
                choices = (self.choice(index, output, part) for part in output.outputs)
                for choice in chain(self.opening_choices() if first else (), choices):
                    event: Json = {**head, "choices": [choice], **extras}
                    if options.include_usage:
                        event["usage"] = self.usage() if options.continuous_usage_stats else None
                    yield LargeEvent(event) if is_large else event
                    extras = {}
                first = False
        if options.include_usage:
            yield {**head, "choices": [], "usage": self.usage()}

    async def _outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        async with aclosing(self._client.streams(self._jobs, for_client=True).outputs()) as outputs:
            async for index, output in outputs:
                self._cached[index] = output.num_cached_tokens
                self._generated += self.count_generated(output)
                yield index, output

    def count_generated(self, output: RequestOutput) -> int:
        return sum(len(part.token_ids) for part in output.outputs)

    def usage(self) -> Json:
        prompt_tokens = self._prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }


def _scores(output: RequestOutput) -> int:
    """The positions that have logprobs."""
    answers = sum(len(part.logprobs or ()) for part in output.outputs)
    return answers + len(output.prompt_logprobs or ())
