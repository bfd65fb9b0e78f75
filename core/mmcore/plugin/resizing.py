"""Resizes an image to the same bytes as Pillow does, or a video's frame as torchvision does."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[np.uint8]
Size = tuple[int, int]
Table = NDArray[np.int32]  # for each output: its first input, its number of inputs, their weights
Windows = Callable[[int, int], Table]  # from the numbers of inputs and outputs

# How far each filter that resizing.cpp has reaches, in pixels.
_SUPPORTS: dict[int, int] = {
    Image.Resampling.BILINEAR: 1,
    Image.Resampling.BICUBIC: 2,
    Image.Resampling.LANCZOS: 3,
}
_LANES, _FRACTION_BITS = 64, 22  # kLanes and kFractionBits in resizing.cpp
_BAND_PIXELS = 1 << 18  # a huge photo is never copied whole


def resize(image: Image.Image | Array, size: Size, resample: int) -> Array:
    """The pixels of `image.resize(size, resample)`. An array that has that size is not copied."""
    if isinstance(image, Image.Image):
        before, is_rgb = image.size, image.mode == "RGB"
    else:
        before, is_rgb = image.shape[1::-1], image.shape[2:] == (3,) and image.dtype == np.uint8
    if before == tuple(size):
        return np.asarray(image)
    if is_rgb and min(*before, *size) > 0 and _begins_across(before, size):
        library = _library_for(resample)
        if library:
            return _resize(library, image, before, size, partial(_windows, library, resample))
    whole = image if isinstance(image, Image.Image) else Image.fromarray(image)
    return np.asarray(whole.resize(size, resample))


def resize_frame(frame: Image.Image | Array, size: Size, resample: int) -> Array:
    """The pixels that transformers' video processors get from torchvision for an RGB frame."""
    if resample not in _SUPPORTS:
        return resize(frame, size, resample)
    pixels, windows = np.asarray(frame), partial(_torch_windows, resample)
    width, height = before = pixels.shape[1], pixels.shape[0]
    if pixels.shape[2:] != (3,) or pixels.dtype != np.uint8 or min(*before, *size) < 1:
        raise ValueError(f"Cannot resize {pixels.dtype} {pixels.shape} to RGB of size {size}.")
    if library := _library_for(resample):
        return _resize(library, pixels, before, size, windows)
    if size[0] != width:
        pixels = _blend(pixels.swapaxes(0, 1), windows(width, size[0])).swapaxes(0, 1)
    return pixels if size[1] == height else _blend(pixels, windows(height, size[1]))


@lru_cache(16)
def _torch_windows(resample: int, inputs: int, outputs: int) -> Table:
    """torch has Pillow's filters, but rounds their weights to 16 bits."""
    scale = inputs / outputs
    stretch = max(scale, 1.0)
    reach, centres = _SUPPORTS[resample] * stretch, (np.arange(outputs)[:, None] + 0.5) * scale
    first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    stop = np.minimum((centres + reach + 0.5).astype(np.int64), inputs)
    taps = first + np.arange((stop - first).max())
    weights = _response(resample, np.abs((taps - centres + 0.5) * (1 / stretch))) * (taps < stop)
    weights /= weights.cumsum(1)[:, -1:]
    bits = max(n for n in range(_FRACTION_BITS + 1) if weights.max() * 2**n + 0.5 < 1 << 15)
    rounded = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return np.hstack([first, stop - first, rounded * 2 ** (_FRACTION_BITS - bits)]).astype(np.int32)


def _response(resample: int, x: NDArray[np.float64]) -> NDArray[np.float64]:
    if resample == Image.Resampling.LANCZOS:
        return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)
    if resample == Image.Resampling.BILINEAR:
        return np.where(x < 1, 1 - x, 0)
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _blend(lines: Array, table: Table) -> Array:
    """One pass along the first axis, where the library was not built."""
    sums = np.full((len(table), *lines.shape[1:]), 1 << (_FRACTION_BITS - 1), np.int32)
    for tap, weights in enumerate(table[:, 2:].T):
        sums += lines.take(table[:, 0] + tap, 0, mode="clip") * weights[:, None, None]
    return (sums >> _FRACTION_BITS).clip(0, 255).astype(np.uint8)


def _begins_across(before: Size, after: Size) -> bool:
    """Pillow rounds between its two passes, and some of its releases swap them for other shapes."""
    narrower, shorter = before[0] - after[0], before[1] - after[1]
    swappable = shorter > 2 * narrower or before[1] > 100 * before[0]
    return not (narrower and shorter > 0 and swappable)


@cache
def _library_for(resample: int) -> ctypes.CDLL | None:
    """None if it was not built, lacks the filter, or differs from the Pillow that is installed."""
    spec = find_spec("mmcore.plugin._resizing")
    if not (spec and spec.origin and resample in _SUPPORTS):
        return None
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError:
        return None
    before, after = (61, 17), (23, 29)
    noise = (np.arange(math.prod(before) * 3) ** 2 % 251).astype(np.uint8)
    sample = Image.frombytes("RGB", before, noise.tobytes())
    ours = _resize(library, sample, before, after, partial(_windows, library, resample))
    return library if ours.tobytes() == sample.resize(after, resample).tobytes() else None


def _resize(
    library: ctypes.CDLL, image: Image.Image | Array, before: Size, after: Size, windows: Windows
) -> Array:
    (width, height), (new_width, new_height) = before, after
    if new_width == width:
        across = np.ascontiguousarray(image)
    else:
        table = windows(width, new_width)
        across = np.empty((height, new_width, 3), np.uint8)
        scratch = np.zeros((width + new_width, _LANES), np.uint8)
        step = 16 * math.ceil(_BAND_PIXELS / width / 16)
        for top in range(0, height, step):
            band = _band(image, top, min(height, top + step))
            arguments = band, width, across[top:], new_width, len(band), scratch
            _call(library.mmcore_resize_across, table, table.shape[1], *arguments)
    if new_height == height:
        return across
    table = windows(height, new_height)
    out = np.empty((new_height, new_width, 3), np.uint8)
    _call(library.mmcore_resize_down, table, table.shape[1], across, out, new_height, new_width * 3)
    return out


def _band(image: Image.Image | Array, top: int, bottom: int) -> Array:
    if isinstance(image, Image.Image):
        return np.asarray(image.crop((0, top, image.width, bottom)))
    return np.ascontiguousarray(image[top:bottom])


def _windows(library: ctypes.CDLL, resample: int, inputs: int, outputs: int) -> Table:
    support = _SUPPORTS[resample]
    most = 2 * math.ceil(support * max(1, inputs / outputs)) + 1
    table = np.zeros((outputs, 2 + most), np.int32)
    _call(library.mmcore_windows, resample, support, inputs, outputs, table, table.shape[1])
    return table


def _call(function: Callable[..., object], *arguments: int | NDArray[np.integer]) -> None:
    function(
        *(
            ctypes.c_void_p(one.ctypes.data) if isinstance(one, np.ndarray) else ctypes.c_int64(one)
            for one in arguments
        )
    )
