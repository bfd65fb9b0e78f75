"""What the core needs from a tokenizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# {"role": ..., "content": [{"type": "text", "text": ...} or {"type": "image"}, ...]}, and whatever
# else the client sent beside them, such as "tool_calls". A video is {"type": "video"}.
Message = dict[str, Any]


def image_slot(index: int) -> int:
    """The stand-in id for a request's image number `index`, counted from 0."""
    return -1 - index


def video_slot(index: int) -> int:
    """The stand-in id for a request's video number `index`, counted from 0."""
    return -(1 << 30) - index


@dataclass(frozen=True)
class ChatOptions:
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # As OpenAI's API takes them. If the encoding leaves them out, the core adds an instruction.
    tools: Sequence[Mapping[str, Any]] = ()
    # For each video, the text to write before and after its marker. Empty if none has any.
    around_videos: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Encoded:
    """A prompt with one `image_slot` wherever an image goes, and a `video_slot` for each video."""

    token_ids: list[int]
    text: str | None = None


class Tokenizer(ABC):
    """Its methods are called from several threads at once."""

    eos_token_id: int | None = None

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Plain tokenization, in which a special token's name is that token."""

    @abstractmethod
    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> Encoded:
        """Tokenize a raw prompt, in which the user has written image and video markers."""

    def encode_without_videos(self, text: str, add_special_tokens: bool = True) -> Encoded:
        """As `encode_prompt`, for a request with no video: a marker that is only text stays so."""
        return self.encode_prompt(text, add_special_tokens)

    @abstractmethod
    def mark_images(self, token_ids: Sequence[int]) -> list[int]:
        """Put image and video slots in place of the markers in a prompt that came as token ids."""

    @abstractmethod
    def encode_chat(self, messages: Sequence[Message], options: ChatOptions) -> Encoded:
        """Tokenize a conversation. Whatever its text says stays text. Raises InvalidRequest."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Bytes that are not a whole character become U+FFFD, and unknown ids nothing."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text; perhaps only part of a character."""

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of a token with exactly this name."""

    def is_special(self, token_id: int) -> bool:
        """Whether the token is a control token, which constrained text may not hold."""
        return self.decode([token_id], skip_special_tokens=True) != self.decode([token_id])
