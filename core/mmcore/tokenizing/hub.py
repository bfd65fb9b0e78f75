"""The tokenizer of a checkpoint in transformers' format.

It runs tokenizer.json as stored, which is what the model was trained with. transformers 5 rebuilds
some tokenizers from their class instead, and then splits some texts differently.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import tokenizers

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest, StartupError
from mmcore.tokenizing.base import (
    ChatOptions,
    Encoded,
    Message,
    Tokenizer,
    image_slot,
    video_slot,
)
from mmcore.tokenizing.literal import SpecialTokens, escape, unescape
from mmcore.tokenizing.template import ChatTemplate, stored_template

Encode = Callable[[str, bool], list[int]]  # like Tokenizer.encode

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "image_token")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell printable bytes as themselves and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_SPELLED_BYTES = re.compile(f"[{re.escape(''.join(_BYTE_OF))}]*")
_TO_LATIN_1 = str.maketrans(_BYTE_OF)


class HubTokenizer(Tokenizer):
    """A family whose markers are not one token overrides `encode_marked` and `message_text`."""

    marker_is_token = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        image_marker: str | None = None,
        video_marker: str | None = None,
    ) -> None:
        config = checkpoint.read_json("special_tokens_map.json")
        config |= checkpoint.read_json("tokenizer_config.json")
        self._backend = _load(checkpoint, config)
        self._named = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _NAMED_TOKENS
            if (token := config.get(name))
        }
        self.eos_token_id = self.token_id(self._named.get("eos_token", ""))
        self._marker = image_marker
        self._marker_id = self.token_id(image_marker) if image_marker else None
        if image_marker and self.marker_is_token and self._marker_id is None:
            raise StartupError(
                f"The tokenizer of {checkpoint.name} has no {image_marker} token. "
                f"Use the tokenizer that was published with the model."
            )
        self._video_marker = video_marker
        self._special = SpecialTokens(self._backend, [m for m in (image_marker, video_marker) if m])
        # Only special tokens have the same ids wherever they stand.
        spelled = self._backend.encode(video_marker or "", add_special_tokens=False).ids
        self._video_ids = spelled if all(token in self._special for token in spelled) else []
        source = stored_template(checkpoint, with_images=image_marker is not None)
        self._templates: dict[str | None, ChatTemplate] = {}
        if source:
            self._templates[None] = ChatTemplate(source, self._named, self._video_marker)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._special.encode(text, {}, add_special_tokens)

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> Encoded:
        add = add_special_tokens and not (self._marker and self._starts_with_bos(text))
        return Encoded(self._encode_with_videos(text, add, self.encode), text)

    def encode_without_videos(self, text: str, add_special_tokens: bool = True) -> Encoded:
        if self._video_ids or not self._video_marker:
            return self.encode_prompt(text, add_special_tokens)
        add = add_special_tokens and not self._starts_with_bos(text)
        return Encoded(self.encode_marked(text, add, self.encode), text)

    def encode_marked(self, text: str, add_special_tokens: bool, encode: Encode) -> list[int]:
        """Tokenize with `encode`, which keeps users' text literal, and put in the image slots."""
        return self.mark_images(encode(text, add_special_tokens))

    def message_text(self, parts: Sequence[Mapping[str, Any]], earlier_images: int) -> str:
        """A message's content, for a chat template that takes only strings."""
        return "\n".join(
            part.get("text", self._video_marker if part.get("type") == "video" else self._marker)
            for part in parts
        )

    def mark_images(self, token_ids: Sequence[int]) -> list[int]:
        images, videos, video = count(), count(), self._video_ids
        marked: list[int] = []
        for token in token_ids:
            marked.append(image_slot(next(images)) if token == self._marker_id else token)
            if video and token == video[-1] and marked[-len(video) :] == video:
                marked[-len(video) :] = [video_slot(next(videos))]
        return marked

    def encode_chat(self, messages: Sequence[Message], options: ChatOptions) -> Encoded:
        template = self._template(options.template)
        marked = text = template.render(messages, options, self.message_text)
        if table := self._special.escape_table([messages, options.tools]):
            escaped = replace(options, tools=escape(options.tools, table))
            marked = template.render(escape(messages, table), escaped, self.message_text)
            specials = self._special.pattern.findall
            if unescape(marked, table) != text and specials(marked) == specials(text):
                marked, table = text, {}  # the template reads the text, and no escaping is needed
        # As in transformers: a processor adds BOS where the template has not; a tokenizer never.
        add = self._marker is not None and not self._starts_with_bos(text)
        if self._video_marker and options.around_videos:
            marked = _surround(marked, self._video_marker, options.around_videos)
        ids = self._encode_with_videos(
            marked, add, lambda part, add: self._special.encode(part, table, add)
        )
        return Encoded(ids, text)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        token: str = self._backend.id_to_token(token_id) or ""
        if token_id in self._added_ids:
            return token.encode()
        if self._is_byte_level and _SPELLED_BYTES.fullmatch(token):
            return token.translate(_TO_LATIN_1).encode("latin-1")
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("\u2581", " ").encode()

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def _encode_with_videos(self, text: str, add_special_tokens: bool, encode: Encode) -> list[int]:
        """A video marker of plain text is tokenized as an image's, then told from it."""
        image, video = self._marker, self._video_marker
        if not (image and video and video in text) or self._video_ids:
            return self.encode_marked(text, add_special_tokens, encode)
        slots = {image: map(image_slot, count()), video: map(video_slot, count())}
        markers = re.finditer("|".join(map(re.escape, slots)), text)
        ids = self.encode_marked(text.replace(video, image), add_special_tokens, encode)
        return [next(slots[next(markers).group()]) if t < 0 else t for t in ids]

    def _starts_with_bos(self, text: str) -> bool:
        return "bos_token" in self._named and text.startswith(self._named["bos_token"])

    def _template(self, source: str | None) -> ChatTemplate:
        if source not in self._templates:
            if source is None:
                raise InvalidRequest(
                    "This model has no chat template. Give one with --chat-template, "
                    "or send a raw prompt instead of messages.",
                    "messages",
                )
            self._templates[source] = ChatTemplate(source, self._named, self._video_marker)
        return self._templates[source]

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self._backend.get_added_tokens_decoder())

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._backend.decoder
        return decoder is not None and decoder.decode(["a", "\u0120b"]) == "a b"


def _surround(text: str, marker: str, around: Sequence[tuple[str, str]]) -> str:
    """A template may have dropped or repeated a marker, which the caller finds by the slots."""
    pairs = iter(around)
    return re.sub(re.escape(marker), lambda _: marker.join(next(pairs, ("", ""))), text)


def _load(checkpoint: Checkpoint, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if not any(map(checkpoint.has, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        raise StartupError(
            f"{checkpoint.name} has no tokenizer.json. Add it, or name a repository or folder "
            f"that has one with --tokenizer."
        )
    try:
        if checkpoint.has("tokenizer.json"):
            backend = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        else:
            from transformers import AutoTokenizer

            converted = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            backend = converted.backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise StartupError(
            f"The tokenizer of {checkpoint.name} cannot be read: {error}. "
            f"Fetch it again, or name another with --tokenizer."
        ) from error
    backend.no_padding()
    backend.no_truncation()
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = config.get("added_tokens_decoder") or {}
    for _, token in sorted(declared.items(), key=lambda entry: int(entry[0])):
        if token["content"] not in known:  # added after tokenizer.json was written
            flags = {
                k: token[k] for k in ("lstrip", "rstrip", "normalized", "special") if k in token
            }
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    return backend
