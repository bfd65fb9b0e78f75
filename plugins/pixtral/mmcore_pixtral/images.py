"""An image shrinks to fit its bounds, stretches to whole patches, and is encoded as one piece."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from mmcore.plugin import ImageOptions, ImagePlan, InvalidRequest, PiecePlan, Pixels, Tokenizer
from mmcore_pixtral.config import Config, read_bounds

Size = tuple[int, int]

_LOW_DETAIL_DIVISOR = 4  # there is no smallest layout but a single patch, which shows nothing
_FLOAT_BYTES = 4
_BAND = 64  # output rows resized at once
_SHARPNESS = -0.75  # OpenCV's cubic; PIL's has -0.5, and blurs when it shrinks


def _bounds(config: Config, options: ImageOptions) -> Size:
    bounds = read_bounds(options.settings["size"]) if "size" in options.settings else config.bounds
    most = max(*config.bounds, config.vision.image_size)
    if bounds is None or max(bounds) > most:
        raise InvalidRequest(
            f'size must be {{"longest_edge": N}}, with N from 1 to {most}.', "mm_processor_kwargs"
        )
    low = max(1, max(config.bounds) // _LOW_DETAIL_DIVISOR)
    return (min(bounds[0], low), min(bounds[1], low)) if options.low_detail else bounds


def fitted(config: Config, size: Size, options: ImageOptions) -> Size:
    bounds, step = _bounds(config, options), config.step
    token = config.vision.patch_size * (config.merge or 1)
    ratio = max(1, size[0] / bounds[0], size[1] / bounds[1])
    longest = math.ceil(max(size) / ratio)
    if options.scaled(longest) < longest:
        ratio = max(size) / options.scaled(longest)
    shrunk = (round(edge / ratio) if config.native_resize else int(edge / ratio) for edge in size)
    width, height = (max(token, math.ceil(edge / step) * step) for edge in shrunk)
    return width, height


def plan(config: Config, tokenizer: Tokenizer, size: Size, options: ImageOptions) -> ImagePlan:
    width, height = fitted(config, size, options)
    token = config.vision.patch_size * (config.merge or 1)
    columns, rows, patch = width // token, height // token, config.vision.patch_size
    image, *row_marks = (tokenizer.encode(marker)[0] for marker in config.markers)
    line = [image] * columns
    token_ids = (line + row_marks[:1]) * (rows - 1) + line + row_marks[1:]
    return ImagePlan(
        token_ids=token_ids,
        feature_positions=[index for index, own in enumerate(token_ids) if own == image],
        pieces=[PiecePlan(cost=(width // patch) * (height // patch), rows=rows * columns)],
        layout=(width, height),
    )


def cut(config: Config, image: Image.Image, size: Size) -> Pixels:
    """A piece with a fourth axis is the image as it came, for the device to resize.

    Mistral's code resizes to floats, so whichever form is smaller travels. The encoder knows only
    the checkpoint's own bounds.
    """
    if not config.native_resize or image.size == size:
        return np.asarray(image.resize(size, config.resample))
    is_smaller = image.width * image.height <= _FLOAT_BYTES * math.prod(size)
    if is_smaller and size == fitted(config, image.size, ImageOptions()):
        return np.asarray(image)[None]
    return _resize_as_floats(image, size)


def costliest(config: Config, options: ImageOptions) -> Image.Image:
    """In the native format, it is the largest that the device may have to resize."""
    scale = math.isqrt(_FLOAT_BYTES) if config.native_resize else 1
    width, height = _bounds(config, options)
    return Image.new("RGB", (width * scale, height * scale))


def _resize_as_floats(image: Image.Image, size: Size) -> Pixels:
    """Cubic interpolation that neither rounds nor clips, as the model saw in Mistral's code."""
    (columns, across), (rows, down) = _taps(image.width, size[0]), _taps(image.height, size[1])
    resized = np.empty((size[1], size[0], 3), np.float32)
    for start in range(0, size[1], _BAND):
        band = slice(start, start + _BAND)
        top, bottom = int(rows[:, band].min()), int(rows[:, band].max()) + 1
        source = np.asarray(image.crop((0, top, image.width, bottom)))
        lines = (source[rows[:, band] - top] * down[:, band, None, None]).sum(0)
        resized[band] = (lines.take(columns, axis=1) * across[:, :, None]).sum(1)
    return resized


def _taps(old: int, new: int) -> tuple[Pixels, Pixels]:
    """The four source indices of each new pixel, and their weights: [4, new] each."""
    centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    indices = np.floor(centres) + np.arange(-1, 3)[:, None]
    distance = np.abs(indices - centres)
    near = (distance - 1) * ((_SHARPNESS + 2) * distance**2 - distance - 1)
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance < 1, near, far).astype(np.float32)
    return indices.clip(0, old - 1).astype(np.intp), weights
