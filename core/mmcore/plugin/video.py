"""The data that the video hooks take and return. New fields will always have defaults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mmcore.plugin.types import ImageOptions, ImagePlan


@dataclass(frozen=True, kw_only=True)
class VideoInfo:
    """What is known of a video before it is decoded. Frame `i` is shown at `i / fps` seconds."""

    width: int  # upright
    height: int
    frames: int
    fps: float
    first: int = 0  # where an excerpt starts, if the user has sampled only that

    @property
    def duration(self) -> float:
        return self.frames / self.fps


@dataclass(frozen=True, kw_only=True)
class VideoOptions(ImageOptions):
    """What the user asked of a video. `scaled` applies to the size of one frame."""

    fps: float | None = None  # frames to take for each second; never given with `num_frames`
    num_frames: int | None = None  # at most as many as the video has


@dataclass(frozen=True)
class FrameGroup:
    """Frames that are encoded together. The engine treats each group as it does an image."""

    frames: Sequence[int]  # their numbers in the video; one may be repeated to fill the group
    plan: ImagePlan  # its run includes any timestamp


@dataclass(frozen=True, kw_only=True)
class VideoPlan:
    """The groups' runs, end to end, take the place of the video's marker.

    `before` and `after` are written around the marker before the prompt is tokenized, because plain
    text at either end may share a token with its neighbour.
    """

    groups: Sequence[FrameGroup]
    before: str = ""
    after: str = ""
