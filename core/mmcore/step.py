"""What the scheduler and the worker tell each other. Plain data.

A plan holds all that its step needs. The worker keeps nothing per request that it cannot rebuild,
so abandoning a step leaves nothing to undo there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mmcore.plugin import ImagePlan, Pixels
from mmcore.sampling_params import SamplingParams
from mmcore.shared_memory import SharedArray

UNENDING = 2**31 - 1
IN_FLIGHT = -1  # in place of the token that the step before is still sampling

# (token id, logprob, rank): first the token that was chosen or given, then the likeliest others.
Scores = list[tuple[int, float, int]]


@dataclass(frozen=True)
class Piece:
    key: bytes  # a hash of the pixels
    pixels: Pixels | SharedArray  # shared if an image worker has cut them
    cost: int
    rows: int


@dataclass(frozen=True)
class PlacedImage:
    key: bytes  # a hash of the pieces and their layout
    start: int  # where the plan's token run begins in the prompt
    plan: ImagePlan
    pieces: Sequence[Piece]
    attended_until: int = UNENDING  # under cross-attention

    @property
    def run(self) -> range:
        return range(self.start, self.start + len(self.plan.token_ids))

    @property
    def span(self) -> range:
        """The token positions that need this image."""
        if self.plan.cross_rows:
            return range(self.start, self.attended_until)
        positions = self.plan.feature_positions
        return range(self.start + positions[0], self.start + positions[-1] + 1)


@dataclass(frozen=True)
class CrossKeys:
    """A request's cross-attention KV: its images' rows, end to end over blocks of their own."""

    blocks: Sequence[int]
    places: Sequence[tuple[range, range]]  # for each image: its span, and its rows


@dataclass(frozen=True)
class CrossWrite:
    run_id: int
    image: PlacedImage
    blocks: Sequence[int]
    rows: range


@dataclass(slots=True)
class SamplingInput:
    """How to choose one token."""

    params: SamplingParams
    seed: int
    index: int  # which of the request's output tokens this is
    tokens: Sequence[int]  # the prompt and the output, but for a token in flight
    prompt_length: int
    banned: Sequence[int] = ()


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request."""

    run_id: int  # names this stay of the request among the running
    start: int
    token_ids: Sequence[int]
    blocks: Sequence[int]
    images: Sequence[PlacedImage] = ()  # those whose span overlaps the chunk; all are encoded
    sampling: SamplingInput | None = None  # set if the chunk ends at the request's last token
    targets: Sequence[int] = ()  # for prompt_logprobs: the token that follows each position
    alternatives: int = 0
    regime: int = 0
    cross: CrossKeys | None = None  # set if any of the tokens attends to an image
    shift: int = 0  # each token's rotary position, less its index in the request
    coordinates: Sequence[Sequence[int]] = ()  # instead, by axis, if an image has rope offsets here

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True)
class EncoderJob:
    """Pieces encoded together. It appears in every plan until a result says that it is done."""

    number: int
    pieces: Sequence[Piece]


@dataclass
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    job: EncoderJob | None = None
    finish_job: bool = False  # otherwise the encoder yields after a slice of time
    dropped: list[bytes] = field(default_factory=list)  # encoded pieces to forget first
    cross_write: CrossWrite | None = None  # done before the chunks; one a step bounds its memory


@dataclass(slots=True)
class ChunkResult:
    token_id: int | None = None
    scores: Scores | None = None
    target_scores: Sequence[Scores | None] = ()


@dataclass
class StepResult:
    chunks: list[ChunkResult]
    job_done: bool = False
    paced_tokens: int | None = None  # as many as would fill a slice of time, if it was measured


class NotFiniteError(ArithmeticError):
    def __init__(self) -> None:
        super().__init__(
            "its values were not finite. In float16 that usually means overflow: try --dtype "
            "bfloat16 or float32."
        )


class RunningStep(Protocol):
    def result(self) -> StepResult:
        """Wait for the device. Like `launch`, raises MemoryError if a smaller step might fit."""


class Runner(Protocol):
    def launch(self, plan: StepPlan) -> RunningStep: ...


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What the scheduler may hand out."""

    context: int
    blocks: int
    block_size: int
    step_tokens: int
    sequences: int
    piece_budget: int = 0  # the cost of one encoder job
    piece_rows: int = 0  # the piece cache's size
    cross_block_rows: int = 0  # rows of cross-attention KV in a block
    regime_lengths: Sequence[int] = ()
    request_cross_blocks: int = 0  # the most that one request can use for cross-attention
    idle_blocks: int | None = None  # how many cached prefixes may hold while others are untouched

    def cross_blocks(self, rows: int) -> int:
        return -(-rows // self.cross_block_rows) if rows else 0


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    capacity: Capacity
    backend: str
    dtype: str
    graphs: dict[str, str]
    input_vocab_size: int
    output_vocab_size: int
    asynchronous: bool  # whether a launched step runs while the host goes on
    pixel_bytes_per_patch: float = 0  # what a waiting piece takes on the host
    quantization: str | None = None
