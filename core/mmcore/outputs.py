"""Results, in vLLM's shapes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class ToolCall:
    """`arguments` is JSON text. In a delta it is only what is new, of the call number `index`."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass
class CompletionOutput:
    """One of a request's `n` answers.

    `logprobs` has one entry per token id, holding that token first and then the alternatives.
    `finish_reason` is "stop", "length", "repetition", "abort" or "error"; `stop_reason` is the stop
    string or stop token id that matched. `reasoning` is what the model thought before `text`. Its
    tokens are the first `num_reasoning_tokens` of `token_ids`.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    num_reasoning_tokens: int = 0

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class VideoUsage:
    """What was taken from one video. `frames` is below `frames_wanted` if it was thinned to fit."""

    frames: int
    frames_wanted: int
    tokens: int
    duration: float  # in seconds


@dataclass
class RequestOutput:
    """`prompt_logprobs` has one entry per prompt token; None where a token has no score.

    `error` says why a request ended with the finish reason "error".
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    error: str | None = None
    lora_request: Any = None  # as the request gave it
    videos: list[VideoUsage] = field(default_factory=list)
