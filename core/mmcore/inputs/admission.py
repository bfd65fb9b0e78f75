"""Admission refuses what could never run, and turns the rest into the engine's requests."""

from __future__ import annotations

import copy
import random
from array import array
from collections.abc import Iterable
from hashlib import sha256
from itertools import count
from numbers import Integral
from typing import NamedTuple

from mmcore.args import EngineArgs
from mmcore.engine.request import Request, with_spans
from mmcore.engine.scores import BYTES_PER_SCORE
from mmcore.errors import ContextOverflow, InvalidRequest
from mmcore.family import Family
from mmcore.grammar.compiler import Compiler
from mmcore.grammar.constraint import constraint_of
from mmcore.inputs.adapters import Adapters
from mmcore.inputs.budget import Budget, Reservations
from mmcore.inputs.image_pipeline import ImagePipeline
from mmcore.inputs.prompts import Prompt, check_unicode
from mmcore.inputs.video_pipeline import VideoPipeline
from mmcore.log import note_no_effect
from mmcore.machine import available_memory
from mmcore.sampling_params import RequestOutputKind, SamplingParams
from mmcore.step import WorkerInfo, unbroken_runs

_WAITING_PIXELS_SHARE = 0.1  # of free memory; requests beyond it wait with their files undecoded
_SCORES_SHARE = 0.1
_LONGEST_SALT = 64  # a longer one is replaced with its hash


class Origin(NamedTuple):
    """What all the requests of one HTTP request or library call have in common."""

    caller_id: int
    priority: int


