"""Anthropic's /v1/messages and /v1/messages/count_tokens"""

from __future__ import annotations

import json
import sys
import uuid
from collections.abc import Iterator

from starlette.responses import Response

from mmcore.inputs.prompts import Prompt
from mmcore.sampling_params import SamplingParams
from mmcore.server.chat import ChatGeneration
from mmcore.server.generation import Call
from mmcore.server.translations.messages_body import CountTokensBody, MessagesBody
from mmcore.server.translations.reading import Transcript
from mmcore.server.translations.reply import Block, Reply
from mmcore.server.transport import Json, describe_error_as_anthropic, json_response


class _UpToTheContext(ChatGeneration):
    """max_tokens is required here, and clients send one that was chosen for larger models."""

    def admit(self, prompt: Prompt, params: SamplingParams, *, limit_given: bool) -> None:
        super().admit(prompt, params, limit_given=False)


class _Counting(ChatGeneration):
    """Builds the very prompt that would run, but decodes no image and admits nothing."""

    def admit(self, prompt: Prompt, params: SamplingParams, *, limit_given: bool) -> None:
        self.prompt_tokens = len(prompt.token_ids)


def count_tokens(call: Call, body: CountTokensBody) -> Response:
    transcript = Transcript(body.chat_names)
    chat = body.as_chat(transcript)
    with transcript.in_the_callers_words():
        return json_response({"input_tokens": _Counting(call, chat).prompt_tokens})


class MessagesReply(Reply):
    generation = _UpToTheContext

    def __init__(self, call: Call, body: MessagesBody) -> None:
        super().__init__(call, body)
        self._max_tokens = body.max_tokens
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def began(self) -> Iterator[Json]:
        """Only now is it known how much of the prompt was cached."""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": self._usage()}}

    def block_opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def block_grew(self, block: Block, text: str, logprobs: list[Json]) -> Json:
        kind, name = ("input_json", "partial_json") if block.call_id else ("text", "text")
        delta = {"type": f"{kind}_delta", name: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def block_closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closed(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: Exception) -> Iterator[Json]:
        yield describe_error_as_anthropic(error)[1]

    def _stop(self) -> Json:
        reason, sequence = "end_turn", None
        if self.ending["finish_reason"] == "length":
            reached = self.usage["completion_tokens"] >= self._max_tokens
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif isinstance(self.ending.get("stop_reason"), str):
            reason, sequence = "stop_sequence", self.ending["stop_reason"]
        elif any(block.call_id for block in self.blocks):
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here, input_tokens leaves out those that were cached."""
        cached = self.usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": self.usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage["completion_tokens"],
        }


def _content(block: Block) -> Json:
    if not block.call_id:
        return {"type": "text", "text": block.text}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": _input(block.text),
    }


def _input(arguments: str) -> Json:
    """Empty if the call was cut short, which the stop reason tells."""

    def finite(number: str) -> float:
        return max(-sys.float_info.max, min(float(number), sys.float_info.max))

    try:
        parsed = json.loads(arguments, parse_float=finite)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
