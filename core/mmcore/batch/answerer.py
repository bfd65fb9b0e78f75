"""Asks the model about images and videos, and prepares the next ones meanwhile."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from mmcore.api.client import EngineClient
from mmcore.batch.concurrency import SizeLimiter
from mmcore.batch.schema import Schema
from mmcore.batch.tables import Row
from mmcore.engine.request import Request
from mmcore.errors import EngineError, InvalidRequest, StartupError, drop_tracebacks
from mmcore.inputs.budget import Reservations
from mmcore.inputs.on_disk import FileOnDisk
from mmcore.inputs.prompts import Prompt
from mmcore.machine import usable_cores
from mmcore.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from mmcore.tokenizing.base import ChatOptions

_QUEUED_STEPS = 4  # steps' worth of prompts may wait in the engine; more would only hold pixels
_MAX_PREPARING = 32
_PREPARING_BYTES = 256 << 20  # the total size of the files being decoded


@dataclass(frozen=True)
class Question:
    prompt: str | None
    schema: Schema | None
    low_detail: bool
    max_tokens: int
    temperature: float
    skip_special_tokens: bool
    video_rates: Mapping[str, float]  # `fps` and `num_frames`, where they were given


@dataclass(frozen=True)
class VideoFile:
    read: Callable[[], bytes | FileOnDisk]


class Answerer:
    def __init__(self, client: EngineClient, question: Question, *, has_images: bool) -> None:
        self._client, self._frontend, self._question = client, client.frontend, question
        schema = question.schema
        self._params = SamplingParams(
            **{**self._frontend.sampling_defaults, "temperature": question.temperature},
            max_tokens=self._frontend.family.sampling_defaults.token_limit(question.max_tokens),
            skip_special_tokens=question.skip_special_tokens,
            structured_outputs=None if schema is None else StructuredOutputsParams(json=schema),
            output_kind=RequestOutputKind.DELTA,
        )
        capacity, replicas = self._frontend.worker_info.capacity, len(client.pool.replicas)
        preparing = min(_MAX_PREPARING, 1 + usable_cores())
        self.concurrency = replicas * capacity.sequences + preparing
        self._preparing = SizeLimiter(_PREPARING_BYTES, min_items=2)
        self._preparing_videos = SizeLimiter(_PREPARING_BYTES, min_items=1)
        self._min_file_bytes = _PREPARING_BYTES // preparing
        self._queued_tokens = SizeLimiter(
            replicas * _QUEUED_STEPS * capacity.step_tokens, min_items=2 * replicas
        )
        self._check_question(has_images)

    async def reserve(self, file_bytes: int) -> str:
        """Waits until another image may be prepared, and returns the name to give to `answer`."""
        name = uuid.uuid4().hex
        await self._preparing.enter(name, max(file_bytes, self._min_file_bytes))
        return name

    async def reserve_video(self, file_bytes: int) -> str:
        """Likewise, but no video starts beside a large one, which may be held in memory."""
        name = await self.reserve(file_bytes)
        await self._preparing_videos.enter(name, file_bytes)
        return name

    async def answer(self, name: str, media: Any, text: str) -> Row:
        """`media` is a `VideoFile`, or an image in any form that a message may hold."""
        with closing(Reservations()) as reservations:
            try:
                try:
                    prepared = await self._client.in_thread(
                        self._prepare, media, text, reservations
                    )
                    del media  # the file is not needed while the answer is written
                    await self._queued_tokens.enter(name, len(prepared[0].token_ids))
                finally:
                    self._preparing.leave(name)
                    self._preparing_videos.leave(name)
                return await self._generate(name, *prepared)
            except (InvalidRequest, EngineError) as error:
                drop_tracebacks(error)
                return {"error": _reworded(str(error))}
            finally:
                self._queued_tokens.leave(name)

    async def _generate(self, name: str, prompt: Prompt, requests: list[Request]) -> Row:
        text, tokens, reason = "", 0, None
        async with aclosing(self._client.stream(name, prompt, requests)) as outputs:
            async for output in outputs:
                self._queued_tokens.leave(name)
                for part in output.outputs:
                    text, tokens = text + part.text, tokens + len(part.token_ids)
                    reason = part.finish_reason
        counts = {"prompt_tokens": len(prompt.token_ids), "completion_tokens": tokens}
        for video in requests[0].videos:
            counts |= {"frames": video.frames, "frames_wanted": video.frames_wanted}
        return {"finish_reason": reason, **counts, **self._result(text, reason, tokens)}

    def _result(self, text: str, reason: str | None, tokens: int) -> Row:
        if self._question.schema is None:
            return {"output": text}
        if reason == "length":
            limit = "--max-tokens" if tokens >= self._question.max_tokens else "--max-model-len"
            remedy = f"Raise {limit}, or bound the schema with maxLength and maxItems."
            return {"error": f"The answer was cut after {tokens} tokens. {remedy}", "text": text}
        try:
            output = json.loads(text)
            json.dumps(output, allow_nan=False)  # 1e999 is read as infinity
        except (ValueError, RecursionError) as error:
            return {"error": f"The answer cannot be kept as JSON: {error}.", "text": text}
        return {"output": output}

    def _prepare(
        self, media: Any, text: str, reservations: Reservations
    ) -> tuple[Prompt, list[Request]]:
        if isinstance(media, VideoFile):
            part = {"video": media.read(), **self._question.video_rates}
        else:
            part = {"image": media}
        prompt = self._prompt(part, text, self._question.low_detail)
        requests = self._frontend.admission.admit(prompt, self._params, reservations)
        return replace(prompt, images=(), videos=()), requests

    def _prompt(self, part: Mapping[str, Any], text: str, low_detail: bool) -> Prompt:
        part = {**part, "detail": "low" if low_detail else "high"}
        messages = [{"role": "user", "content": [part, text or self._question.prompt or ""]}]
        return self._frontend.prompts.from_messages(
            messages, ChatOptions(), max_tokens=self._params.max_tokens
        )

    def _check_question(self, has_images: bool) -> None:
        """Ends the run at once if every row would fail, as with a text-only model."""
        blank = Image.new("RGB", (64, 64))
        as_video = not has_images and self._frontend.family.takes_videos
        part = {"video": [blank, blank]} if as_video else {"image": blank}
        try:
            self._frontend.admission.check(self._prompt(part, "", low_detail=True), self._params)
        except (InvalidRequest, EngineError) as error:
            raise StartupError(str(error)) from None


def _reworded(message: str) -> str:
    """A row has one file, and its settings are flags."""
    message = re.sub(r"(Image|Video) 1 ", "The file ", message, count=1)
    return message.replace("of video 1,", "of the file,").replace(" num_frames", " --num-frames")
