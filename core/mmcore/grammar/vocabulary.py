"""A model's tokens as llguidance sees them. There is one for each logit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLTokenizer


@dataclass
class Vocabulary:
    """Has the attributes that llguidance's TokenizerWrapper reads."""

    tokens: Sequence[bytes]  # empty for an id that is no token
    special_token_ids: Sequence[int]  # no text in a grammar matches these
    eos_token_id: int
    encode: Callable[[str], list[int]] = lambda _: []
    bos_token_id: None = None

    def __post_init__(self) -> None:
        self._special = set(self.special_token_ids)
        self._token_of_byte = {
            text[0]: token
            for token, text in enumerate(self.tokens)
            if len(text) == 1 and token not in self._special
        }

    def for_llguidance(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize what a grammar forces, which continues a text and is never a special token."""
        # SentencePiece puts a space before a text. A line break takes it, and is dropped.
        for lead in ("", "\n"):
            ids = self.encode(lead + text.decode())
            for rest in (ids, ids[1:], ids[2:]):
                if self._bytes_of(rest) == text and self._special.isdisjoint(rest):
                    return rest
        return [self._token_of_byte[byte] for byte in text if byte in self._token_of_byte]

    def _bytes_of(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[t] if t < len(self.tokens) else b"\xff" for t in ids)
