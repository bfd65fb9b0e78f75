"""What the scheduler and the worker tell each other. Plain data.

A plan holds all that its step needs. The worker keeps nothing per request that it cannot rebuild,
so abandoning a step leaves nothing to undo there.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from functools import cached_property
from operator import attrgetter
from typing import Any, Protocol

from mmcore.checkpoint.adapter_files import Adapter
from mmcore.checkpoint.adapter_fit import AdapterRoom
from mmcore.layer_state import LayerState, PagedState, RecurrentState
from mmcore.plugin import ImagePlan, Pixels
from mmcore.sampling_params import SamplingParams
from mmcore.shared_memory import SharedArray

UNENDING = 2**31 - 1
IN_FLIGHT = -1  # in place of the token that the step before is still sampling

# (token id, logprob, rank): first the token that was chosen or given, then the likeliest others.
TokenLogprobs = list[tuple[int, float, int]]


@dataclass(frozen=True)
class Piece:
    key: bytes  # a hash of the pixels and the adapter
    pixels: Pixels | SharedArray  # shared if an image worker has cut them
    cost: int
    rows: int
    adapter: Adapter | None = None  # only one that changes the encoder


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

    @cached_property
    def unbroken_spans(self) -> list[range]:
        """The runs of adjacent tokens that take its rows. Two-way attention stays within each."""
        return [range(self.start + r.start, self.start + r.stop) for r in unbroken_runs(self.plan)]

    def has_features_in(self, start: int, stop: int) -> bool:
        """Whether its rows replace embeddings, and its span overlaps those positions."""
        span = self.span
        return not self.plan.cross_rows and span.start < stop and start < span.stop


def unbroken_runs(plan: ImagePlan) -> list[range]:
    taken = set(plan.feature_positions)
    starts = (p for p in plan.feature_positions if p - 1 not in taken)
    stops = (p + 1 for p in plan.feature_positions if p + 1 not in taken)
    return [*map(range, starts, stops)]


@dataclass(frozen=True)
class CacheGroup:
    """The layers that declare the same state. A request has one list of blocks for them all."""

    index: int  # its place in `Capacity.groups` and `Chunk.cache`
    layer_state: LayerState
    layers: Sequence[int]
    block_rows: int  # the tokens, or rows of images, that one entry of the list covers
    entry_blocks: int = 1  # the blocks of one entry, where its layers need more than one

    @property
    def two_way(self) -> bool:
        return isinstance(self.layer_state, PagedState) and self.layer_state.two_way

    def image_blocks(self, plans: Sequence[ImagePlan]) -> int:
        rows = sum(plan.cross_rows for plan in plans) if self.layer_state.holds_images else 0
        return -(-rows // self.block_rows)


def image_blocks(groups: Sequence[CacheGroup], plans: Sequence[ImagePlan]) -> int:
    """The blocks that a request needs for these images, beside those of its tokens."""
    blocks = sum(group.image_blocks(plans) for group in groups)
    if not blocks and any(plan.cross_rows for plan in plans):
        raise RuntimeError("An image's plan has cross_rows, but no layer has cross-attention.")
    return blocks


@dataclass(frozen=True)
class CacheOp:
    """Work on one request's blocks, which the worker does before the step's chunks."""

    run_id: int
    group: int
    image: PlacedImage | None  # if the op takes one in; its pieces are released afterwards
    adapter: Adapter | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class CrossKeys:
    """A request's cross-attention KV: its images' rows, end to end over blocks of their own."""

    blocks: Sequence[int]
    places: Sequence[tuple[range, range]]  # for each image: its span, and its rows


@dataclass(frozen=True)
class CrossWrite(CacheOp):
    """Store the keys and values of the image at these rows."""

    blocks: Sequence[int]
    rows: range


@dataclass(frozen=True)
class StateBlocks:
    """A chunk reads a recurrent state from some blocks and writes the next to others."""

    source: Sequence[int]  # none at the request's start
    target: Sequence[int]


@dataclass(slots=True)
class SamplingInput:
    """How to choose one token."""

    request_id: int
    params: SamplingParams
    seed: int
    index: int  # which of the request's output tokens this is
    tokens: Sequence[int]  # the prompt and the output, but for a token in flight
    prompt_length: int
    banned: Sequence[int] = ()
    mask_seconds: float = 0.0  # the sampler fills in what the grammar took
    stop_token_ids: Container[int] = ()
    ahead: int = 0  # the drafts that come before this token in its step
    tentative: bool = False  # the token will itself be a draft
    seeded: bool = True  # by the user, so the token must be the same on any device

    def after(self, drafts: Sequence[int], *, tentative: bool = False) -> SamplingInput:
        """How the token that follows those would be chosen."""
        if not (drafts or tentative):
            return self
        index = self.index + len(drafts)
        return replace(
            self,
            index=index,
            tokens=[*self.tokens, *drafts] if drafts else self.tokens,
            banned=self.banned if index < self.params.min_tokens else (),
            ahead=len(drafts),
            tentative=tentative,
        )


class Phase(Enum):
    """What a chunk is. Its length does not tell: a prefill may have one token left."""

    PREFILL = "prefill"  # tokens that the request started with
    DECODE = "decode"  # tokens that it has sampled since


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request."""

    run_id: int  # changes each time the request starts, so that a late result is dropped
    phase: Phase
    start: int
    token_ids: Sequence[int]
    cache: Sequence[Any]  # a view of each cache group, such as a block table
    images: Sequence[PlacedImage] = ()  # those whose span overlaps the chunk; all are encoded
    sampling: SamplingInput | None = None  # set if the chunk ends at the request's last token
    targets: Sequence[int] = ()  # for prompt_logprobs: the token that follows each position
    alternatives: int = 0
    regime: int = 0
    shift: int = 0  # each token's rotary position, less its index in the request
    coordinates: Sequence[Sequence[int]] = ()  # instead, by axis, if an image has rope offsets here
    adapter: Adapter | None = None
    draft_room: int = 0  # the drafts that the worker may add after its tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    def __reduce__(self) -> tuple[type[Chunk], tuple[Any, ...]]:
        """Every step's chunks go to the other ranks, and the default takes far longer."""
        return Chunk, _chunk_fields(self)

    def with_drafts(self, drafts: Sequence[int]) -> Chunk:
        return replace(self, token_ids=[*self.token_ids, *drafts]) if drafts else self


