"""An image is scaled, stretched to a grid of whole tiles, and followed by a one-tile overview."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mmcore.plugin import (
    ImageOptions,
    ImagePlan,
    InvalidRequest,
    PiecePlan,
    Pixels,
    Tokenizer,
    resize,
)
from mmcore_smolvlm.config import Config

MARKER = "<image>"
BORDER = "<fake_token_around_image>"
LONGEST_EDGE = 4096

Size = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    scaled: Size
    columns: int
    rows: int


def fit(size: Size, longest: int, *, even: bool) -> Size:
    """Truncates a floating-point quotient, as the published processor does."""
    aspect = size[0] / size[1]
    short = int(longest / aspect) if size[0] >= size[1] else int(longest * aspect)
    short = max(1, short + (short % 2 if even else 0))
    return (longest, short) if size[0] >= size[1] else (short, longest)


def longest_edge(size: Any) -> int:
    longest = size.get("longest_edge") if isinstance(size, Mapping) else None
    if type(longest) is not int or longest < 1:
        raise InvalidRequest('size must be like {"longest_edge": 2048}.', "mm_processor_kwargs")
    return longest


def _layout(config: Config, size: Size, options: ImageOptions) -> Layout:
    settings = {**config.settings, **options.settings}
    longest = longest_edge(settings["size"])
    for switch in ("do_resize", "do_image_splitting"):
        if not isinstance(settings[switch], bool):
            raise InvalidRequest(f"{switch} must be true or false.", "mm_processor_kwargs")
    if settings["do_resize"]:
        size = fit(size, min(longest, 2**20), even=True)
    if max(size) > LONGEST_EDGE:
        size = fit(size, LONGEST_EDGE, even=False)
    if options.low_detail or not settings["do_image_splitting"]:
        return Layout(size, 1, 1)
    tile = config.vision.image_size
    along = math.ceil(max(size) / tile)
    if options.scaled(along) < along:
        along = options.scaled(along)
        size = fit(size, along * tile, even=False)
    width, height = fit(size, along * tile, even=False)
    return Layout(size, math.ceil(width / tile), math.ceil(height / tile))


def plan(config: Config, tokenizer: Tokenizer, size: Size, options: ImageOptions) -> ImagePlan:
    layout = _layout(config, size, options)
    tiles = layout.rows * layout.columns
    text = ""
    if tiles > 1:
        for row in range(1, layout.rows + 1):
            cells = (f"{BORDER}<row_{row}_col_{c + 1}>{MARKER}" for c in range(layout.columns))
            text += "".join(cells) + "\n"
        text += "\n"
    text += f"{BORDER}<global-img>{MARKER}{BORDER}"
    marker = tokenizer.token_id(MARKER)
    token_ids: list[int] = []
    positions: list[int] = []
    for token in tokenizer.encode(text):
        if token == marker:
            positions += range(len(token_ids), len(token_ids) + config.tile_tokens)
        token_ids += [token] * (config.tile_tokens if token == marker else 1)
    piece = PiecePlan(cost=config.vision.side**2, rows=config.tile_tokens)
    pieces = [piece] * (tiles + 1 if tiles > 1 else 1)
    return ImagePlan(
        token_ids=token_ids,
        feature_positions=positions,
        pieces=pieces,
        grid=(layout.columns, layout.rows),
        layout=layout,
    )


def cut(config: Config, image: Image.Image, layout: Layout) -> list[Pixels]:
    tile, resample = config.vision.image_size, config.resample
    pixels = resize(image, layout.scaled, resample)
    pixels = resize(pixels, (layout.columns * tile, layout.rows * tile), resample)
    if layout.columns * layout.rows == 1:
        return [pixels]
    tiles = [
        cell for row in np.split(pixels, layout.rows) for cell in np.hsplit(row, layout.columns)
    ]
    return [*tiles, resize(pixels, (tile, tile), resample)]


def costliest(config: Config, options: ImageOptions) -> Image.Image:
    """A square fills the grid. This one already has the size that it would be scaled to."""
    return Image.new("RGB", _layout(config, (LONGEST_EDGE, LONGEST_EDGE), options).scaled)
