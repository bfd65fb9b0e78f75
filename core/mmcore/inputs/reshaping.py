"""Fits a conversation to what a chat template can hold, so that nothing in it is dropped.

Templates refuse some shapes and skip others without a word. So a conversation's outline, with a
unique word in place of each text, is encoded first. If that fails or loses a word or an image, the
conversation is simplified a step further and tried again.
"""

from __future__ import annotations

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any

from mmcore.errors import InvalidRequest
from mmcore.tokenizing.base import ChatOptions, Encoded, Message, Tokenizer

Messages = list[Message]
Parts = list[dict[str, str]]

_REMEMBERED_OUTLINES = 1024
_WORD = re.compile(r"q\d+z")
_TOOL_WORD = "q00z"
_TOOL_OUTLINE = {
    "type": "function",
    "function": {
        "name": _TOOL_WORD,
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_GREETING: Messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
_TOOL_INSTRUCTION = (
    "You can call the functions below. To call one, answer only with JSON in the form "
    '{"name": "<its name>", "arguments": {<its arguments>}}.'
)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _joined(parts: Parts, separator: str) -> Parts:
    joined: Parts = []
    for part in parts:
        if joined and joined[-1]["type"] == part["type"] == "text":
            part = _text(joined.pop()["text"] + separator + part["text"])
        joined.append(part)
    return joined


def _followed_by(first: Parts, second: Parts) -> Parts:
    if first and second and first[-1]["type"] == "text":
        first = [*first[:-1], _text(first[-1]["text"] + "\n\n")]
    return _joined([*first, *second], "")


def _with_instruction(messages: Messages, tools: Sequence[Mapping[str, Any]]) -> Messages:
    """For a template that has no place for tools: they end the system message."""
    functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instruction = [_text("\n".join([_TOOL_INSTRUCTION, *functions]))]
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{**first, "content": _followed_by(first["content"], instruction)}, *rest]


def _tool_calls_as_text(messages: Messages) -> Messages:
    def plain(message: Message) -> Message:
        calls = (
            json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())
        )
        content = _joined([*message["content"], *map(_text, calls)], "\n")
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}

    return [plain(message) if "tool_calls" in message else message for message in messages]


def _tools_as_users(messages: Messages) -> Messages:
    return [
        {"role": "user", "content": m["content"]} if m["role"] == "tool" else m for m in messages
    ]


def _images_to_users(messages: Messages) -> Messages:
    """Other roles' images open the next user message, which is added if need be."""
    moved: Messages = []
    images: Parts = []
    for message in messages:
        if message["role"] == "user":
            moved.append({**message, "content": [*images, *message["content"]]})
            images = []
            continue
        if images and message["role"] == "assistant":
            moved.append({"role": "user", "content": images})
            images = []
        images += [part for part in message["content"] if part["type"] != "text"]
        texts = [part for part in message["content"] if part["type"] == "text"]
        moved.append({**message, "content": _joined(texts, "\n")})
    return [*moved, {"role": "user", "content": images}] if images else moved


def _in_turns(messages: Messages) -> Messages:
    """Joins neighbours of one role, and lets the user speak before the assistant."""
    turns: Messages = []
    for message in messages:
        previous = turns[-1]["role"] if turns else "system"
        if turns and previous == message["role"]:
            turns[-1] = {
                **turns[-1],
                "content": _followed_by(turns[-1]["content"], message["content"]),
            }
            continue
        if message["role"] == "assistant" and previous == "system":
            turns.append({"role": "user", "content": []})
        turns.append(message)
    return turns


def _system_only_first(messages: Messages) -> Messages:
    """A later system message ends the message before it, unless that is the assistant's."""
    turns: Messages = []
    for message in messages:
        if message["role"] != "system" or not turns:
            turns.append(message)
        elif turns[-1]["role"] == "assistant":
            turns.append({**message, "role": "user"})
        else:
            content = _followed_by(turns[-1]["content"], message["content"])
            turns[-1] = {**turns[-1], "content": content}
    return turns


