"""/v1/chat/completions"""

from __future__ import annotations

from mmcore.errors import InvalidRequest
from mmcore.grammar.tools import read_tool_choice
from mmcore.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from mmcore.server.custom_calls import CustomInput
from mmcore.server.generation import Generation, RouteContext, alternatives, finite, prompt_logprobs
from mmcore.server.lazy_json import Mapped
from mmcore.server.protocol import ChatBody
from mmcore.server.transport import Json


class ChatGeneration(Generation):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, route: RouteContext, body: ChatBody) -> None:
        super().__init__(route, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        frontend = route.client.frontend
        frontend.admission.check_alternatives("top_logprobs", body.top_logprobs)
        defaults = frontend.family.sampling_defaults
        params = body.sampling_params(
            defaults.settings,
            max_tokens=defaults.token_limit(body.token_limit, body.min_tokens),
            logprobs=body.top_logprobs if body.logprobs else None,
            thinking_token_budget=body.thought_limit,
        )
        route.limits.check_request(1, params.n, params.stop or ())
        options = body.chat_options(frontend.prompts)
        use = read_tool_choice(body.tool_choice, options.tools, several=body.parallel_tool_calls)
        prompt = frontend.prompts.from_messages(
            body.messages,
            options,
            body.image_settings,
            route.reservations,
            body.background,
            video_decoding=body.media_io_kwargs.video,
            max_tokens=body.token_limit,
        )
        grammars = frontend.admission.grammars
        params = grammars.constrain(params, use, body.structure_field, prompt.thoughts)
        self.admit(prompt, params)
        self.reserve()
        self._choices = params.n
        self._calls_begun = [0] * params.n
        self._custom_names = {
            t["custom"]["name"] for t in body.tools if use and t.get("type") == "custom"
        }
        self._custom_inputs: dict[str, CustomInput] = {}  # by the call's id
        self._may_call, self._may_think = use is not None, prompt.thoughts is not None
        self._thought_tokens = 0

    def opening_choices(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            for index in range(self._choices)
        ]

    def choice(self, prompt_index: int, output: RequestOutput, part: CompletionOutput) -> Json:
        choice: Json = {"index": part.index}
        said = self._said(part) if self._may_call or self._may_think else {"content": part.text}
        if self._body.stream:
            choice["delta"] = said
        else:
            choice["message"] = {"role": "assistant", "content": None, **said, "refusal": None}
        choice |= {
            "logprobs": self._logprobs(part),
            "finish_reason": self._finish_reason(part),
            "stop_reason": part.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def extras(self, output: RequestOutput) -> Json:
        return {
            "prompt_logprobs": prompt_logprobs(output),
            "prompt_token_ids": output.prompt_token_ids if self._body.return_token_ids else None,
            **({"prompt_text": output.prompt} if self._body.return_prompt_text else {}),
            **({"videos": [*map(vars, output.videos)]} if output.videos else {}),
        }

    def count_generated(self, output: RequestOutput) -> int:
        self._thought_tokens += sum(part.num_reasoning_tokens for part in output.outputs)
        return super().count_generated(output)

    def usage(self) -> Json:
        details = {"completion_tokens_details": {"reasoning_tokens": self._thought_tokens}}
        return super().usage() | (details if self._may_think else {})

    def _said(self, part: CompletionOutput) -> Json:
        said: Json = {"content": part.text} if part.text else {}
        if part.reasoning and self._body.shows_thoughts:
            # vLLM's name, and the older one that many clients still read.
            said |= {"reasoning": part.reasoning, "reasoning_content": part.reasoning}
        if part.tool_calls:
            said["tool_calls"] = [self._call(part.index, call) for call in part.tool_calls]
        elif not self._body.stream:
            said["content"] = part.text
        return said

    def _call(self, choice_index: int, call: ToolCall) -> Json:
        """In a stream, only a call's first part names it."""
        place = {"index": call.index} if self._body.stream else {}
        kind, new = "function", {"arguments": call.arguments}
        if call.name in self._custom_names:
            text = self._custom_inputs.setdefault(call.id, CustomInput()).add(call.arguments)
            kind, new = "custom", {"input": text}
        if call.index < self._calls_begun[choice_index]:
            return {**place, kind: new}
        self._calls_begun[choice_index] += 1
        return {**place, "id": call.id, "type": kind, kind: {"name": call.name, **new}}

    def _finish_reason(self, part: CompletionOutput) -> str | None:
        """As with OpenAI and vLLM, a call to the function that the request named is a "stop"."""
        choice = self._body.tool_choice
        chose = self._calls_begun[part.index] and (
            isinstance(choice, str) or "allowed_tools" in choice
        )
        return "tool_calls" if chose and part.finish_reason == "stop" else part.finish_reason

    def _logprobs(self, part: CompletionOutput) -> Json | None:
        if part.logprobs is None:
            return None
        return {"content": Mapped(self._position, part.token_ids, part.logprobs)}

    def _position(self, token_id: int, scores: dict[int, Logprob]) -> Json:
        top = [self._scored(*item) for item in alternatives(scores, self._body.top_logprobs)]
        return {**self._scored(token_id, scores[token_id]), "top_logprobs": top}

    def _scored(self, token_id: int, score: Logprob) -> Json:
        return {
            "token": self.token_text(token_id),
            "logprob": finite(score.logprob),
            "bytes": list(self._client.frontend.family.tokenizer.token_bytes(token_id)),
        }
