"""A decoded frame to the upright RGB image that a player would show."""

from __future__ import annotations

import math
import struct

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from mmcore.inputs.colour import Colour, to_srgb
from mmcore.inputs.video.gamut import to_ordinary_gamut
from mmcore.inputs.video.hdr import HDR_TRANSFERS, tone_map

_TURN = Image.Transpose
# By the display matrix's a, b, c and d, which take the pixel at (x, y) to (ax + cy, bx + dy).
_TO_UPRIGHT = {
    (-1, 0, 0, 1): _TURN.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _TURN.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): _TURN.ROTATE_180,
    (0, 1, -1, 0): _TURN.ROTATE_270,
    (0, -1, 1, 0): _TURN.ROTATE_90,
    (0, 1, 1, 0): _TURN.TRANSPOSE,
    (0, -1, -1, 0): _TURN.TRANSVERSE,
}
_SIDEWAYS = (_TURN.ROTATE_90, _TURN.ROTATE_270, _TURN.TRANSPOSE, _TURN.TRANSVERSE)


class Painter:
    """Every picture gets the size and the turn of the first. `aspect` is a pixel's shape."""

    def __init__(self, first: av.VideoFrame, aspect: float, background: Colour) -> None:
        self._turn, self._background = _turn(first), background
        self._stored = max(1, round(first.width * aspect)), first.height
        self.size = self._stored[::-1] if self._turn in _SIDEWAYS else self._stored
        self._reformatter = VideoReformatter()

    def paint(self, frame: av.VideoFrame) -> Image.Image:
        mode = "RGBA" if any(part.is_alpha for part in frame.format.components) else "RGB"
        plane = self._reformatter.reformat(
            frame,
            *self._stored,
            format="rgba" if mode == "RGBA" else "rgb24",
            interpolation="BICUBIC",
            threads=1,
        ).planes[0]
        image = Image.frombytes(mode, self._stored, memoryview(plane), "raw", mode, plane.line_size)
        if frame.color_trc in HDR_TRANSFERS:
            image = tone_map(image, frame.color_trc, frame.color_primaries)
        else:
            image = to_ordinary_gamut(image, frame.color_primaries)
        image = to_srgb(image, self._background)
        return image if self._turn is None else image.transpose(self._turn)


def _turn(frame: av.VideoFrame) -> Image.Transpose | None:
    """To the nearest quarter turn."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV 17 fails on kinds of side data that are newer than it
        turns = (None, _TURN.ROTATE_90, _TURN.ROTATE_180, _TURN.ROTATE_270)
        return turns[round(frame.rotation / 90) % 4]
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))

    def sign(value: int) -> int:
        return int(math.copysign(1, value))

    if abs(b) > abs(a):
        return _TO_UPRIGHT.get((0, sign(b), sign(c), 0))
    return _TO_UPRIGHT.get((sign(a), 0, 0, sign(d)))
