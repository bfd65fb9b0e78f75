"""Brings pictures of a wide gamut, such as a phone's Display P3, to that of ordinary video."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

BT709, BT2020, DISPLAY_P3 = 1, 9, 12  # primaries, as ITU-T H.273 numbers them
TO_BT709 = {
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],
}

_GAMMA = 2.4  # of the display that ordinary video is made for
_TABLE_SIDE = 52  # one point for every five levels

Colours = np.ndarray[Any, Any]  # [colours, 3]


def to_ordinary_gamut(image: Image.Image, primaries: int) -> Image.Image:
    return image.filter(_table(primaries)) if primaries in TO_BT709 else image


def table_inputs() -> Colours:
    levels = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    return np.stack([red, green, blue], axis=-1).reshape(-1, 3)


def in_bt709(light: Colours, primaries: int) -> Colours:
    converted: Colours = (light @ np.transpose(TO_BT709[primaries])).clip(0)
    return converted


def as_table(light: Colours) -> ImageFilter.Color3DLUT:
    """`light` is what each of `table_inputs` becomes, from 0 to 1."""
    return ImageFilter.Color3DLUT(_TABLE_SIDE, (light ** (1 / _GAMMA)).astype(np.float32))


@cache
def _table(primaries: int) -> ImageFilter.Color3DLUT:
    return as_table(in_bt709(table_inputs() ** _GAMMA, primaries).clip(0, 1))
