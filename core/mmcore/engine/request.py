"""A request as the engine takes it, and what the engine says about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mmcore.checkpoint.adapter_files import Adapter
from mmcore.engine.scores import PackedScores
from mmcore.outputs import VideoUsage
from mmcore.sampling_params import SamplingParams
from mmcore.step import UNENDING, PlacedImage, TokenLogprobs


@dataclass(frozen=True, kw_only=True)
class Request:
    """One answer to one prompt, already checked against the engine's capacity."""

    id: int
    prompt: Sequence[int]
    images: Sequence[PlacedImage] = ()
    params: SamplingParams
    seed: int = 0
    seeded: bool = True  # the user chose the seed, so it must give the same tokens on any device
    max_tokens: int  # at most what the context has room for
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""  # requests share cached prefixes only if their salts are equal
    output: Sequence[int] = ()  # to resume: the tokens that it has produced so far
    caller_id: int | None = None  # shared by the requests of one HTTP request or library call
    priority: int = 0  # lower goes first; the same for all of a caller's requests
    isolated_tokens: int = 0  # if it may have crashed an engine: run it alone for this many tokens
    adapter: Adapter | None = None
    lora_request: object = None  # as the caller gave it; it stays in the frontend
    videos: Sequence[VideoUsage] = ()  # for the answer; their groups of frames are among `images`


@dataclass(slots=True)
class EngineOutput:
    """A request's next tokens, or its failure."""

    request_id: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: Sequence[TokenLogprobs] = ()  # for each token, if they were asked for
    finish_reason: str | None = None
    error: str | None = None
    # With the first token only:
    cached_tokens: int | None = None
    prompt_logprobs: PackedScores | None = None


def with_spans(images: Sequence[PlacedImage]) -> list[PlacedImage]:
    """Under cross-attention, an image is attended to until the next one that is not adjacent."""
    placed: list[PlacedImage] = []
    for image in reversed(images):
        until = UNENDING
        if placed:
            adjacent = placed[-1].start == image.start + len(image.plan.token_ids)
            until = placed[-1].attended_until if adjacent else placed[-1].start
        placed.append(replace(image, attended_until=until))
    return placed[::-1]