_chunk_fields = attrgetter(*(one.name for one in fields(Chunk)))


@dataclass(frozen=True)
class EncoderJob:
    """Pieces encoded together. It appears in plans until a result says that it is done."""

    number: int
    pieces: Sequence[Piece]
    express: bool = False  # it runs out of turn, and the job before it may go on afterwards

    @property
    def cost(self) -> int:
        return sum(piece.cost for piece in self.pieces)

    @property
    def adapter(self) -> Adapter | None:
        """All its pieces have the same."""
        return self.pieces[0].adapter


@dataclass
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    job: EncoderJob | None = None
    finish_job: bool = False  # otherwise the encoder yields after a slice of time
    dropped: list[bytes] = field(default_factory=list)  # encoded pieces to forget first
    cache_ops: list[CacheOp] = field(default_factory=list)
    job_waits: bool = False  # the encoder sits this step out, and keeps its place
    paced: bool = False  # others wait for this step, so it should fit a slice of time
    extra_rows: int = 0  # decode chunks beyond one for each caller
    interruptible: bool = False  # the worker may raise Interrupted if a newcomer is waiting
    draft_rows: int = 0  # the drafts that all its chunks together may have

    @property
    def adapters(self) -> list[Adapter]:
        """With repeats. There are no more different ones than `Capacity.adapter_slots`."""
        parts: list[Chunk | CacheOp | EncoderJob | None] = [*self.chunks, *self.cache_ops, self.job]
        return [part.adapter for part in parts if part and part.adapter]


@dataclass(slots=True)
class ChunkResult:
    token_ids: Sequence[int] = ()  # none unless the chunk had `sampling`
    logprobs: Sequence[TokenLogprobs] = ()  # for each token, if they were asked for
    prompt_logprobs: Sequence[TokenLogprobs | None] = ()  # for each of the chunk's targets
    mask_seconds: float = 0.0
    error: str | None = None  # a fault of this request alone; the rest of the step stands
    drafted: int = 0  # each of its tokens but the last is one of these, accepted


@dataclass
class StepResult:
    chunks: list[ChunkResult]
    job_done: bool = False
    tokens_per_slice: int | None = None  # the tokens that fit in a time slice, if measured
    wants_drafts: bool = True  # whether the next step should have room for some


class Interrupted(BaseException):
    """The step gave way to a newcomer. No handler of faults may take it for one."""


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
    groups: Sequence[CacheGroup]
    piece_budget: int = 0  # the cost of one encoder job
    piece_rows: int = 0  # the piece cache's size
    pausable_jobs: bool = False  # see `Model.reentrant_encoder`
    regime_lengths: Sequence[int] = ()  # see `TextConfig.regime_lengths`
    request_image_blocks: int = 0  # the most blocks that one request's images may take
    max_idle_blocks: int | None = None  # cached but unused; more would touch new memory
    # Two-way attention cannot be cut, so one chunk of this many tokens may pass a step's budget.
    longest_span: int = 0
    steps_in_flight: int = 2
    # On a GPU, rows are cheap. Only a paced step's prefill is cut, to `tokens_per_slice`.
    wide_steps: bool = False
    adapter_slots: int = 0  # the different adapters that running requests may have
    most_drafts: int = 0  # for one chunk

    @property
    def step_rows(self) -> int:
        """The most tokens that a step can have."""
        return self.step_tokens + self.longest_span

    @property
    def token_blocks(self) -> int:
        """The blocks that each `block_size` tokens take, until a window leaves them behind."""
        paged = (group for group in self.groups if isinstance(group.layer_state, PagedState))
        return max(1, sum(group.entry_blocks for group in paged))

    @property
    def cache_tokens(self) -> int:
        """About how many tokens the cache holds in all."""
        return self.blocks // self.token_blocks * self.block_size

    def entries(self, group: CacheGroup, tokens: int) -> int:
        """The most entries of a group that a request holds at once, if it has that many tokens."""
        state = group.layer_state
        if isinstance(state, RecurrentState):
            return 1 + self.steps_in_flight
        if not isinstance(state, PagedState):
            return 0
        if state.window:  # its keys may begin at any place in a block
            ahead = self.steps_in_flight * self.step_rows
            tokens = min(tokens, state.window + ahead + group.block_rows)
        return -(-tokens // group.block_rows)

    def blocks_for(self, tokens: int) -> int:
        """The blocks in which one request of that many tokens can run, if it has no images."""
        return sum(self.entries(group, tokens) * group.entry_blocks for group in self.groups)

    def tokens_within(self, blocks: int) -> int:
        """The longest such request, up to the context."""
        return bisect_right(range(1, self.context + 1), blocks, key=self.blocks_for)

    def room_for_tokens(self, plans: Sequence[ImagePlan]) -> int:
        """The most tokens that one request with these images can have, its answer included."""
        images = image_blocks(self.groups, plans)
        if images > self.request_image_blocks:
            return 0
        return self.tokens_within(self.blocks - images)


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
    adapter_room: AdapterRoom | None = None  # None unless adapters are enabled
    draft_sources: tuple[str, ...] = ()
