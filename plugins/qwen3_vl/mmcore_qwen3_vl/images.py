"""An image keeps about its own size, within limits on its area, and is encoded as one piece."""

from __future__ import annotations

import logging
import math

from PIL import Image

from mmcore.plugin import ImageOptions, ImagePlan, InvalidRequest, PiecePlan
from mmcore_qwen3_vl.config import Config, read_areas

MARKER = "<|image_pad|>"
SETTINGS = ("min_pixels", "max_pixels", "size")

# The tower's time grows with the square of an image's area, and the published limit of 16,384
# tokens is beyond a CPU. This many keep a 1920 x 1080 screen whole.
_DEFAULT_TOKENS = 2048
_LOW_DETAIL_TOKENS = 256
_THINNEST = 200  # the published processor refuses a greater ratio of the edges

Size = tuple[int, int]


def _areas(config: Config, options: ImageOptions) -> tuple[int, int]:
    default_most = min(config.max_pixels, _DEFAULT_TOKENS * config.cell**2)
    areas = read_areas(options.settings, min(config.min_pixels, default_most), default_most)
    if areas is None:
        raise InvalidRequest(
            "min_pixels and max_pixels, or size's shortest_edge and longest_edge, must be whole "
            "numbers of pixels, from 1 to 8192 x 8192.",
            "mm_processor_kwargs",
        )
    return areas


def _most_tokens(config: Config, areas: tuple[int, int]) -> int:
    """Rounding can pass the limit: where an image is enlarged, or shrinks to less than a row."""
    least, most = (area / config.cell**2 for area in areas)
    enlarged = least + math.sqrt(least) * (_THINNEST**0.5 + _THINNEST**-0.5) + 1
    return int(max(most, enlarged, math.sqrt(most * _THINNEST), _THINNEST**0.5))


def _shrunk(size: Size, area: int, cell: int) -> Size:
    ratio = math.sqrt(size[0] * size[1] / area)
    return max(1, math.floor(size[0] / ratio / cell)), max(1, math.floor(size[1] / ratio / cell))


def _cells(config: Config, size: Size, areas: tuple[int, int]) -> Size:
    """Columns and rows of tokens. Rounds floating-point quotients as the published processor."""
    cell, (width, height) = config.cell, size
    columns, rows = round(width / cell), round(height / cell)
    if max(size) / min(size) > _THINNEST:
        most = _most_tokens(config, areas)
        if columns * rows > most:
            columns, rows = _shrunk(size, most * cell**2, cell)
        return min(max(columns, 1), most), min(max(rows, 1), most)
    if columns * rows * cell**2 > areas[1]:
        return _shrunk(size, areas[1], cell)
    if columns * rows * cell**2 < areas[0]:
        ratio = math.sqrt(areas[0] / (width * height))
        return math.ceil(width * ratio / cell), math.ceil(height * ratio / cell)
    return columns, rows


def plan(config: Config, token_id: int, size: Size, options: ImageOptions) -> ImagePlan:
    columns, rows = _cells(config, size, _areas(config, options))
    tokens = columns * rows
    wanted = options.scaled(min(tokens, _LOW_DETAIL_TOKENS) if options.low_detail else tokens)
    if wanted < tokens:
        columns, rows = (
            min(n, wanted) for n in _shrunk(size, wanted * config.cell**2, config.cell)
        )
    run = range(columns * rows)
    return ImagePlan(
        token_ids=[token_id] * len(run),
        feature_positions=run,
        pieces=[PiecePlan(cost=len(run) * config.merge**2, rows=len(run))],
        rope_offsets=[[0] * len(run), [n // columns for n in run], [*range(columns)] * rows],
        layout=(columns * config.cell, rows * config.cell),
    )


def costliest(config: Config, options: ImageOptions) -> Image.Image:
    """Only an image's area counts, and a single row can have any number of tokens."""
    areas = _areas(config, options)
    if areas[1] < config.max_pixels and areas == _areas(config, ImageOptions()):
        logging.getLogger("mmcore").warning(
            "Images are shrunk to at most %d pixels (%d tokens), although the checkpoint allows "
            "%d. To change that, use --mm-processor-kwargs '{\"max_pixels\": N}'.",
            *(areas[1], _DEFAULT_TOKENS, config.max_pixels),
        )
    return Image.new("RGB", (_most_tokens(config, areas) * config.cell, 1))
