"""Reads chat messages as clients send them. Their structure alone says where media go."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mmcore.errors import InvalidRequest
from mmcore.grammar.tools import CUSTOM_KEY
from mmcore.inputs.video_files import video_type, video_type_of_url
from mmcore.log import note_no_effect
from mmcore.tokenizing.base import Message

_MOST_PARTS = 20_000  # messages and their parts together
_DEEPEST_CALL = 64
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_FIELDS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_pil": "image_pil",
    "image": "image",
}
_VIDEO_FIELDS = ("video_url", "video", "input_video")
# Clients may write these in the part, beside the video itself.
_VIDEO_SETTINGS = (
    "fps", "num_frames", "nframes", "min_frames", "max_frames", "min_pixels", "max_pixels",
    "total_pixels",
)  # fmt: skip
_IDLE_IN_VIDEO = {
    **dict.fromkeys(["resized_height", "resized_width"], "use max_pixels, or resize the video"),
    "raw_fps": "listed frames are timed by sample_fps",
}
_FILE_TYPES = ("file", "input_file")
_THOUGHT_TYPES = ("thinking", "redacted_thinking", "reasoning")
# Claude Code starts its system prompt with this. Its checksum would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\s*x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;?)*\s*")


@dataclass(frozen=True)
class ImageSource:
    content: Any  # a URL, or whatever RawImage takes
    low_detail: bool = False
    file_name: str | None = None  # set for a `file` part, which may turn out to have several pages


@dataclass(frozen=True)
class VideoPart:
    content: Any  # a URL, a list of its frames' URLs, or whatever `video_source` takes
    low_detail: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # for this video alone


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    images: list[ImageSource] = field(default_factory=list)
    videos: list[VideoPart] = field(default_factory=list)

    def with_pages(self, pages: Sequence[Sequence[ImageSource]]) -> Conversation:
        """Each image part gives way to its own `pages`."""
        counts, messages = map(len, pages), []
        for message in self.messages:
            parts = []
            for part in message["content"]:
                parts += [dict(part) for _ in range(next(counts) if part["type"] == "image" else 1)]
            messages.append({**message, "content": parts})
        return Conversation(messages, [page for own in pages for page in own], self.videos)


def read_conversation(messages: Any) -> Conversation:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequest("messages must be a list of at least one message.", "messages")
    conversation, size = Conversation(), 0
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise InvalidRequest(f"{where} needs a role, one of: {', '.join(_ROLES)}.", "messages")
        content = message.get("content")
        content = [content] if isinstance(content, str) else [] if content is None else content
        if not isinstance(content, Sequence):
            raise InvalidRequest(
                f"{where}.content must be a string or a list of parts.", "messages"
            )
        if (size := size + 1 + len(content)) > _MOST_PARTS:
            raise InvalidRequest(f"messages has over {_MOST_PARTS} messages and parts.", "messages")
        for name in ("audio", "function_call"):
            if message.get(name):
                raise InvalidRequest(f"{where}.{name} is not supported. Leave it out.", "messages")
        if isinstance(message.get("refusal"), str):
            content = [*content, message["refusal"]]
        if _ROLES[role] == "system":  # a prompt may show how to think, in the marks of its API
            content = [
                f"[THINK]{_read_thoughts({}, [part])}[/THINK]" if _is_thought(part) else part
                for part in content
            ]
        parts = [
            _read_part(part, f"{where}.content[{position}]", conversation)
            for position, part in enumerate(content)
            if not (role == "assistant" and _is_thought(part))
        ]
        if _ROLES[role] == "system" and parts and not (parts := _without_billing_header(parts)):
            continue
        extras: dict[str, Any] = {
            key: str(message[key]) for key in ("name", "tool_call_id") if message.get(key)
        }
        if message.get("tool_calls"):
            extras["tool_calls"] = _read_tool_calls(message["tool_calls"], f"{where}.tool_calls")
        if role == "assistant" and (thoughts := _read_thoughts(message, content)):
            extras["reasoning_content"] = thoughts  # the name that chat templates read
        conversation.messages.append({"role": _ROLES[role], "content": parts, **extras})
    if not conversation.messages:
        raise InvalidRequest("messages holds only a billing header. Add a message.", "messages")
    return conversation


def _without_billing_header(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    kept = []
    for part in parts:
        if not (header := _BILLING_HEADER.match(part.get("text", ""))):
            kept.append(part)
        elif rest := part["text"][header.end() :]:
            kept.append({**part, "text": rest})
    return kept


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _THOUGHT_TYPES


def _read_thoughts(message: Mapping[str, Any], content: Sequence[Any]) -> str:
    """The chat template decides which earlier thoughts the model sees again."""
    for name in ("reasoning", "reasoning_content"):
        if message.get(name) and isinstance(message[name], str):
            return str(message[name])
    texts = (part.get("thinking") or part.get("text") for part in content if _is_thought(part))
    return "\n".join(text for text in texts if isinstance(text, str))


def _read_part(part: Any, where: str, conversation: Conversation) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise InvalidRequest(f"{where} must be an object with a type.", "messages")
    implied = (name for name in (*_IMAGE_FIELDS, *_VIDEO_FIELDS, "file", "text") if name in part)
    kind = str(part.get("type") or next(implied, None))
    if kind in _TEXT_FIELDS:
        text = part.get(_TEXT_FIELDS[kind])
        if not isinstance(text, str):
            raise InvalidRequest(f"{where}.{_TEXT_FIELDS[kind]} must be a string.", "messages")
        return {"type": "text", "text": text}
    if kind in _VIDEO_FIELDS:
        conversation.videos.append(_read_video(part, kind, where))
        return {"type": "video"}
    if kind in _FILE_TYPES:
        source = _read_file(part, where)
        if (video := _video_in_file(part, source.content)) is not None:
            conversation.videos.append(VideoPart(video, source.low_detail))
            return {"type": "video"}
    elif kind in _IMAGE_FIELDS:
        source = _read_image(part, kind, where)
    else:
        raise InvalidRequest(
            f"{where} has the type {kind!r:.40}; only text, image_url, video_url and file are "
            f"supported.",
            "messages",
        )
    conversation.images.append(source)
    return {"type": "image"}


def _file_fields(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return part["file"] if isinstance(part.get("file"), Mapping) else part


def _video_in_file(part: Mapping[str, Any], data: str | bytes) -> str | bytes | None:
    name = str(_file_fields(part).get("filename") or "")
    if isinstance(data, bytes):
        return data if video_type(data, name) else None
    if not video_type_of_url(data, name):
        return None
    return data if ":" in data[:64] else f"data:;base64,{data}"


def _read_file(part: Mapping[str, Any], where: str) -> ImageSource:
    file = _file_fields(part)
    data = file.get("file_url") or file.get("file_data")
    if not isinstance(data, str | bytes):
        cause = (
            "has a file_id, but no files are stored here" if file.get("file_id") else "has no data"
        )
        raise InvalidRequest(
            f'{where} {cause}. Send the file itself, as "file": {{"file_data": '
            f'"data:application/pdf;base64,..."}}.',
            "messages",
        )
    name = f"{file['filename']!r:.200}" if file.get("filename") else f"in {where}"
    return ImageSource(data, _is_low(file.get("detail", part.get("detail")), where), name)


def _read_image(part: Mapping[str, Any], kind: str, where: str) -> ImageSource:
    content: Any = part.get(_IMAGE_FIELDS[kind], part.get("url"))
    detail = part.get("detail")
    if isinstance(content, Mapping):
        content, detail = content.get("url"), content.get("detail", detail)
    if content is None or (_IMAGE_FIELDS[kind] == "image_url" and not isinstance(content, str)):
        raise InvalidRequest(f'{where} needs an image, as "image_url": {{"url": ...}}.', "messages")
    return ImageSource(content, _is_low(detail, where))


def _read_video(part: Mapping[str, Any], kind: str, where: str) -> VideoPart:
    fields, content = dict(part), part.get(kind, part.get("video_url", part.get("url")))
    if isinstance(content, Mapping):
        fields |= content
        data = content.get("data")  # bare base64, as in an `input_video` part
        content = content.get("url", f"data:;base64,{data}" if isinstance(data, str) else None)
    if content is None or (kind != "video" and not isinstance(content, str)):
        raise InvalidRequest(f'{where} needs a video, as "video_url": {{"url": ...}}.', "messages")
    for name in ("video_start", "video_end"):
        if fields.get(name):
            raise InvalidRequest(
                f"{where}.{name} is not supported. Cut the video before sending it.", "messages"
            )
    for name in _IDLE_IN_VIDEO.keys() & fields.keys():
        note_no_effect(f"A video's {name}", _IDLE_IN_VIDEO[name])
    settings = {name: fields[name] for name in _VIDEO_SETTINGS if name in fields}
    if isinstance(content, list) and (rate := fields.get("sample_fps")) is not None:
        with suppress(ValueError):  # some clients write it as a string
            rate = float(rate) if isinstance(rate, str) else rate
        settings["fps"] = rate
    return VideoPart(content, _is_low(fields.get("detail"), where), settings)


def _is_low(detail: Any, where: str) -> bool:
    if detail not in (None, "auto", "low", "high", "original"):
        raise InvalidRequest(f"The detail of {where} must be auto, low or high.", "messages")
    return bool(detail == "low")


def _read_tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """The API sends arguments as JSON text; chat templates expect an object."""
    try:
        read = [*map(_as_function_call, calls)]
        for function in (call["function"] for call in read):
            if isinstance(function.get("arguments"), str):
                with suppress(ValueError):  # a model may have written broken JSON; keep it as text
                    function["arguments"] = json.loads(function["arguments"] or "{}")
        check_depth(read, _DEEPEST_CALL, where)
    except (TypeError, KeyError, ValueError, RecursionError):
        raise InvalidRequest(
            f"{where} must be a list of calls, each a function with JSON arguments.", "messages"
        ) from None
    return read


def _as_function_call(call: Any) -> dict[str, Any]:
    call = {**call}
    if call.get("type") != "custom":
        return {**call, "function": dict(call["function"])}
    custom = call.pop("custom")
    function = {"name": custom["name"], "arguments": {CUSTOM_KEY: custom["input"]}}
    return {**call, "type": "function", "function": function}


def check_depth(value: Any, limit: int, name: str) -> None:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    raise InvalidRequest(f"{name} is nested more than {limit} levels deep. Flatten it.")
