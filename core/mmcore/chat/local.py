"""A model that the command loads itself. It runs in a child, which Ctrl-C does not reach."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from mmcore.api.client import EngineClient
from mmcore.args import EngineArgs
from mmcore.background import in_background
from mmcore.chat.conversation import ChatError, Delta, Message
from mmcore.errors import EngineError, InvalidRequest, Overloaded
from mmcore.inputs.budget import Reservations
from mmcore.sampling_params import RequestOutputKind, SamplingParams
from mmcore.tokenizing.base import ChatOptions


class LocalModel:
    def __init__(self, args: EngineArgs, sampling: Mapping[str, Any]) -> None:
        self._client = EngineClient(args)
        self._frontend = self._client.frontend
        defaults = self._frontend.family.sampling_defaults
        settings = {**defaults.settings, "skip_special_tokens": False, **sampling}
        settings["max_tokens"] = defaults.token_limit(sampling.get("max_tokens"))
        self._max_tokens = sampling.get("max_tokens")
        self._params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)

    def stream(self, messages: list[Message]) -> Generator[Delta, None, None]:
        try:
            with closing(Reservations()) as reservations:
                yield from self._stream(messages, reservations)
        except (InvalidRequest, EngineError, Overloaded) as error:
            raise ChatError(str(error)) from None

    def close(self) -> None:
        self._client.shutdown()

    def _stream(
        self, messages: list[Message], reservations: Reservations
    ) -> Generator[Delta, None, None]:
        def prepare() -> Any:
            prompt = self._frontend.prompts.from_messages(
                messages, ChatOptions(), reservations=reservations, max_tokens=self._max_tokens
            )
            return self._frontend.prepare(prompt, self._params, reservations)

        # In a thread, since Ctrl-C must not cut an exchange with an image worker in two.
        prompt, requests = in_background(prepare).result()
        if prompt.videos:
            yield Delta("", None, "", [vars(video.usage) for video in prompt.videos])
        name, has_output = uuid.uuid4().hex, threading.Event()
        try:
            record = self._client.dispatcher.submit(name, prompt.text, requests, has_output.set)
            while has_output.wait():
                has_output.clear()
                if output := self._client.dispatcher.take(record):
                    if output.error:
                        raise EngineError(output.error)
                    for part in output.outputs:
                        yield Delta(part.text, part.finish_reason, part.reasoning or "")
                    if output.finished:
                        return
        finally:
            self._client.dispatcher.abort(name)
