"""A video in a container, such as MP4 or WebM. Importing this imports PyAV."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import av
from PIL import Image

from mmcore.inputs.colour import Colour
from mmcore.inputs.video.base import Damaged, FileBytes, VideoLimits
from mmcore.inputs.video.decoder import Decoder
from mmcore.inputs.video.demuxer import Demuxer
from mmcore.inputs.video.picture import Painter
from mmcore.inputs.video.timeline import read_timeline
from mmcore.plugin.video import VideoInfo


class VideoFile:
    chosen: Sequence[int] | None = None
    timed = True

    def __init__(self, data: FileBytes, name: str, limits: VideoLimits, background: Colour) -> None:
        with _as_damage():
            demuxer = self._demuxer = Demuxer(data, name)
            # Only a decoded frame tells how it is turned, and where the pictures start.
            decoder = self._decoder = Decoder(demuxer, name, limits)
            stream = demuxer.stream
            aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
            self._painter = Painter(decoder.first, float(aspect), background)
            width, height = self._painter.size
            limits.check_size(name, width, height)
            line = read_timeline(demuxer, decoder.head, decoder.start, name, limits)
        self._timeline = line
        self.info = VideoInfo(width=width, height=height, frames=line.frames, fps=line.fps)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        repeats = [(number, len(list(same))) for number, same in groupby(numbers)]
        times = [self._timeline.time_of(number) for number, _ in repeats]
        with _as_damage():
            for frame, (_, count) in zip(self._decoder.pictures(times), repeats, strict=True):
                yield from [self._painter.paint(frame)] * count

    def close(self) -> None:
        self._demuxer.close()


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:  # out of memory too, which is what a wrong size leads to
        raise Damaged(f"it cannot be read ({error.strerror})") from error
