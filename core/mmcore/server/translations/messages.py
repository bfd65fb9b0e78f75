"""Anthropic's /v1/messages"""

from __future__ import annotations

import uuid
from collections.abc import Iterator

from mmcore.server.generation import RouteContext
from mmcore.server.translations.messages_body import MessagesBody
from mmcore.server.translations.reply import Block, Reply, parsed_arguments
from mmcore.server.translations.signatures import signature_holding
from mmcore.server.transport import Json, describe_error_as_anthropic


class MessagesReply(Reply):
    def __init__(self, route: RouteContext, body: MessagesBody) -> None:
        super().__init__(route, body)
        defaults = route.client.frontend.family.sampling_defaults
        self._max_tokens = defaults.token_limit(body.max_tokens) or body.max_tokens
        self._omits_thoughts = body.node("thinking")["display"].value == "omitted"
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }

    def whole(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._message(content=content, **self._stop())

    def on_first_token(self) -> Iterator[Json]:
        """Only now is it known how much of the prompt was cached."""
        empty = self._message(content=[], stop_reason=None, stop_sequence=None)
        yield {"type": "message_start", "message": empty}

    def on_block_start(self, block: Block) -> Iterator[Json]:
        empty = self._content(block) | ({"signature": ""} if block.kind == "thought" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def on_block_delta(self, block: Block, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if block.call_id:
            yield _delta(block, "input_json", partial_json=text)
        elif block.kind == "text":
            yield _delta(block, "text", text=text)
        else:  # an empty delta keeps a client from taking a long thought for a stall
            yield _delta(block, "thinking", thinking="" if self._omits_thoughts else text)

    def on_block_end(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature", signature=self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: Exception) -> Iterator[Json]:
        yield describe_error_as_anthropic(error)[1]

    def _message(self, **fields: object) -> Json:
        return {**self._head, **fields, "usage": self._usage(), **self.about_videos}

    def _stop(self) -> Json:
        reason, sequence = "end_turn", None
        if self.last_choice["finish_reason"] == "length":
            reached = self.usage["completion_tokens"] >= self._max_tokens
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif self.last_choice["finish_reason"] == "repetition":
            reason = "max_tokens"  # the protocol's nearest word for an answer that was cut
        elif isinstance(self.last_choice.get("stop_reason"), str):
            reason, sequence = "stop_sequence", self.last_choice["stop_reason"]
        elif any(block.call_id for block in self.blocks):
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's input_tokens leaves out the cached tokens."""
        cached = self.usage["prompt_tokens_details"]["cached_tokens"]
        thought = {"thinking_tokens": self.thought_tokens}
        return {
            "input_tokens": self.usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage["completion_tokens"],
            **({"output_tokens_details": thought} if self.thought_tokens else {}),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "thought":
            shown, hidden = ("", block.text) if self._omits_thoughts else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature_holding(hidden)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call = {"id": block.call_id, "name": block.name, "input": parsed_arguments(block.text)}
        return {"type": "tool_use", **call}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    delta = {"type": f"{kind}_delta", **fields}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
