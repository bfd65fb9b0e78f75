"""Brings HLG and PQ pictures (ITU-R BT.2100) to the colours of ordinary video."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from mmcore.inputs.video.gamut import BT709, BT2020, TO_BT709, as_table, in_bt709, table_inputs

_PQ, _HLG = 16, 18  # as ITU-T H.273 numbers them
HDR_TRANSFERS = (_PQ, _HLG)

_WHITE_NITS = 203  # of paper, in BT.2408
_KNEE = 0.7  # light above this share of white is compressed, to leave room for highlights
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])


def tone_map(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    return image.filter(_table(transfer, primaries if primaries in (BT709, *TO_BT709) else BT2020))


@cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    light = (_pq_nits if transfer == _PQ else _hlg_nits)(table_inputs()) / _WHITE_NITS
    if primaries != BT709:
        light = in_bt709(light, primaries)
    # All channels are scaled alike, which keeps a highlight's hue.
    peak = light.max(axis=1, keepdims=True).clip(_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    return as_table(light)


def _pq_nits(signal: np.ndarray[Any, Any]) -> Any:
    root = signal ** (32 / 2523)
    ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
    return 10000 * ratio ** (8192 / 1305)


def _hlg_nits(signal: np.ndarray[Any, Any]) -> Any:
    """On the reference display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * (scene @ _LUMINANCE)[:, None] ** 0.2 * scene
