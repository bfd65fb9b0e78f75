"""/v1/responses"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from mmcore.errors import InvalidRequest
from mmcore.server.generation import RouteContext
from mmcore.server.translations.parsing import without_nulls
from mmcore.server.translations.reply import Block, Reply, parsed_arguments
from mmcore.server.translations.responses_body import ResponsesBody
from mmcore.server.translations.responses_tools import SEARCH
from mmcore.server.transport import Json, describe_error


class _ItemType(NamedTuple):
    name: str
    id_prefix: str
    subject: str | None  # of the events that stream its text
    field: str  # that holds its text


_ITEM_TYPES = {
    "thought": _ItemType("reasoning", "rs", "reasoning_text", "text"),
    "text": _ItemType("message", "msg", "output_text", "text"),
    "function": _ItemType("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": _ItemType("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
    SEARCH: _ItemType("tool_search_call", "tsc", None, "arguments"),
}


class ResponsesReply(Reply):
    def __init__(self, route: RouteContext, body: ResponsesBody) -> None:
        echoed = _request_settings(body, route.client.frontend.sampling_defaults)
        super().__init__(route, body)
        self._origins = body.toolbox.origins
        self._id = uuid.uuid4().hex
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            **echoed,
        }
        self._numbers = count()
        self._done: list[Json] = []

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.usage["prompt_tokens"],
            "input_tokens_details": {
                **self.usage["prompt_tokens_details"],
                "cache_write_tokens": 0,
            },
            "output_tokens": self.usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens},
            "total_tokens": self.usage["total_tokens"],
        }
        if self._was_cut:
            why = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=why)
        return self._response("completed", usage=usage, completed_at=int(time.time()))

    def on_start(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def on_block_start(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.call_id:
            yield self._event("output_item.added", output_index=block.index, item=item)
            return
        empty = {**item, "content": []}
        yield self._event("output_item.added", output_index=block.index, item=empty)
        yield self._event_in(block, "content_part.added", part=item["content"][0])

    def on_block_delta(self, block: Block, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if subject := self._type_of(block).subject:
            scores = {"logprobs": logprobs} if block.kind == "text" else {}
            yield self._event_in(block, f"{subject}.delta", delta=text, **scores)

    def on_block_end(self, block: Block) -> Iterator[Json]:
        kind = self._type_of(block)
        item = self._item(block, "incomplete" if self._was_cut else "completed")
        self._done.append(item)
        if kind.subject:
            more: Json = {
                "text": {"logprobs": block.logprobs},
                "function": {"name": item.get("name")},
            }
            whole = {kind.field: block.text, **more.get(block.kind, {})}
            yield self._event_in(block, f"{kind.subject}.done", **whole)
        if not block.call_id:
            yield self._event_in(block, "content_part.done", part=item["content"][0])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def on_error(self, error: Exception) -> Iterator[Json]:
        """The schema has the error's fields at the top; the official clients look under `error`."""
        described = {**describe_error(error)[1]["error"], "code": "server_error"}
        yield {**self._event("error"), **described, "type": "error", "error": described}
        self._done += [self._item(b, "incomplete") for b in self.blocks[len(self._done) :]]
        yield self._event("failed", response=self._response("failed", error=described))

    @property
    def _was_cut(self) -> bool:
        return self.last_choice.get("finish_reason") in ("length", "repetition")

    def _response(self, status: str, **fields: Any) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        fields |= self.about_videos
        return {**self._head, "status": status, "output": list(self._done), **unset, **fields}

    def _type_of(self, block: Block) -> _ItemType:
        return _ITEM_TYPES[self._origins[block.name].kind if block.call_id else block.kind]

    def _item_id(self, block: Block) -> str:
        return f"{self._type_of(block).id_prefix}_{self._id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type_of(block)
        item: Json = {"id": self._item_id(block), "status": status, "type": kind.name}
        if block.call_id:
            origin = self._origins[block.name]
            item["call_id"] = block.call_id
            if origin.kind == SEARCH:
                return {**item, "execution": "client", kind.field: parsed_arguments(block.text)}
            names = without_nulls(name=origin.name, namespace=origin.namespace)
            return {**item, **names, kind.field: block.text}
        part: Json = {"type": kind.subject, "text": block.text}
        if block.kind == "thought":
            return {**item, "summary": [], "content": [part]}
        part |= {"annotations": [], "logprobs": list(block.logprobs)}
        return {**item, "role": "assistant", "content": [part]}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _event_in(self, block: Block, kind: str, **fields: Any) -> Json:
        if not block.call_id:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)


def _request_settings(body: ResponsesBody, defaults: Json) -> Json:
    """A response repeats the settings that it was made with."""
    names = "instructions", "max_output_tokens", "metadata", "top_logprobs", "parallel_tool_calls"
    echoed = {name: getattr(body, name) for name in (*names, "tool_choice")}
    echoed["tools"] = [{**tool, "type": tool.get("type") or "function"} for tool in body.tools]
    echoed["reasoning"] = {"effort": body.reasoning.get("effort"), "summary": None}
    echoed["text"] = {**body.text, "format": body.text.get("format") or {"type": "text"}}
    for name in ("temperature", "top_p"):
        given = getattr(body, name)
        echoed[name] = defaults.get(name, 1.0) if given is None else given
    for name, value in echoed.items():
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise InvalidRequest(f"{name} may hold only finite numbers.", name) from None
    stateless = {"store": False, "background": False, "previous_response_id": None}
    return {**echoed, **stateless, "truncation": "disabled"}
