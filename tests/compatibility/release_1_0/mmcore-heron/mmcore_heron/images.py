"""An image is stretched to a grid of square tiles, which are encoded independently."""

from __future__ import annotations

import math

import numpy as np
from mmcore.plugin import ImageOptions, ImagePlan, PiecePlan, Pixels
from PIL import Image

from mmcore_heron.config import Config


def plan(config: Config, width: int, height: int, options: ImageOptions) -> ImagePlan:
    """Arithmetic only: it runs before the image is decoded."""
    most = 1 if options.low_detail else options.scaled(config.max_tiles_per_edge)
    tile, patches = config.vision.image_size, config.vision.side**2
    columns, rows = (min(math.ceil(edge / tile), most) for edge in (width, height))
    tokens = columns * rows * patches
    return ImagePlan(
        token_ids=[config.image_token_id] * tokens,
        feature_positions=range(tokens),
        pieces=[PiecePlan(cost=patches, rows=patches)] * (columns * rows),
        grid=(columns, rows),
    )


def cut(config: Config, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
    """One [tile, tile, 3] array of bytes for each planned piece, row by row."""
    (columns, rows), tile = plan.grid, config.vision.image_size
    pixels = np.asarray(image.resize((columns * tile, rows * tile), Image.Resampling.BICUBIC))
    return [piece for strip in np.vsplit(pixels, rows) for piece in np.hsplit(strip, columns)]


def costliest(config: Config) -> Image.Image:
    edge = config.max_tiles_per_edge * config.vision.image_size
    return Image.new("RGB", (edge, edge))
