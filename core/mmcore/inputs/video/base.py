"""What every kind of video offers, and the limits that it is held to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from mmcore.errors import InvalidRequest
from mmcore.inputs.on_disk import FileView
from mmcore.plugin.video import VideoInfo

FileBytes = bytes | FileView

_FRAMES_FOR_EACH_SECOND = 240  # of the longest video; a phone's slow motion has as many


class Video(Protocol):
    info: VideoInfo
    chosen: Sequence[int] | None  # the frames' numbers, if the caller has sampled them already
    timed: bool  # False if `info.fps` is assumed

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        """`numbers` ascend, and may repeat. Do not change a frame: a repeat is the same object."""


@dataclass(frozen=True)
class VideoLimits:
    max_pixels: int  # of one frame
    max_seconds: float

    def check_size(self, name: str, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise InvalidRequest(
                f"{name} has frames of {width}x{height}, which is more than {self.max_pixels:,} "
                f"pixels. Scale it down, or restart with a larger --max-image-pixels."
            )

    def check_length(self, name: str, seconds: float, frames: int) -> None:
        remedy = "Send a part of it, or restart with a larger --max-video-seconds."
        if round(seconds, 2) > self.max_seconds:
            raise InvalidRequest(f"{name} is longer than {self.max_seconds:g} seconds. {remedy}")
        if frames > (most := self.max_seconds * _FRAMES_FOR_EACH_SECOND):
            raise InvalidRequest(f"{name} has more than {most:,.0f} frames. {remedy}")


class Damaged(Exception):
    """Its message says what is wrong with the file, and can follow "is damaged:"."""


def moment(number: int, fps: float) -> float:
    """When to look for a frame. Half a frame late, since files round their timestamps."""
    return (number + 0.4999) / fps
