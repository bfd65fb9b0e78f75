"""Runs a chat request, and translates its answer into blocks: thoughts, texts and calls."""

from __future__ import annotations

import json
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from starlette.responses import Response

from mmcore.server.chat import ChatGeneration
from mmcore.server.generation import RouteContext
from mmcore.server.translations.bodies import TranslatedBody
from mmcore.server.translations.parsing import Transcript
from mmcore.server.transport import Json, json_response
from mmcore.server.writing import LargeJson, NamedEventStream

Kind = Literal["thought", "text", "function", "custom"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str | None = None
    name: str = ""
    parts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments or its input."""
        return "".join(self.parts)


def parsed_arguments(arguments: str) -> Json:
    """Empty if the call was cut short, which the stop reason tells."""

    def finite(number: str) -> float:
        return max(-sys.float_info.max, min(float(number), sys.float_info.max))

    try:
        parsed = json.loads(arguments, parse_float=finite)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


class Reply(ABC):
    """Each `on_` method returns the protocol's events for that moment of a stream.

    An answer that is not streamed takes the same path, as one chunk, so the two cannot differ.
    The constructor tokenizes the prompt, so call it in a thread.
    """

    def __init__(self, route: RouteContext, body: TranslatedBody) -> None:
        transcript = Transcript(body.chat_names)
        chat = body.as_chat(transcript)
        with transcript.translating_errors():
            self._chat = ChatGeneration(route, chat)
        self._client, self._streams = route.client, chat.stream
        self.model = route.model
        self.blocks: list[Block] = []
        self.usage: Json = {}
        self.about_videos: Json = {}  # the chat answer's `videos` field, if it has one
        self.last_choice: Json = {}  # the chat choice that has the finish reason
        self._unsent_logprobs: list[Json] = []  # of tokens whose text is still held back
        self._scored_tokens = 0

    @property
    def thought_tokens(self) -> int:
        return int(self.usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0))

    @abstractmethod
    def whole(self) -> Json: ...

    def on_start(self) -> Iterable[Json]:
        return ()

    def on_first_token(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def on_block_start(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def on_block_delta(self, block: Block, text: str, logprobs: list[Json]) -> Iterable[Json]: ...

    @abstractmethod
    def on_block_end(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def on_end(self) -> Iterable[Json]: ...

    @abstractmethod
    def on_error(self, error: Exception) -> Iterable[Json]: ...

    async def respond(self) -> Response:
        if self._streams:
            return NamedEventStream(self._events(), self.on_error)
        return await self._client.in_thread(self._whole_response, await self._chat.whole())

    def _whole_response(self, answer: Json) -> Response:
        self._note(answer)
        deque(chain(self._read(answer), self._finish()), maxlen=0)  # fills in the blocks
        is_large = any(block.logprobs for block in self.blocks)
        return LargeJson(self.whole()) if is_large else json_response(self.whole())

    async def _events(self) -> AsyncGenerator[Json, None]:
        for event in self.on_start():
            yield event
        async with aclosing(self._chat.events()) as chunks:
            first = True
            async for chunk in chunks:
                self._note(chunk)
                for event in (*(self.on_first_token() if first else ()), *self._read(chunk)):
                    yield event
                first = False
        for event in (*self._finish(), *self.on_end()):
            yield event

    def _note(self, chunk: Json) -> None:
        self.usage = chunk.get("usage") or self.usage
        if "videos" in chunk:
            self.about_videos = {"videos": chunk["videos"]}

    def _read(self, chunk: Json) -> Iterator[Json]:
        for choice in chunk["choices"]:
            new = choice.get("message") or choice["delta"]
            scores = [*(choice.get("logprobs") or {}).get("content", ())]
            self._unsent_logprobs += scores[max(0, self.thought_tokens - self._scored_tokens) :]
            self._scored_tokens += len(scores)
            yield from self._say("thought", new.get("reasoning"))
            yield from self._say("text", new.get("content"))
            for call in new.get("tool_calls") or ():
                kind: Kind = "custom" if "custom" in call else "function"
                if call.get("id"):
                    yield from self._start_block(kind, call["id"], call[kind]["name"])
                yield from self._say(kind, call[kind]["input" if kind == "custom" else "arguments"])
            if choice["finish_reason"]:
                self.last_choice = choice

    def _start_block(
        self, kind: Kind, call_id: str | None = None, name: str = ""
    ) -> Iterator[Json]:
        if self.blocks:
            yield from self.on_block_end(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        yield from self.on_block_start(self.blocks[-1])

    def _say(self, kind: Kind, text: str | None) -> Iterator[Json]:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start_block(kind)
        block, logprobs = self.blocks[-1], []
        if kind != "thought":
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        block.parts.append(text)
        block.logprobs += logprobs
        yield from self.on_block_delta(block, text, logprobs)

    def _finish(self) -> Iterator[Json]:
        if not self.blocks:  # clients assume that there is at least one block
            yield from self._start_block("text")
        self.blocks[-1].logprobs += self._unsent_logprobs
        yield from self.on_block_end(self.blocks[-1])