class Admission:
    def __init__(
        self,
        args: EngineArgs,
        family: Family,
        worker: WorkerInfo,
        images: ImagePipeline,
        videos: VideoPipeline,
    ) -> None:
        self._family, self._worker_info = family, worker
        self._max_logprobs = args.max_logprobs
        self._images, self._videos = images, videos
        self._pixels = Budget(int(available_memory() * _WAITING_PIXELS_SHARE))
        self._scores = Budget(int(available_memory() * _SCORES_SHARE))
        self._by_priority = args.scheduling_policy == "priority"
        self._seeds, self._seeded = random.Random(args.seed), args.seed is not None
        self._ids = count()
        self.grammars = Compiler(family, worker.output_vocab_size)
        self.adapters = Adapters(args, family, worker.adapter_room)

    def check(self, prompt: Prompt, params: SamplingParams) -> SamplingParams:
        """Returns the params as the engine takes them, with their grammar compiled."""
        self.check_prompt(prompt)
        self.check_params(params)
        return self.grammars.constrain(params, thoughts=prompt.thoughts)

    def check_token_ids(self, name: str, token_ids: Iterable[int]) -> None:
        _check_ids(name, token_ids, self._worker_info.input_vocab_size)

    def check_alternatives(self, name: str, wanted: int | None) -> None:
        if (wanted or 0) > self._max_logprobs >= 0:
            raise InvalidRequest(
                f"{name} asks for more than {self._max_logprobs} alternatives. Ask for fewer, "
                f"or restart with a larger --max-logprobs.",
                name,
            )

    def admit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        reservations: Reservations | None = None,
        origin: Origin | None = None,
    ) -> list[Request]:
        return self.build_requests(prompt, self.check(prompt, params), reservations, origin)

    def new_origin(self, priority: int = 0) -> Origin:
        if not isinstance(priority, Integral):
            raise InvalidRequest(
                f"priority must be a whole number, lower for sooner; got {priority!r:.40}.",
                "priority",
            )
        if priority and not self._by_priority:
            note_no_effect("priority", "it needs --scheduling-policy priority")
        return Origin(next(self._ids), int(priority) if self._by_priority else 0)

    def reserve_scores(self, requests: Iterable[Request], reservations: Reservations) -> None:
        """Wait until there is room for all the logprobs that these may come to hold."""
        if scores := sum(map(_most_scores_held, requests)):
            reservations.wait_for(self._scores, scores * BYTES_PER_SCORE)

    def build_requests(
        self,
        prompt: Prompt,
        params: SamplingParams,
        reservations: Reservations | None = None,
        origin: Origin | None = None,
        stop_token_ids: frozenset[int] | None = None,
    ) -> list[Request]:
        """One request for each of the `n` answers, from a prompt and params that passed `check`.

        It decodes the images, so it may take a while. With `reservations`, which the caller must
        close, it waits while too many pixels are held. Prompts may share their `stop_token_ids`.
        """
        patches = sum(piece.cost for image in prompt.images for piece in image.plan.pieces)
        for group in (group for video in prompt.videos for group in video.groups):
            patches += len(group.frames) * sum(piece.cost for piece in group.plan.pieces)
        if reservations and patches:
            reservations.wait_for(
                self._pixels, int(patches * self._worker_info.pixel_bytes_per_patch)
            )
        reservations = reservations or Reservations()
        images = [self._images.cut(image, reservations) for image in prompt.images]
        images += [one for video in prompt.videos for one in self._videos.cut(video, reservations)]
        images.sort(key=lambda image: image.start)
        if fitted := self.adapters.find(prompt.lora_request):
            images = [*map(fitted.keyed, images)]
        origin, salt = origin or self.new_origin(), short_salt(prompt.cache_salt)
        token_ids, later_params = array("i", prompt.token_ids), _without_prompt_logprobs(params)
        if stop_token_ids is None:
            stop_token_ids = self.stop_token_ids(params)
        images, room = with_spans(images), self._room(prompt)
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        return [
            Request(
                id=next(self._ids),
                prompt=token_ids,
                images=images,
                params=params if index == 0 else later_params,
                seed=seed + index,
                seeded=self._seeded or params.seed is not None,
                max_tokens=min(params.max_tokens or room, room),
                stop_token_ids=stop_token_ids,
                cache_salt=salt,
                caller_id=origin.caller_id,
                priority=origin.priority,
                adapter=fitted.adapter if fitted else None,
                lora_request=prompt.lora_request,
                videos=[video.usage for video in prompt.videos],
            )
            for index in range(params.n)
        ]

    def _room(self, prompt: Prompt) -> int:
        """For the answer: within the context, and within the KV cache beside the images' keys."""
        return self._worker_info.capacity.room_for_tokens(prompt.plans) - len(prompt.token_ids)

    def stop_token_ids(self, params: SamplingParams) -> frozenset[int]:
        if constraint := constraint_of(params):
            return constraint.stop_token_ids
        ids = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else self._family.stop_token_ids),
        }
        return frozenset(token for token in ids if token < self._worker_info.output_vocab_size)

    def check_prompt(self, prompt: Prompt) -> None:
        capacity, length = self._worker_info.capacity, len(prompt.token_ids)
        if not length:
            raise InvalidRequest("The prompt is empty. Give at least one token.", "prompt")
        if length >= capacity.context:
            from_images = sum(len(image.plan.token_ids) for image in prompt.images)
            share = f", {from_images} of them from images" if from_images else ""
            remedy = "Send fewer images or set detail to 'low'" if from_images else "Shorten it"
            if from_videos := sum(video.layout.tokens for video in prompt.videos):
                share += f", {from_videos} of them from video"
                remedy = "Shorten it, or lower num_frames"
            if capacity.context < self._family.claim.decoder.max_length:
                remedy += ", or restart with a larger --max-model-len"
            raise ContextOverflow(
                f"This model's maximum context length is {capacity.context} tokens, the answer "
                f"included, so the prompt is too long: it is {length} tokens{share}. {remedy}.",
                "prompt",
                tokens=length,
                most=capacity.context - 1,
            )
        if self._room(prompt) < 1:
            raise ContextOverflow(
                f"This model's maximum context length is {capacity.context} tokens, but the "
                f"prompt is too long for the KV cache with its {len(prompt.images)} images. Send "
                f"fewer, set detail to 'low', or restart with a larger --kv-cache-memory-bytes.",
                "prompt",
            )
        self.check_token_ids("prompt", prompt.token_ids)
        check_unicode(prompt.cache_salt, "cache_salt")
        self.adapters.find(prompt.lora_request)
        named = [(f"Image {image.number}", image.plan) for image in prompt.images]
        named += [(f"Video {v.input.number}", g.plan) for v in prompt.videos for g in v.groups]
        for name, plan in named:
            pieces = plan.pieces
            too_costly = max(piece.cost for piece in pieces) > capacity.piece_budget
            if longest := capacity.longest_span:
                too_costly |= any(len(run) > longest for run in unbroken_runs(plan))
            if too_costly or sum(piece.rows for piece in pieces) > capacity.piece_rows:
                raise InvalidRequest(
                    f"{name} needs more memory than was set aside at start-up. Give these "
                    f"settings to the engine, with --mm-processor-kwargs.",
                    "mm_processor_kwargs",
                )

    def check_params(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            _check_ids(name, getattr(params, name) or (), self._worker_info.output_vocab_size)
        self.check_alternatives("logprobs", params.logprobs)
        self.check_alternatives("prompt_logprobs", params.prompt_logprobs)
        check_unicode(params.stop, "stop")
        allowed = params.allowed_token_ids or range(self._worker_info.output_vocab_size)
        stops = self.stop_token_ids(params)
        if params.min_tokens and all(token in stops for token in allowed):
            raise InvalidRequest(
                "min_tokens forbids stop tokens, and no other token is allowed.", "min_tokens"
            )


def short_salt(salt: str) -> str:
    check_unicode(salt, "cache_salt")
    return salt if len(salt) <= _LONGEST_SALT else sha256(salt.encode()).hexdigest()


def _most_scores_held(request: Request) -> int:
    params, scores = request.params, 0
    if params.prompt_logprobs is not None:
        scores += len(request.prompt) * (params.prompt_logprobs + 2)
    if params.logprobs is not None and params.output_kind is not RequestOutputKind.DELTA:
        scores += request.max_tokens * (params.logprobs + 2)
    return scores


def _check_ids(name: str, token_ids: Iterable[int], size: int) -> None:
    if (largest := max(token_ids, default=0)) >= size:
        raise InvalidRequest(
            f"{name} has the token id {largest}, but this model's ids end at {size - 1}.", name
        )


def _without_prompt_logprobs(params: SamplingParams) -> SamplingParams:
    if params.prompt_logprobs is not None:
        params = copy.copy(params)
        params.prompt_logprobs = None
    return params
