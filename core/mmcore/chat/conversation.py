"""The messages so far, and the files that go with the next one."""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from mmcore.chat.attachments import Part, read_part, video_fields
from mmcore.errors import StartupError

Message = dict[str, Any]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed


class Delta(NamedTuple):
    text: str
    finish_reason: str | None
    thought: str
    videos: Sequence[Mapping[str, Any]] = ()  # what was taken from each, as a chat's answer has it


class Attachment(NamedTuple):
    name: str
    part: Part


def printable(text: str) -> str:
    """Control characters could drive a terminal, even at the far end of a pipe."""
    return _CONTROL.sub("\ufffd", text.replace("\r", ""))


class ChatError(StartupError):
    """A file or a turn has failed. A conversation can go on."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # it may quote a server


class Model(Protocol):
    def stream(self, messages: list[Message]) -> Generator[Delta, None, None]:
        """Closing it stops the answer. Raises ChatError."""

    def close(self) -> None: ...


class Conversation:
    def __init__(
        self, system_prompt: str | None, detail: str | None, rates: Mapping[str, float]
    ) -> None:
        """`rates` has the `fps` and `num_frames` of each video that has none of its own."""
        self._system_messages = (
            [{"role": "system", "content": system_prompt}] if system_prompt else []
        )
        self._detail, self._rates = detail, rates
        self._messages: list[Message] = []
        self._videos: list[str] = []  # the names of those in the messages
        self._told: set[str] = set()
        self.attached: list[Attachment] = []

    def clear(self) -> None:
        self._messages, self._videos, self._told, self.attached = [], [], set(), []

    def attach(
        self, name: str, *, as_video: bool = False, rates: Mapping[str, float] | None = None
    ) -> None:
        """`name` is a path or a URL."""
        try:
            part = read_part(name, as_video, self._detail)
        except ValueError as error:
            raise ChatError(str(error)) from None
        if fields := video_fields(part):
            fields.update(rates or self._rates)
        self.attached.append(Attachment(name, part))

    def ask(self, model: Model, prompt: str) -> Generator[Delta, None, None]:
        """An answer that is stopped is kept as far as it got. A turn that fails is forgotten."""
        content = [*(part for _, part in self.attached), {"type": "text", "text": prompt}]
        question, answer = {"role": "user", "content": content}, ""
        videos = self._video_names
        try:
            with closing(
                model.stream([*self._system_messages, *self._messages, question])
            ) as deltas:
                for delta in deltas:
                    answer += delta.text
                    yield delta
        except ChatError as error:
            self.attached, answer = [], ""
            raise ChatError(_with_names(str(error), videos)) from None
        finally:
            if answer:
                self.attached, self._videos = [], videos
                self._messages += [question, {"role": "assistant", "content": answer.strip()}]

    def newly_thinned(self, delta: Delta) -> list[str]:
        """A note on each video that was thinned, unless an earlier turn has had the same."""
        notes = [
            f"{name} was thinned from {video['frames_wanted']} frames to {video['frames']}, to fit "
            f"the context."
            for name, video in zip(self._video_names, delta.videos, strict=False)
            if video["frames"] < video["frames_wanted"]
        ]
        notes = [note for note in notes if note not in self._told]
        self._told.update(notes)
        return notes

    @property
    def _video_names(self) -> list[str]:
        return [*self._videos, *(name for name, part in self.attached if video_fields(part))]


def _with_names(message: str, videos: Sequence[str]) -> str:
    """The model counts videos, and the user knows them by name."""
    names = {str(number): name for number, name in enumerate(videos, 1)}
    return re.sub(r"\b[Vv]ideo (\d+)\b", lambda found: names.get(found[1], found[0]), message)
