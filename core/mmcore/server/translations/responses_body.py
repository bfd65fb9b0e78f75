"""A request to /v1/responses, as a chat request."""

# ruff: noqa: RUF012  # pydantic copies defaults

from __future__ import annotations

import json
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictStr

from mmcore.grammar.tools import CUSTOM_KEY
from mmcore.server.other_fields import note_idle_field
from mmcore.server.translations.bodies import Objects, TranslatedBody
from mmcore.server.translations.parsing import (
    Node,
    Part,
    Transcript,
    named_function,
    text_part,
    without_nulls,
)
from mmcore.server.translations.responses_tools import Toolbox, describe_found, full_name
from mmcore.server.transport import Json

_STATELESS = "nothing is stored here. Send the whole conversation in input."
_NO_FILES = "no files are stored here. Send the file itself, as a data: URL."
_LOGPROBS = "message.output_text.logprobs"
# The items for calls that a client runs. Those of a built-in tool have its arguments in a field.
_CALLS = {
    "function_call": None,
    "custom_tool_call": None,
    "tool_search_call": "arguments",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
}
_OUTPUTS = [f"{kind}_output".replace("search_call", "search") for kind in _CALLS]
# The traces of tools that a vendor hosts, and an item that holds only tools.
_SKIPPED = (
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call",
    "mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response",
    "additional_tools",
)  # fmt: skip