def _system_as_user(messages: Messages) -> Messages:
    return _in_turns([{**m, "role": "user"} if m["role"] == "system" else m for m in messages])


def _one_text_each(messages: Messages) -> Messages:
    def simple(parts: Parts) -> Parts:
        return _joined(sorted(parts, key=lambda part: part["type"] == "text"), "\n")

    return [{**message, "content": simple(message["content"])} for message in messages]


_STEPS: list[Callable[[Messages], Messages]] = [
    _tool_calls_as_text,
    _tools_as_users,
    _images_to_users,
    _in_turns,
    _system_as_user,
    _one_text_each,
]


def _outline(messages: Messages) -> tuple[Messages, list[str]]:
    words: list[str] = []

    def word() -> str:
        words.append(f"q{len(words)}z")
        return words[-1]

    def call(original: dict[str, Any]) -> dict[str, Any]:
        return {**original, "function": {"name": word(), "arguments": {"a": word()}}}

    outline = []
    for message in messages:
        parts = [_text(word()) if part.get("text") else part for part in message["content"]]
        calls = (
            {"tool_calls": [*map(call, message["tool_calls"])]} if "tool_calls" in message else {}
        )
        thoughts = {"reasoning_content": "..."} if "reasoning_content" in message else {}
        outline.append({**message, "content": parts, **calls, **thoughts})
    return outline, words


def _simplifications(messages: Messages) -> Iterator[Messages]:
    yield messages
    # Agents need these two, and their calls should stay calls if that is all.
    yield (with_one_system := _system_only_first(messages))
    yield _images_to_users(with_one_system)
    for step in _STEPS:
        yield (messages := step(messages))


class ConversationFitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._whole: OrderedDict[bytes, None] = OrderedDict()  # outlines that lose nothing
        self._lock = threading.Lock()

    def encode(self, messages: Messages, options: ChatOptions) -> Encoded:
        if not options.tools:
            return self._fitted(messages, options)
        with suppress(InvalidRequest):
            if self.greets(options):
                return self._fitted(messages, options)
        return self._fitted(_with_instruction(messages, options.tools), replace(options, tools=()))

    def greets(self, options: ChatOptions) -> bool:
        """Whether the chat template takes a greeting with these options, and keeps their tools."""
        try:
            return self._loses_nothing(
                _GREETING, [], replace(options, continue_final_message=False)
            )
        except InvalidRequest:
            return False

    def _fitted(self, messages: Messages, options: ChatOptions) -> Encoded:
        outline, words = _outline(messages)
        refusal, tried = None, None
        for real, sketch in zip(_simplifications(messages), _simplifications(outline), strict=True):
            if sketch == tried:
                continue
            try:
                if self._loses_nothing(tried := sketch, words, options):
                    # This may still be refused for what it says, such as a call's arguments.
                    return self._tokenizer.encode_chat(real, options)
            except InvalidRequest as error:
                refusal = refusal or error
        raise refusal or InvalidRequest(
            "The model's chat template would leave out some text, image or video of these "
            "messages. Give another with --chat-template.",
            "messages",
        )

    def _loses_nothing(self, outline: Messages, words: list[str], options: ChatOptions) -> bool:
        options = replace(options, around_videos=())
        if options.tools:
            options, words = replace(options, tools=[_TOOL_OUTLINE]), [*words, _TOOL_WORD]
        key = sha256(ascii((outline, options)).encode()).digest()
        if key in self._whole:
            return True
        encoded = self._tokenizer.encode_chat(outline, options)
        ids = [token for token in encoded.token_ids if token >= 0]
        found = _WORD.findall(encoded.text or self._tokenizer.decode(ids))
        images = sum(part["type"] != "text" for message in outline for part in message["content"])
        if len(encoded.token_ids) - len(ids) != images or not {*found} >= {*words}:
            return False
        with self._lock:
            self._whole[key] = None
            if len(self._whole) > _REMEMBERED_OUTLINES:
                self._whole.popitem(last=False)
        return True
