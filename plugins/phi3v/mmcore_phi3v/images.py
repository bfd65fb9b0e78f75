"""An image is scaled to a grid of crops and padded with white. An overview shrinks that grid."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mmcore.plugin import ImageOptions, ImagePlan, InvalidRequest, PiecePlan, Pixels, Tokenizer
from mmcore_phi3v.config import MOST_CROPS, Config, is_crop_count
from mmcore_phi3v.tokenizer import PLACEHOLDER

# torch's bicubic weights for a point midway between two pixels, by offset from the later one.
_MIDWAY_TAPS = {-2: -3 / 32, -1: 19 / 32, 0: 19 / 32, 1: -3 / 32}

Size = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    scaled: Size
    columns: int
    rows: int


def _num_crops(config: Config, options: ImageOptions) -> int:
    count: int = options.settings.get("num_crops", config.num_crops)
    if not is_crop_count(count):
        raise InvalidRequest(
            f"num_crops must be a whole number from 1 to {MOST_CROPS}.", "mm_processor_kwargs"
        )
    return 1 if options.low_detail else options.scaled(count)


def _layout(size: Size, crop: int, num_crops: int) -> Layout:
    """Rounds floating-point quotients, as the published processor does."""
    aspect = max(size) / min(size)
    along = max(n for n in range(1, num_crops + 1) if n * math.ceil(n / aspect) <= num_crops)
    long, short = along * crop, max(1, int(along * crop / aspect))
    width, height = (long, short) if size[0] >= size[1] else (short, long)
    return Layout((width, height), math.ceil(width / crop), math.ceil(height / crop))


def plan(config: Config, tokenizer: Tokenizer, size: Size, options: ImageOptions) -> ImagePlan:
    layout = _layout(size, config.vision.image_size, _num_crops(config, options))
    side = config.side
    grid, overview = layout.rows * side * (layout.columns * side + 1), side * (side + 1)
    length = grid + 1 + overview
    placeholder = tokenizer.token_id(PLACEHOLDER)
    if placeholder is None or placeholder >= config.text.vocab_size:
        placeholder = 0  # any embedding will do, since the features replace it
    piece = PiecePlan(cost=config.vision.side**2, rows=side**2)
    return ImagePlan(
        token_ids=[placeholder] * length,
        feature_positions=range(length),
        pieces=[piece] * (layout.rows * layout.columns + 1),
        grid=(layout.columns, layout.rows),
        layout=layout,
    )


def cut(config: Config, image: Image.Image, layout: Layout) -> list[Pixels]:
    crop, (width, height) = config.vision.image_size, layout.scaled
    if image.width < image.height:  # PIL rounds between its passes, and the long edge goes first
        image = image.resize((image.width, height), Image.Resampling.BILINEAR)
    image = image.resize(layout.scaled, Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", (layout.columns * crop, layout.rows * crop), "white")
    canvas.paste(image, ((canvas.width - width) // 2, (canvas.height - height) // 2))
    pixels = np.asarray(canvas)
    crops = [
        cell for row in np.split(pixels, layout.rows) for cell in np.hsplit(row, layout.columns)
    ]
    return [*crops, _shrink(_shrink(pixels, layout.rows, 0), layout.columns, 1)]


def _shrink(pixels: Pixels, factor: int, axis: int) -> Pixels:
    """Bicubic without antialiasing. An odd factor lands on pixels, and an even one between two."""
    centres = np.arange(factor // 2, pixels.shape[axis], factor)
    if factor % 2:
        return pixels.take(centres, axis)
    terms = [
        pixels.take(centres + offset, axis, mode="clip").astype(np.float32) * weight
        for offset, weight in _MIDWAY_TAPS.items()
    ]
    return sum(terms[1:], start=terms[0])


def costliest(config: Config, options: ImageOptions) -> Image.Image:
    """A single column uses every crop, and has the most rows to end with a separator."""
    crop = config.vision.image_size
    return Image.new("RGB", (crop, crop * _num_crops(config, options)))
