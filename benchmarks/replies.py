"""Records a streamed answer, and counts its tokens up to the point where it starts to loop."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

REPEAT_CHARACTERS = 40
_TAG = re.compile(r"</?\w+>")
_PRIVATE_USE = 0xF0000


def first_repeat(text: str, checked: int = 0) -> int | None:
    """Where the first 40 characters that have appeared before begin.

    `checked` is the length of a prefix that is known to hold no repeat.
    """
    for end in range(max(checked, REPEAT_CHARACTERS) + 1, len(text) + 1):
        start = end - REPEAT_CHARACTERS
        if text.find(text[start:end], 0, end - 1) >= 0:
            return start
    return None


def markup_loops(text: str) -> bool:
    """A tag counts as one character, since every table repeats 40 characters of tags."""
    letters: dict[str, str] = {}
    folded = _TAG.sub(
        lambda tag: letters.setdefault(tag[0], chr(_PRIVATE_USE + len(letters))), text
    )
    return first_repeat(folded) is not None


class Tick(NamedTuple):
    """A chunk's arrival, and the answer's size with it."""

    time: float
    characters: int
    tokens: int


@dataclass
class Reply:
    """One streamed answer. All times are perf_counter readings."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    sent: float = 0.0
    ticks: list[Tick] = field(default_factory=list)  # from the first text on
    text: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0
    finish_reason: str | None = None
    repeat: int | None = None  # where the text starts to loop
    watch_repeats: bool = True

    def add(self, chunk: dict[str, Any], time: float) -> None:
        choice = chunk["choices"][0] if chunk.get("choices") else None
        piece = (choice.get("delta", {}).get("content") or "") if choice else ""
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            self.output_tokens = usage["completion_tokens"]
        elif piece:
            self.output_tokens += 1  # llama.cpp keeps no running count, but sends each token alone
        if not choice:
            return
        self.finish_reason = choice.get("finish_reason")
        checked, self.text = len(self.text), self.text + piece
        if self.watch_repeats and self.repeat is None:
            self.repeat = first_repeat(self.text, checked)
        if self.text and (not self.ticks or self.output_tokens > self.ticks[-1].tokens):
            self.ticks.append(Tick(time, len(self.text), self.output_tokens))

    @property
    def ttft(self) -> float:
        return self.ticks[0].time - self.sent

    @property
    def last_counted(self) -> Tick:
        """A chunk that reaches into the repeat is left out, with its tokens and its time."""
        end = len(self.text) if self.repeat is None else self.repeat
        return next((t for t in reversed(self.ticks) if t.characters <= end), self.ticks[0])

    @property
    def decode_rate(self) -> float:
        return decode_rate([self])


def decode_rate(replies: Sequence[Reply]) -> float:
    """Tokens a second after each first chunk, for answers that ran one after another."""
    tokens = sum(reply.last_counted.tokens - reply.ticks[0].tokens for reply in replies)
    seconds = sum(reply.last_counted.time - reply.ticks[0].time for reply in replies)
    return tokens / seconds if seconds else 0.0


def output_rate(batches: Sequence[Sequence[Reply]]) -> float:
    """Tokens a second, prefill included. The answers of a batch ran together."""
    tokens = sum(reply.last_counted.tokens for batch in batches for reply in batch)
    return tokens / sum(
        max(reply.last_counted.time for reply in batch) - min(reply.sent for reply in batch)
        for batch in batches
    )
