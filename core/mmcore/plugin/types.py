"""The data that hooks take and return. New fields will always have defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mmcore.checkpoint.text_config import TextConfig

API_VERSION = 5

# One piece of an image, as the encoder takes it: uint8 where that is exact. Its shape and bytes are
# its cache key, so they must hold everything that the encoder needs to know about it.
Pixels = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A plugin's answer that it serves a checkpoint."""

    family: str
    config: Any  # the plugin's own; passed back to its other hooks
    decoder: TextConfig  # gives the longest context, the cache regimes and the heads to shard
    image_marker: str | None = None  # what stands for an image in a raw prompt; None if text-only
    image_settings: Sequence[str] = ()  # the keys that mm_processor_kwargs may have
    stop_tokens: Sequence[str] = ()  # by name, beside those that the checkpoint's files give
    weights_file: str | None = None  # if not transformers' names; its .index.json lists any shards
    # For `mmcore plugin check`: the name of a transformers model class, or of a golden file (.json)
    # in the checkpoint's folder. A checkpoint without that file has no reference.
    reference: str | None = None
    video_marker: str | None = None  # as `image_marker`; None if the checkpoint takes no video
    video_settings: Sequence[str] = ()  # as `image_settings`, beside `fps` and `num_frames`


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """What the user asked of an image."""

    low_detail: bool = False  # use the cheapest layout
    settings: Mapping[str, Any] = field(default_factory=dict)  # mm_processor_kwargs
    scale: float = 1.0  # lowered towards 0, until the plan is within `max_image_tokens`

    def scaled(self, size: int) -> int:
        """A number from 1 to `size`, which is `size` itself unless the tokens are limited.

        Pass it what sets the layout's size, such as a count of tiles or a length in pixels, so that
        a smaller number never gives more tokens. The core searches for the largest plan that fits.
        A plugin that ignores the scale offers only its default and its low-detail layouts.
        """
        return max(1, math.ceil(size * self.scale))


@dataclass(frozen=True)
class PiecePlan:
    """The encoder's unit: a tile where tiles are independent, else the whole image.

    Pieces may differ in size, so an image can keep its own resolution. The encoder is given several
    at once only while their costs add up to no more than was profiled.
    """

    cost: int  # patches going into the encoder
    rows: int  # rows coming out


@dataclass(frozen=True, kw_only=True)
class ImagePlan:
    """The one source for an image's size in tokens.

    The merged rows either replace the embeddings at `feature_positions`, or are `cross_rows` rows
    for cross-attention. Text then attends to the image from its run up to the next image's; images
    whose runs are adjacent are attended to together.

    `rope_offsets` gives, for each of the axes in `TextConfig.rope_axes`, an offset for each token
    of the run. They count from the position that text would have at the run's start, and the text
    after the run goes on from one past the largest, or from `rope_length` if that is given. Without
    them the run is numbered like text.
    """

    token_ids: Sequence[int]  # the run that takes the marker's place
    pieces: Sequence[PiecePlan]
    feature_positions: Sequence[int] = ()  # ascending offsets into the run
    cross_rows: int = 0
    rope_offsets: Sequence[Sequence[int]] = ()
    grid: tuple[int, int] = (1, 1)  # the columns and rows of tiles, to show to users
    layout: Any = None  # plain data for the plugin's own hooks; its repr is part of the cache key
    rope_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class Graphs:
    """The stages that may be captured: those with no host read and no data-dependent shape."""

    decode: bool = False
    decode_batch_sizes: Sequence[int] | None = None  # by default, the core chooses
    # An example of each shape and dtype of piece to capture the encoder for; values are ignored.
    # The encoder runs once before it is captured, and must keep any constants that it makes then.
    encoder_pieces: Sequence[Pixels] = ()
    encoder_batch_sizes: Sequence[int] = (1, 2, 4, 8)  # a job is split into these, never padded


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A prompt, and what a reference makes of it with the same weights."""

    prompt: str  # a raw prompt with a marker for each image; no special tokens are added to it
    token_ids: Sequence[int]  # with each image's run in place of its marker
    logits: Any  # a tensor [n, vocabulary], after each of the last n tokens, which are text
    images: Sequence[Any] = ()  # RGB images of PIL