class ResponsesBody(TranslatedBody):
    input: StrictStr | Objects
    instructions: StrictStr | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    include: Annotated[list[StrictStr], Field(fail_fast=True)] = []
    text: dict[str, Any] = {}
    reasoning: dict[str, Any] = {}
    tools: Objects = []
    tool_choice: StrictStr | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: dict[str, Any] = {}
    store: bool = False
    metadata: Annotated[dict[str, StrictStr], Field(fail_fast=True)] = {}

    chat_names: ClassVar = {
        "response_format": "text.format",
        "max_completion_tokens": "max_output_tokens",
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "prompt": "input",
        "reasoning_effort": "reasoning.effort",
    }
    unsupported: ClassVar = {
        "previous_response_id": ([""], _STATELESS),
        "conversation": ([""], _STATELESS),
        "prompt": ([], "no templates are stored here. Send the text in instructions."),
        "background": ([False], "nothing is stored here. Wait for the response, or stream it."),
    }
    without_effect: ClassVar = {"context_management": "input is never cut"}

    def chat_fields(self, transcript: Transcript) -> Json:
        if self.text.get("verbosity"):
            note_idle_field("text.verbosity", "only the prompt sets an answer's style")
        if self.store:
            note_idle_field("store", "nothing is stored")
        self._read_input(transcript)
        return {
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "logprobs": bool(self.top_logprobs) or _LOGPROBS in self.include,
            "top_logprobs": self.top_logprobs,
            "response_format": _format(self.node("text")["format"]),
            "stream": self.stream,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **without_nulls(reasoning_effort=self.node("reasoning")["effort"].optional(str)),
            **self._tool_fields(),
        }

    def _read_input(self, transcript: Transcript) -> None:
        given, instructions = self.node("input"), self.node("instructions")
        if self.instructions:
            transcript.add("system", [text_part(self.instructions, instructions)], instructions)
        if isinstance(self.input, str):
            transcript.add("user", [text_part(self.input, given)], given)
        else:
            for item in given:
                _read_item(item, transcript)

    @cached_property
    def toolbox(self) -> Toolbox:
        """The tools in `tools`, and those that items of the input add. None is deferred."""
        toolbox = Toolbox()
        toolbox.add_all(self.node("tools"))
        for item in () if isinstance(self.input, str) else self.node("input"):
            if item["type"].value in ("additional_tools", "tool_search_output"):
                toolbox.add_all(item["tools"], may_repeat=True)
        return toolbox

    def _tool_fields(self) -> Json:
        tools, given = self.toolbox.tools, self.node("tool_choice")
        choice: str | Json
        if isinstance(self.tool_choice, str):
            choice = given.one_of("auto", "none", "required")
        elif given["type"].one_of("function", "custom", "allowed_tools") != "allowed_tools":
            name = full_name(given["name"], given["namespace"])
            choice = named_function(Node(name, given.where))
        else:
            choice, allowed = given["mode"].one_of("auto", "required", default="auto"), {}
            for tool in given["tools"]:
                if tool["type"].value in (None, "function", "custom"):
                    name = full_name(tool["name"], tool["namespace"])
                    if name not in tools:
                        raise tool["name"].refusal("is not the name of one of tools.")
                    allowed[name] = tools[name]
            tools = allowed
        return {
            "tools": [*tools.values()] or None,
            "tool_choice": None if choice == "auto" else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _format(given: Node) -> Json | None:
    kind = given["type"].one_of("text", "json_object", "json_schema") if given else "text"
    if kind != "json_schema":
        return None if kind == "text" else {"type": kind}
    described = without_nulls(
        name=given["name"].optional(str) or "answer",
        schema=given["schema"].required(dict),
        description=given["description"].optional(str),
        strict=given["strict"].optional(bool),
    )
    return {"type": kind, kind: described}


def _read_item(item: Node, transcript: Transcript) -> None:
    if item["type"].value == "item_reference":
        raise item.refusal(f"is an item_reference, but {_STATELESS}")
    if item["type"].value in _SKIPPED or item["execution"].value == "server":
        return
    kind = item["type"].one_of("message", "reasoning", *_CALLS, *_OUTPUTS, default="message")
    if kind == "message":
        role = item["role"].one_of("user", "assistant", "system", "developer")
        transcript.add(role, _parts(item["content"]), item)
    elif kind == "reasoning":
        for part in [*item["content"]] or item["summary"]:
            transcript.add_thought(part["text"].required(str))
    elif kind in _CALLS:
        transcript.add_call(item["call_id"].required(str), *_call(kind, item), item)
    else:
        call_id = item[
            "id" if kind == "local_shell_call_output" and item["id"] else "call_id"
        ].required(str)
        transcript.add("tool", _output(kind, item), item, tool_call_id=call_id)


def _call(kind: str, item: Node) -> tuple[str, str]:
    """The function's name, and its arguments as JSON."""
    if field := _CALLS[kind]:
        return kind.removesuffix("_call"), json.dumps(item[field].value, ensure_ascii=False)
    name = full_name(item["name"], item["namespace"])
    if kind == "function_call":
        return name, item["arguments"].required(str)
    return name, json.dumps({CUSTOM_KEY: item["input"].required(str)}, ensure_ascii=False)


def _output(kind: str, item: Node) -> list[Part]:
    if kind == "tool_search_output":
        return [text_part(describe_found(item["tools"]), item)]
    output = item["output"]
    if kind in ("function_call_output", "custom_tool_call_output") or isinstance(output.value, str):
        return _parts(output)
    return [text_part(json.dumps((output or item["status"]).value, ensure_ascii=False), item)]


def _parts(content: Node) -> list[Part]:
    if not content:
        raise content.refusal("is missing. Give a string or a list of parts.")
    return [_part(part) for part in content.as_parts("input_text")]


def _part(part: Node) -> Part:
    kind = part["type"].one_of(
        "input_text", "input_image", "input_video", "input_file", "output_text", "refusal", "text"
    )
    if kind not in ("input_image", "input_video", "input_file"):
        return text_part(part["refusal" if kind == "refusal" else "text"].required(str), part)
    part["file_id"].refuse_if_set(_NO_FILES)
    detail = part["detail"].one_of("auto", "low", "high", "original", default="auto")
    if kind == "input_image":
        image = {"url": part["image_url"].required(str), "detail": detail}
        return {"type": "image_url", "image_url": image}, part
    if kind == "input_video":
        rates = without_nulls(fps=part["fps"].value, num_frames=part["num_frames"].value)
        video = {"url": part["video_url"].required(str), "detail": detail, **rates}
        return {"type": "video_url", "video_url": video}, part
    data = (part["file_url"] or part["file_data"]).required(str)
    file = without_nulls(file_data=data, filename=part["filename"].optional(str), detail=detail)
    return {"type": "file", "file": file}, part
