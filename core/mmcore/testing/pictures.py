"""Made-up images, the sizes worth trying, and the search for the smallest that fails."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from mmcore.testing.verdicts import Failure

_USUAL = [(64, 48), (100, 100), (320, 240), (640, 480), (1024, 768), (1920, 1080), (4032, 3024)]
_EXTREME = [(1, 1), (2, 1), (17, 3), (200, 1), (900, 30), (2000, 1), (3000, 100), (20000, 120)]
_ROUND_EDGES = (2, 10, 16, 32, 64, 100, 128, 224, 256, 384, 512, 768, 1000, 1024, 2048, 4096)
_EVERY_EDGE_UP_TO = 1100
_SCALES = (2**-16, 0.1, 0.3, 0.5, 0.8)
_SHRINK_ATTEMPTS = 120


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    low_detail: bool = False
    seed: int = 0
    scale: float = 1.0  # as max_image_tokens lowers it

    def __str__(self) -> str:
        detail = " at low detail" if self.low_detail else ""
        scale = f" with ImageOptions.scale {self.scale:g}" if self.scale < 1 else ""
        return f"a {self.width}x{self.height} image{detail}{scale}"

    @property
    def area(self) -> int:
        return self.width * self.height

    def draw(self) -> Image.Image:
        """Blocks of colour: unlike noise, they survive resizing, and no two tiles are alike."""
        blocks = np.random.default_rng(self.seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
        return Image.fromarray(blocks).resize((self.width, self.height), Image.Resampling.NEAREST)


def _both_ways(sizes: Iterable[tuple[int, int]]) -> list[Picture]:
    turned = (size for width, height in sizes for size in ((width, height), (height, width)))
    return [Picture(*size) for size in dict.fromkeys(turned)]


def landmarks() -> list[Picture]:
    """Usual sizes and extreme shapes, at both levels of detail."""
    pictures = _both_ways([*_EXTREME, *_USUAL])
    return [*pictures, *(replace(picture, low_detail=True) for picture in pictures)]


def sweep(configs: Mapping[str, Any]) -> list[Picture]:
    """Thousands of sizes, smallest first, dense near multiples of the sizes that `configs` name."""
    named = {number * times for number in _sizes_in(configs) for times in (1, 2, 3, 4)}
    edges = sorted({1, 3, *_ROUND_EDGES, *sorted(named)[:32]})
    near = [(edge + step, other) for edge, other in product(edges, edges) for step in (-1, 0, 1)]
    every = range(1, _EVERY_EDGE_UP_TO)
    lines = [(edge, other) for edge in every for other in (edge, 61)]
    draw = random.Random(0).uniform
    scattered = [(int(2 ** draw(0, 13)), int(2 ** draw(0, 13))) for _ in range(400)]
    pictures = _both_ways(size for size in (*near, *lines, *scattered) if min(size) > 0)
    low = [Picture(*size, low_detail=True) for size in (*product(edges, edges), *scattered[:100])]
    scaled = [replace(p, scale=scale) for p in landmarks() for scale in _SCALES]
    return sorted({*landmarks(), *pictures, *low, *scaled}, key=smallest_first)


def smallest_first(picture: Picture) -> tuple[int, float, bool, int]:
    return picture.area, -picture.scale, picture.low_detail, picture.height


def _sizes_in(value: Any, key: str = "") -> Iterator[int]:
    """Numbers that look like the edge of an image, a tile or a patch."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _sizes_in(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _sizes_in(inner, key)
    elif type(value) is int and 1 < value <= 2048:
        words = ("image", "patch", "tile", "crop", "edge", "width", "height", "pinpoints")
        if key == "size" or (any(word in key for word in words) and "token" not in key):
            yield value


def shrink(
    picture: Picture, failure: Failure, fails: Callable[[Picture], Failure | None]
) -> Failure:
    """The failure of the smallest image that halving and trimming `picture` lead to."""
    tried = {picture}
    while True:
        for smaller in _smaller(picture):
            if len(tried) > _SHRINK_ATTEMPTS:
                return failure
            if smaller not in tried:
                tried.add(smaller)
                if (found := fails(smaller)) and found.hook == failure.hook:
                    picture, failure = smaller, found
                    break
        else:
            return failure


def _smaller(picture: Picture) -> Iterator[Picture]:
    width, height = picture.width, picture.height
    yield replace(picture, width=1, height=1)
    yield replace(picture, width=-(-width // 2), height=-(-height // 2))
    for edge, length in (("width", width), ("height", height)):
        for power in range(length.bit_length()):
            yield replace(picture, **{edge: max(1, length - (length >> power))})  # type: ignore[arg-type]
