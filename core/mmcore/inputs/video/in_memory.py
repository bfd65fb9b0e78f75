"""A video whose frames the caller has decoded, or sent as separate images."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from PIL import Image

from mmcore.errors import InvalidRequest
from mmcore.inputs.colour import Colour
from mmcore.inputs.images import RawImage
from mmcore.inputs.video.base import VideoLimits
from mmcore.inputs.video.sources import FrameList
from mmcore.plugin.video import VideoInfo

_ASSUMED_FPS = 24.0  # as in transformers


class FramesInMemory:
    def __init__(
        self, source: FrameList, name: str, limits: VideoLimits, background: Colour
    ) -> None:
        self._frames, self._name = source.frames, name
        self._max_pixels, self._background = limits.max_pixels, background
        self.chosen, self.timed = source.chosen, source.fps is not None
        try:
            width, height = RawImage(self._frames[0], 1, self._max_pixels).size
        except InvalidRequest as error:
            raise self._about_frame(error, 0) from error
        fps, first, frames = source.fps or _ASSUMED_FPS, source.span.start, source.span.stop
        self.info = VideoInfo(width=width, height=height, frames=frames, fps=fps, first=first)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        size = self.info.width, self.info.height
        for index in self._indices(numbers):
            try:
                image = RawImage(self._frames[index], 1, self._max_pixels).decode(self._background)
            except InvalidRequest as error:
                raise self._about_frame(error, index) from error
            yield image if image.size == size else image.resize(size)

    def _indices(self, numbers: Sequence[int]) -> Sequence[int]:
        if self.chosen is None:
            return numbers
        return [max(0, bisect_right(self.chosen, number) - 1) for number in numbers]

    def _about_frame(self, error: InvalidRequest, index: int) -> InvalidRequest:
        subject = f"Frame {index + 1} of {self._name.lower()}"
        return InvalidRequest(str(error).replace("Image 1", subject, 1))
