"""Renders conversations with a checkpoint's Jinja chat template, in transformers' sandbox."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest
from mmcore.tokenizing.base import ChatOptions, Message
from mmcore.tokenizing.sandbox import template_renderer

AsString = Callable[[Sequence[Mapping[str, Any]], int], str]

# A role, a conversation that has it, and whether a call comes first: some show no result without.
_PROBES = (
    ("user", ["user"], False),
    ("system", ["system", "user"], False),
    ("assistant", ["user", "assistant", "user"], False),
    ("tool", ["user", "assistant", "tool"], False),
    ("tool", ["user", "assistant", "tool"], True),
)
_PROBE_CALL = {"id": "probecall", "type": "function", "function": {"name": "f", "arguments": {}}}
_PROBE_FUNCTION = {
    "name": "f",
    "description": "",
    "parameters": {"type": "object", "properties": {}},
}
# Where transformers looks for a template, in order.
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json", "chat_template.jinja")
_TOKENIZER_FILES = ("chat_template.jinja", "tokenizer_config.json")
_RESERVED = {"messages", "conversations", "chat_template", "return_assistant_tokens_mask"}


def stored_template(checkpoint: Checkpoint, *, with_images: bool) -> str | None:
    """A vision model's prompts are made by its processor, and a text model's by its tokenizer."""
    first = _PROCESSOR_FILES if with_images else _TOKENIZER_FILES
    for file in (*first, *_TOKENIZER_FILES, *_PROCESSOR_FILES):
        if file.endswith(".jinja") and checkpoint.has(file):
            return (checkpoint.folder / file).read_text(encoding="utf-8")
        template = checkpoint.read_json(file).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if template:
            return str(template)
    return None


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], video_marker: str | None = None
    ) -> None:
        self._source = source
        self._video_marker = video_marker
        self._special_tokens = special_tokens
        self._roles: dict[bool, set[str]] = {}  # those that take parts, with tools and without

    def render(self, messages: Sequence[Message], options: ChatOptions, as_string: AsString) -> str:
        shaped, images, with_tools = [], 0, bool(options.tools)
        if with_tools not in self._roles:
            self._roles[with_tools] = self._roles_taking_parts(with_tools)
        for message in messages:
            parts = message["content"]
            as_parts = message["role"] in self._roles[with_tools]
            content = (
                _parts([self._shown(part) for part in parts])
                if as_parts
                else as_string(parts, images)
            )
            if as_parts and self._only_calls(message):
                content = []
            shaped.append({**message, "content": content})
            images += sum(part["type"] == "image" for part in parts)
        if reserved := _RESERVED & options.template_kwargs.keys():
            raise InvalidRequest(
                f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs"
            )
        try:
            return self._render(
                shaped,
                **{
                    "add_generation_prompt": options.add_generation_prompt,
                    "continue_final_message": options.continue_final_message,
                    **options.template_kwargs,
                    **({"tools": list(options.tools)} if with_tools else {}),
                },
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(
                f"The model's chat template refused these messages: {error!s:.300}", "messages"
            ) from error

    def _shown(self, part: Mapping[str, Any]) -> Mapping[str, Any]:
        """A template that has no place for a video is given its marker as text."""
        if part["type"] == "video" and self._video_marker and not self._marks_videos:
            return {"type": "text", "text": self._video_marker}
        return part

    @cached_property
    def _marks_videos(self) -> bool:
        content = _parts([{"type": "video"}, {"type": "text", "text": "other"}])
        try:
            return str(self._video_marker) in self._render([{"role": "user", "content": content}])
        except Exception:
            return False

    def _only_calls(self, message: Message) -> bool:
        """A template that writes calls may take even an empty part for the end of the turn."""
        is_empty = all(part.get("text") == "" for part in message["content"])
        return is_empty and bool(message.get("tool_calls")) and "tool_calls" in self._source

    def _render(self, messages: Sequence[Message], **variables: Any) -> str:
        rendered, _ = template_renderer()(
            [messages], chat_template=self._source, **{**self._special_tokens, **variables}
        )
        return str(rendered[0])

    def _roles_taking_parts(self, with_tools: bool) -> set[str]:
        """Templates take a list of parts, a string, or one or the other by role. Try each."""
        roles: set[str] = set()
        tools = [{"type": "function", "function": _PROBE_FUNCTION}] if with_tools else None
        for role, conversation, called in _PROBES:
            probe: list[Message] = []
            for speaker in conversation:
                text = "probe\ttext" if speaker == role else "other"
                as_parts = speaker == role or speaker in roles
                content = _parts([{"type": "text", "text": text}]) if as_parts else text
                probe.append({"role": speaker, "content": content})
            if called:
                probe[-2]["tool_calls"], probe[-1]["tool_call_id"] = (
                    [_PROBE_CALL],
                    _PROBE_CALL["id"],
                )
            try:
                # A printed list would escape the tab.
                if "probe\ttext" in self._render(probe, tools=tools):
                    roles.add(role)
            except Exception:
                continue
        return roles


def _parts(content: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Most templates read a text part's "text"; some read its "content"."""
    parts = [{**p, "content": p["text"]} if p["type"] == "text" else dict(p) for p in content]
    return parts or [{"type": "text", "text": "", "content": ""}]
