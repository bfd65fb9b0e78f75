"""Brings HLG and PQ pictures (ITU-R BT.2100) to the colours of ordinary video."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

_PQ, _HLG, _BT709 = 16, 18, 1  # as ITU-T H.273 numbers them
HDR_TRANSFERS = (_PQ, _HLG)

_WHITE_NITS = 203  # of paper, in BT.2408
_KNEE = 0.7  # light above this share of white is compressed, to leave room for highlights
_GAMMA = 2.4  # of the display that ordinary video is made for
_TABLE_SIDE = 52  # one point for every five levels
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def tone_map(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    return image.filter(_table(transfer, is_wide=primaries != _BT709))


@cache
def _table(transfer: int, is_wide: bool) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(-1, 3)
    light = (_pq_nits if transfer == _PQ else _hlg_nits)(signal) / _WHITE_NITS
    if is_wide:
        light = (light @ _BT2020_TO_BT709.T).clip(0)
    # All channels are scaled alike, which keeps a highlight's hue.
    peak = light.max(axis=1, keepdims=True).clip(_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    return ImageFilter.Color3DLUT(_TABLE_SIDE, (light ** (1 / _GAMMA)).astype(np.float32))


def _pq_nits(signal: np.ndarray[Any, Any]) -> Any:
    root = signal ** (32 / 2523)
    ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
    return 10000 * ratio ** (8192 / 1305)


def _hlg_nits(signal: np.ndarray[Any, Any]) -> Any:
    """On the reference display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * (scene @ _LUMINANCE)[:, None] ** 0.2 * scene
