"""Image markers are numbered, and are not tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmcore.plugin import Encode, HubTokenizer, InvalidRequest, image_slot

FIRST_MARKER = "<|image_1|>"
PLACEHOLDER = "<|image|>"

_LARGEST_ID = 2**32 - 1  # that the tokenizers library can decode
_MARKER = re.compile(r"<\|image_([0-9]+)\|>")
_SPACE_AFTER_TOKEN = re.compile(r"(</?s>|<\|(?!image_)\w+\|>) ")


class NumberedTokenizer(HubTokenizer):
    marker_is_token = False

    def message_text(self, parts: Sequence[Mapping[str, Any]], earlier_images: int) -> str:
        pieces, number, separator = [], earlier_images, ""
        for part in parts:
            is_image = part["type"] == "image"
            number += is_image
            pieces.append(f"<|image_{number}|>\n" if is_image else separator + part["text"])
            separator = "" if is_image else "\n"
        return "".join(pieces)

    def encode_marked(self, text: str, add_special_tokens: bool, encode: Encode) -> list[int]:
        first, *rest = _MARKER.split(text)
        numbers, texts = rest[::2], rest[1::2]
        if set(numbers) != {str(index + 1) for index in range(len(numbers))}:
            raise InvalidRequest(
                f"The prompt's image markers are numbered {', '.join(numbers):.60}. Write "
                f"{FIRST_MARKER}, <|image_2|> and so on, one for each image.",
                "prompt",
            )
        token_ids = encode(first, add_special_tokens)
        for number, following in zip(numbers, texts, strict=True):
            # Microsoft's processor starts every piece of text with BOS.
            token_ids += [image_slot(int(number) - 1), *encode(following, True)]
        return token_ids

    def mark_images(self, token_ids: Sequence[int]) -> list[int]:
        """A marker is one placeholder id or, failing any, spelt out in ordinary tokens."""
        ids, placeholder = list(token_ids), self.token_id(PLACEHOLDER)
        if places := [place for place, token in enumerate(ids) if token == placeholder]:
            for index, place in enumerate(places):
                ids[place] = image_slot(index)
            return ids
        if max(ids, default=0) > _LARGEST_ID:  # the core refuses it
            return ids
        # Encoding puts a space after each special token, and decoding leaves it there.
        text = _SPACE_AFTER_TOKEN.sub(r"\1", self.decode(ids))
        if _MARKER.search(text) and self.encode(text) == ids:
            return self.encode_marked(text, False, self.encode)
        return ids
