"""An animated GIF, WebP or PNG as a video.

Pillow tells a frame's delay only once it has decoded the frame, so the delays are read from the
file's blocks here. That lets the limits be checked first.
"""

from __future__ import annotations

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from PIL import Image

from mmcore.errors import InvalidRequest
from mmcore.inputs.colour import Colour, to_srgb
from mmcore.inputs.formats import format_of
from mmcore.inputs.video.base import Damaged, VideoLimits, moment
from mmcore.plugin.video import VideoInfo

# Each frame is drawn over the last, so none can be skipped. This is about half a minute's work.
_MOST_PIXELS_IN_ALL = 1 << 32
_SHORTEST_DELAY, _USUAL_DELAY = 10, 100  # browsers show a frame of 10 ms or less for 100 ms

_Frames = Iterator[tuple[int, int, float]]  # the canvas's width and height, and the delay in ms


def may_be_animated(data: bytes) -> bool:
    kind = format_of(data)
    if kind == "WEBP":
        return data[12:16] == b"VP8X" and len(data) > 20 and bool(data[20] & 2)
    if kind == "PNG":
        return data.find(b"\0\0\0\x08acTL", 0, max(0, data.find(b"IDAT"))) > 0
    return kind == "GIF"


class Animation:
    chosen: Sequence[int] | None = None
    timed = True

    def __init__(self, data: bytes, name: str, limits: VideoLimits, background: Colour) -> None:
        self._data, self._background, self._format = data, background, format_of(data) or ""
        delays: list[float] = []
        width, height, milliseconds = 0, 0, 0.0
        try:
            for right, bottom, delay in _READERS[self._format](data):
                width, height = max(width, right), max(height, bottom)
                delays.append(delay if delay > _SHORTEST_DELAY else _USUAL_DELAY)
                milliseconds += delays[-1]
                limits.check_size(name, width, height)
                limits.check_length(name, milliseconds / 1000, len(delays))
        except (IndexError, struct.error):
            raise Damaged("the file is cut short") from None
        if not width * height:
            raise Damaged("it has no pictures")
        if width * height * len(delays) > _MOST_PIXELS_IN_ALL:
            raise InvalidRequest(
                f"{name} is an animation of more than {_MOST_PIXELS_IN_ALL:,} pixels in all. "
                f"Convert it to MP4, or scale it down."
            )
        self._starts = [start / 1000 for start in accumulate(delays[:-1], initial=0.0)]
        fps = 1000 * len(delays) / milliseconds
        self.info = VideoInfo(width=width, height=height, frames=len(delays), fps=fps)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        size = self.info.width, self.info.height
        try:
            with Image.open(io.BytesIO(self._data), formats=[self._format]) as image:
                first = int(image.info.get("default_image", 0))  # a PNG's poster is not a frame
                for number in numbers:
                    index = bisect_right(self._starts, moment(number, self.info.fps)) - 1
                    image.seek(first + index)
                    frame = to_srgb(image.copy(), self._background)
                    yield frame if frame.size == size else frame.resize(size)
        except MemoryError:
            raise
        except Exception as error:  # decoders raise many kinds on damaged files
            raise Damaged(f"a frame cannot be decoded ({error})") from error


def _gif_frames(data: bytes) -> _Frames:
    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    offset, delay = 13 + palette_bytes(flags), 0
    while offset != len(data) and (kind := data[offset : offset + 1]) != b";":
        if kind == b"!":
            if data[offset + 1] == 0xF9:
                delay = 10 * struct.unpack_from("<H", data, offset + 4)[0]
            offset += 2
        elif kind == b",":
            left, top, across, down, flags = struct.unpack_from("<4HB", data, offset + 1)
            yield max(width, left + across), max(height, top + down), delay
            offset, delay = offset + 11 + palette_bytes(flags), 0
        elif kind:  # decoders pass over stray bytes
            offset += 1
            continue
        while length := data[offset]:
            offset += 1 + length
        offset += 1


def _webp_frames(data: bytes) -> _Frames:
    def three_bytes(offset: int) -> int:
        return data[offset] | data[offset + 1] << 8 | data[offset + 2] << 16

    offset, end = 12, 8 + struct.unpack_from("<I", data, 4)[0]
    if end > len(data):
        raise Damaged("the file is cut short")
    while offset < end:
        kind, length = struct.unpack_from("<4sI", data, offset)
        if kind == b"ANMF":
            yield three_bytes(24) + 1, three_bytes(27) + 1, three_bytes(offset + 20)
        offset += 8 + length + length % 2


def _png_frames(data: bytes) -> _Frames:
    width, height = struct.unpack_from(">II", data, 16)
    offset, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, offset)
        if kind == b"fcTL":
            numerator, denominator = struct.unpack_from(">HH", data, offset + 28)
            yield width, height, 1000 * numerator / (denominator or 100)
        offset += 12 + length


_READERS = {"GIF": _gif_frames, "WEBP": _webp_frames, "PNG": _png_frames}
