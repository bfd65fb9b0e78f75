"""/v1/chat/completions"""

from __future__ import annotations

from dataclasses import replace

from mmcore.errors import InvalidRequest
from mmcore.outputs import CompletionOutput, Logprob, RequestOutput
from mmcore.server.generation import Call, Generation, alternatives, finite, prompt_logprobs
from mmcore.server.protocol import ChatBody
from mmcore.server.transport import Json


class ChatGeneration(Generation):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, call: Call, body: ChatBody) -> None:
        super().__init__(call, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        front = call.client.front
        front.admission.check_alternatives("top_logprobs", body.top_logprobs)
        params = body.sampling_params(
            front.sampling_defaults,
            max_tokens=body.token_limit,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        call.limits.check_request(1, params.n, params.stop or ())
        prompt = front.prompts.from_messages(
            body.messages,
            body.chat_options(),
            body.image_settings,
            call.holdings,
            body.background,
        )
        self.admit(replace(prompt, cache_salt=body.cache_salt), params, limit_given=True)
        self._choices = params.n

    def opening_choices(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            for index in range(self._choices)
        ]

    def choice(self, prompt_index: int, output: RequestOutput, part: CompletionOutput) -> Json:
        choice: Json = {"index": part.index}
        if self._body.stream:
            choice["delta"] = {"content": part.text}
        else:
            choice["message"] = {"role": "assistant", "content": part.text, "refusal": None}
        choice |= {
            "logprobs": self._logprobs(part),
            "finish_reason": part.finish_reason,
            "stop_reason": part.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def extras(self, output: RequestOutput) -> Json:
        return {
            "prompt_logprobs": prompt_logprobs(output),
            "prompt_token_ids": output.prompt_token_ids if self._body.return_token_ids else None,
        }

    def _logprobs(self, part: CompletionOutput) -> Json | None:
        if part.logprobs is None:
            return None
        content = []
        for token_id, scores in zip(part.token_ids, part.logprobs, strict=True):
            top = [self._scored(*item) for item in alternatives(scores, self._body.top_logprobs)]
            content.append({**self._scored(token_id, scores[token_id]), "top_logprobs": top})
        return {"content": content}

    def _scored(self, token_id: int, score: Logprob) -> Json:
        return {
            "token": self.token_text(token_id),
            "logprob": finite(score.logprob),
            "bytes": list(self._client.front.family.tokenizer.token_bytes(token_id)),
        }
