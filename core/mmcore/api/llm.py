"""Batch inference in the caller's process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any

from tqdm.auto import tqdm

from mmcore.api.llm_engine import LLMEngine
from mmcore.api.script_helpers import users_tokenizer
from mmcore.api.shared_steps import SharedSteps
from mmcore.args import DEFAULT_MODEL, EngineArgs
from mmcore.compat.rules import also_takes
from mmcore.compat.table import CALLS
from mmcore.errors import InvalidRequest
from mmcore.grammar.tools import ToolUse, read_tool_choice, read_tools
from mmcore.inputs.adapters import LoRARequest
from mmcore.inputs.admission import Origin
from mmcore.inputs.budget import Reservations
from mmcore.inputs.images import RawImage
from mmcore.inputs.prompts import Prompt
from mmcore.outputs import RequestOutput
from mmcore.sampling_params import RequestOutputKind, SamplingParams
from mmcore.tokenizing.base import ChatOptions

Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None

_BAR_AFTER_SECONDS = 1.0


class LLM:
    """Takes the fields of `EngineArgs` as keyword arguments. Several threads may share one."""

    def __init__(self, model: str = DEFAULT_MODEL, **settings: Any) -> None:
        self._start(EngineArgs(model=model, **settings))

    def _start(self, args: EngineArgs) -> None:
        self._args = args
        self.llm_engine = LLMEngine(self._args)
        self._frontend = self.llm_engine._frontend
        self._steps = SharedSteps(self.llm_engine._steps)
        self._request_ids = map(str, count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        llm = cls.__new__(cls)
        llm._start(engine_args)
        return llm

    @also_takes(CALLS)
    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Answer one prompt or a list of them, in order.

        Every prompt is checked before any runs. One that fails while it runs comes back with the
        finish reason "error", and the others are unaffected. `priority` has a number for each
        prompt, lower for sooner. `lora_request` is one adapter for all, or one for each.
        """
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        prompts = list(prompts)
        if prompts and isinstance(prompts[0], Integral):
            prompts = [prompts]
        if shared := mm_processor_kwargs:  # for those that have none of their own
            prompts = [
                {"mm_processor_kwargs": shared, **prompt} if isinstance(prompt, Mapping) else prompt
                for prompt in prompts
            ]
        build = self._frontend.prompts.from_input
        return self._run(prompts, build, sampling_params, use_tqdm, None, priority, lora_request)

    @also_takes(CALLS)
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        *,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, in OpenAI's message format, or a list of them.

        `tools` only reach the prompt, as in vLLM. With a `tool_choice` too, calls are constrained
        and come back as `tool_calls`.
        """
        offered = read_tools(tools)
        options = ChatOptions(
            add_generation_prompt,
            continue_final_message,
            chat_template,
            chat_template_kwargs or {},
            () if tool_choice == "none" else offered,
        )
        if tool_choice == "auto":
            options = self._frontend.prompts.without_idle_tools(options)
        use = None if tool_choice is None else read_tool_choice(tool_choice, options.tools)
        several = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        build = self._frontend.prompts.from_messages
        return self._run(
            messages if several else [messages],
            partial(build, options=options, image_settings=mm_processor_kwargs),
            sampling_params,
            use_tqdm,
            use,
            priority,
            lora_request,
        )

    def get_default_sampling_params(self) -> SamplingParams:
        return self._frontend.family.sampling_defaults.params()

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer: a transformers object, unless it has a format of its own."""
        return users_tokenizer(self._frontend.family)

    def _run(
        self,
        inputs: Sequence[Any],
        build: Any,
        params: Params,
        use_tqdm: bool,
        use: ToolUse | None = None,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        # Pixels are made only for as many requests as keep the engine busy.
        window, origins = self._frontend.window, self._origins(priority, len(inputs))
        jobs = self._checked(inputs, build, params, window, use, lora_request or None)
        ids = [next(self._request_ids) for _ in jobs]
        queue = sorted(zip(origins, ids, jobs, strict=True), key=lambda job: job[0].priority)[::-1]
        results: dict[str, RequestOutput | None] = dict.fromkeys(ids)
        running = 0
        bar = tqdm(
            total=len(ids),
            unit="prompt",
            disable=not use_tqdm,
            delay=_BAR_AFTER_SECONDS,
            miniters=0,
        )
        with bar, self._steps.call() as call:
            while queue or running:
                while queue and running < window:
                    origin, request_id, job = queue.pop()
                    self._steps.add(call, request_id, *self._frontend.prepare(*job, origin=origin))
                    running += 1
                done = self._steps.step(call)
                results |= {output.request_id: output for output in done}
                running -= len(done)
                bar.update(len(done))
        return [output for output in results.values() if output]

    def _origins(self, priority: Sequence[int] | None, prompts: int) -> list[Origin]:
        """A call shares the engine as one caller, or as one for each priority."""
        each = [0] * prompts if priority is None else priority
        if not isinstance(each, Sized) or len(each) != prompts:
            raise InvalidRequest(f"Give a priority for each of the {prompts} prompts.", "priority")
        origins: dict[int, Origin] = {}
        fresh = map(self._frontend.admission.new_origin, each)
        return [origins.setdefault(origin.priority, origin) for origin in fresh]

    def _checked(
        self,
        inputs: Sequence[Any],
        build: Any,
        params: Params,
        window: int,
        use: ToolUse | None,
        lora_request: LoRARequests,
    ) -> list[tuple[Prompt, SamplingParams]]:
        params = self.get_default_sampling_params() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs) or not all(isinstance(own, SamplingParams) for own in each):
            raise InvalidRequest(
                f"Give one SamplingParams, or one for each of the {len(inputs)} prompts."
            )
        adapters = (
            lora_request if isinstance(lora_request, list | tuple) else [lora_request] * len(inputs)
        )
        if len(adapters) != len(inputs):
            raise InvalidRequest(
                f"Give one LoRARequest, or a list with one or None for each of the {len(inputs)} "
                f"prompts.",
                "lora_request",
            )
        jobs = []
        for index, (one, own) in enumerate(zip(inputs, each, strict=True)):
            try:
                own = replace(own, output_kind=RequestOutputKind.FINAL_ONLY)
                prompt = build(one, max_tokens=own.max_tokens)
                prompt = replace(prompt, lora_request=adapters[index])
                own = self._frontend.admission.grammars.constrain(
                    own, use, thoughts=prompt.thoughts
                )
                self._frontend.admission.check(prompt, own)
                for image in prompt.images if index >= window else ():
                    # A damaged file must not surface hours into the run.
                    RawImage(image.source, image.number, self._args.max_image_pixels).decode()
                for video in prompt.videos if index >= window else ():
                    self._frontend.videos.thumbnails(video, Reservations())
            except InvalidRequest as error:
                if len(inputs) == 1:
                    raise
                raise InvalidRequest(f"Prompt {index}: {error}", error.param) from error
            jobs.append((prompt, own))
        return jobs
