"""Runs a chat request, and retells its answer as a series of blocks: texts and tool calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain

from starlette.responses import Response

from mmcore.server.chat import ChatGeneration
from mmcore.server.generation import Call
from mmcore.server.translations.bodies import TranslatedBody
from mmcore.server.translations.reading import Transcript
from mmcore.server.transport import Json, NamedEventStream, json_response


@dataclass
class Block:
    index: int
    call_id: str | None = None  # None for text
    name: str = ""
    parts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class Reply(ABC):
    """Build it in a thread. A whole answer is read as one chunk, so it equals a stream's sum."""

    generation: type[ChatGeneration] = ChatGeneration

    def __init__(self, call: Call, body: TranslatedBody) -> None:
        transcript = Transcript(body.chat_names)
        chat = body.as_chat(transcript)
        with transcript.in_the_callers_words():
            self._chat = self.generation(call, chat)
        self._client, self._streams = call.client, chat.stream
        self.model = call.model
        self.blocks: list[Block] = []
        self.usage: Json = {}
        self.ending: Json = {}  # the chat choice that has the finish reason
        self._unsent_logprobs: list[Json] = []  # of tokens whose text is still held back

    @abstractmethod
    def whole(self) -> Json: ...

    def opened(self) -> Iterable[Json]:
        return ()

    def began(self) -> Iterable[Json]:
        """The first token has come."""
        return ()

    @abstractmethod
    def block_opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str, logprobs: list[Json]) -> Json: ...

    @abstractmethod
    def block_closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self) -> Iterable[Json]: ...

    @abstractmethod
    def failed(self, error: Exception) -> Iterable[Json]: ...

    async def respond(self) -> Response:
        if self._streams:
            return NamedEventStream(self._events(), self.failed)
        return await self._client.in_thread(self._retell, await self._chat.whole())

    def _retell(self, answer: Json) -> Response:
        self.usage = answer["usage"]
        deque(chain(self._read(answer), self._finish()), maxlen=0)  # nobody wants the events
        return json_response(self.whole())

    async def _events(self) -> AsyncGenerator[Json, None]:
        for event in self.opened():
            yield event
        async with aclosing(self._chat.events()) as chunks:
            first = True
            async for chunk in chunks:
                self.usage = chunk.get("usage") or self.usage
                for event in (*(self.began() if first else ()), *self._read(chunk)):
                    yield event
                first = False
        for event in (*self._finish(), *self.closed()):
            yield event

    def _read(self, chunk: Json) -> Iterator[Json]:
        for choice in chunk["choices"]:
            new = choice.get("message") or choice["delta"]
            self._unsent_logprobs += (choice.get("logprobs") or {}).get("content", ())
            if new.get("content"):
                if not self.blocks or self.blocks[-1].call_id:
                    yield from self._open()
                yield self._grow(new["content"])
            for call in new.get("tool_calls") or ():
                if call.get("id"):
                    yield from self._open(call["id"], call["function"]["name"])
                if arguments := call["function"].get("arguments"):
                    yield self._grow(arguments)
            if choice["finish_reason"]:
                self.ending = choice

    def _open(self, call_id: str | None = None, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.block_closed(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), call_id, name))
        yield from self.block_opened(self.blocks[-1])

    def _grow(self, text: str) -> Json:
        block, logprobs, self._unsent_logprobs = self.blocks[-1], self._unsent_logprobs, []
        block.parts.append(text)
        block.logprobs += logprobs
        return self.block_grew(block, text, logprobs)

    def _finish(self) -> Iterator[Json]:
        if not self.blocks:  # callers take the first block for granted
            yield from self._open()
        self.blocks[-1].logprobs += self._unsent_logprobs
        yield from self.block_closed(self.blocks[-1])
