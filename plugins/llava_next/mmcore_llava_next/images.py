"""An image is a one-tile overview, then the rows of a padded grid of tiles, less the padding."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mmcore.plugin import ImageOptions, ImagePlan, PiecePlan, Pixels
from mmcore_llava_next.config import Config, Size


@dataclass(frozen=True)
class Layout:
    """`rows` and `columns` of patches are kept from the middle of a grid of tiles."""

    rows: int
    columns: int
    tiles_down: int = 0
    tiles_across: int = 0

    @property
    def tokens(self) -> int:
        """Beside the overview's. Each row ends in a newline."""
        return self.rows * (self.columns + 1)


def _best_canvas(config: Config, size: Size) -> Size:
    """The one that keeps the most pixels, then the smallest, then the first.

    It truncates floating-point products, as the published processor does: they decide near ties.
    """
    width, height = size

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

    return max(config.canvases, key=merit)


def _on_canvas(config: Config, size: Size, canvas: Size) -> Layout:
    width, height = size
    across, down = (edge // config.vision.image_size for edge in canvas)
    rows, columns = down * config.vision.side, across * config.vision.side
    # In integers: a float quotient can fall just short of a whole number and lose two lines.
    if width * rows > height * columns:
        rows -= (rows - height * columns // width) // 2 * 2
    else:
        columns -= (columns - width * rows // height) // 2 * 2
    # Nothing of a sliver's tiles outlasts the unpadding, so they need not be encoded.
    return Layout(rows, columns, down, across) if rows and columns else Layout(rows, columns)


def _layout(config: Config, size: Size, options: ImageOptions) -> Layout:
    best = _on_canvas(config, size, _best_canvas(config, size))
    overview = Layout(min(best.rows, 1), 0)  # an empty row is the newline after a lone overview
    others = (_on_canvas(config, size, canvas) for canvas in config.canvases)
    smaller = [one for one in others if one.tiles_down and one.tokens < best.tokens]
    smaller.sort(key=lambda one: (one.tokens, -one.tiles_down * one.tiles_across))
    choices = [overview, *smaller, best]
    return overview if options.low_detail else choices[options.scaled(len(choices)) - 1]


def plan(config: Config, size: Size, options: ImageOptions) -> ImagePlan:
    layout, patches = _layout(config, size, options), config.vision.side**2
    count = patches + layout.tokens
    tiles = 1 + layout.tiles_down * layout.tiles_across
    return ImagePlan(
        token_ids=[config.image_id] * count,
        feature_positions=range(count),
        pieces=[PiecePlan(cost=patches, rows=patches)] * tiles,
        grid=(layout.tiles_across or 1, layout.tiles_down or 1),
        layout=layout,
    )


def cut(config: Config, image: Image.Image, layout: Layout) -> list[Pixels]:
    tile = config.vision.image_size
    overview = np.asarray(image.resize((tile, tile), config.resample))
    if not layout.tiles_down:
        return [overview]
    canvas = Image.new("RGB", (layout.tiles_across * tile, layout.tiles_down * tile))
    fitted = image.resize(_fit(image.size, canvas.size), config.resample)
    canvas.paste(fitted, ((canvas.width - fitted.width) // 2, (canvas.height - fitted.height) // 2))
    bands = np.split(np.asarray(canvas), layout.tiles_down)
    return [overview, *(cell for band in bands for cell in np.hsplit(band, layout.tiles_across))]


def _fit(size: Size, canvas: Size) -> Size:
    """Rounds a floating-point product up, as the published processor does."""
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], min(math.ceil(size[1] * across), canvas[1])
    return min(math.ceil(size[0] * down), canvas[0]), canvas[1]


def costliest(config: Config, options: ImageOptions) -> list[Image.Image]:
    """An image of a canvas's size fills it. The most tiles need not give the most newlines too."""
    plans = {canvas: plan(config, canvas, options) for canvas in config.canvases}
    longest = max(plans, key=lambda canvas: len(plans[canvas].token_ids))
    largest = max([longest, *plans], key=lambda canvas: len(plans[canvas].pieces))
    return [Image.new("RGB", size) for size in sorted({longest, largest})]
