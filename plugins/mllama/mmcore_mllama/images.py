"""An image is scaled into the top left corner of a black canvas of whole tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mmcore.plugin import ImageOptions, ImagePlan, PiecePlan, Pixels
from mmcore_mllama.config import Config, Grid

MARKER = "<|image|>"

Size = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    scaled: Size
    grid: Grid


def _best_grid(config: Config, width: int, height: int, most_tiles: int) -> Grid:
    """The tightest canvas that holds the image, else the one that shrinks it least."""
    tile = config.vision.image_size

    def rank(grid: Grid) -> tuple[bool, float, int]:
        rows, columns = grid
        scale = min(rows * tile / height, columns * tile / width)
        return scale < 1, -scale if scale < 1 else scale, rows * columns

    return min((grid for grid in config.grids if math.prod(grid) <= most_tiles), key=rank)


def _scaled(width: int, height: int, grid: Grid, tile: int) -> Size:
    """Enlarges up to one tile at most. Truncates in floating point, as the processor does."""
    most_width = min(max(width, tile), grid[1] * tile)
    most_height = min(max(height, tile), grid[0] * tile)
    across, down = most_width / width, most_height / height
    if across < down:
        return most_width, min(max(1, int(height * across)), most_height)
    return min(max(1, int(width * down)), most_width), most_height


def plan(config: Config, token_id: int, size: Size, options: ImageOptions) -> ImagePlan:
    grid = _best_grid(config, *size, 1 if options.low_detail else options.scaled(config.tiles))
    rows = grid[0] * grid[1] * config.tile_rows
    cost = config.tiles * (config.tile_rows + config.filler_rows)
    return ImagePlan(
        token_ids=[token_id],
        pieces=[PiecePlan(cost, rows)],
        cross_rows=rows,
        grid=(grid[1], grid[0]),
        layout=Layout(_scaled(*size, grid, config.vision.image_size), grid),
    )


def cut(config: Config, image: Image.Image, layout: Layout) -> Pixels:
    """[rows, columns, tile, tile, 3]: the shape tells the encoder the grid."""
    tile, (rows, columns) = config.vision.image_size, layout.grid
    canvas = Image.new("RGB", (columns * tile, rows * tile))
    canvas.paste(image.resize(layout.scaled, config.resample))
    return np.asarray(canvas).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)


def costliest(config: Config) -> Image.Image:
    """A single row uses every tile, whatever their number."""
    tile = config.vision.image_size
    return Image.new("RGB", (config.tiles * tile, tile))
