"""The work that parses a video: plan it, and cut or preview its frames."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from PIL.Image import Image

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.family.video_budget import VideoLayout, VideoRoom, fit_video
from mmcore.family.video_options import DO_SAMPLE_FRAMES
from mmcore.inputs.colour import Colour
from mmcore.inputs.pieces import as_jpeg, keyed_pieces
from mmcore.inputs.video import VideoLimits, open_video
from mmcore.plugin import FrameGroup, VideoOptions
from mmcore.step import Piece

if TYPE_CHECKING:
    from mmcore.inputs.video import Video, VideoSource

_LARGEST_FRAME = 8192 * 4352  # 8K; a decoder keeps up to 16 frames
_THUMBNAIL_SIZE = 256


@dataclass(frozen=True)
class Frames:
    """Some groups of one video, which one call decodes."""

    groups: Sequence[FrameGroup]
    background: Colour
    frame_pixels: int

    @property
    def numbers(self) -> list[int]:
        return sorted({number for group in self.groups for number in group.frames})


class VideoWork(Protocol):
    @property
    def parallel_calls(self) -> int:
        """How many one request may make at once."""

    def inspect_video(
        self, source: VideoSource, number: int, options: VideoOptions, room: VideoRoom
    ) -> VideoLayout: ...

    def cut_frames(self, source: VideoSource, number: int, frames: Frames) -> list[Piece]: ...

    def preview_frames(self, source: VideoSource, number: int, frames: Frames) -> list[bytes]: ...


class LocalVideoWork:
    parallel_calls = 1

    def __init__(self, args: EngineArgs, family: Family) -> None:
        self._family = family
        pixels = min(args.max_image_pixels, _LARGEST_FRAME)
        self._limits = VideoLimits(pixels, args.max_video_seconds)

    def inspect_video(
        self, source: VideoSource, number: int, options: VideoOptions, room: VideoRoom
    ) -> VideoLayout:
        with self._open(source, number, (0, 0, 0)) as opened:
            video, chosen, timed = opened.info, opened.chosen, opened.timed
        sample = options.settings.get(DO_SAMPLE_FRAMES)
        if not (timed or sample):
            # Bare frames have been sampled already, and `fps` says at what rate.
            video = replace(video, fps=options.fps or video.fps)
            self._limits.check_length(f"Video {number}", video.duration, video.frames)
            chosen = chosen or range(video.frames)
        elif sample is False and chosen is None and not (options.fps or options.num_frames):
            chosen = range(video.frames)
        return fit_video(self._family, video, chosen, options, room)

    def cut_frames(self, source: VideoSource, number: int, frames: Frames) -> list[Piece]:
        """The pieces of all the groups, end to end."""
        pieces, held = [], dict[int, Image]()
        decoded = self._decoded(source, number, frames)
        for index, group in enumerate(frames.groups):
            while not held.keys() >= set(group.frames):
                held.update([next(decoded)])
            cut = self._family.cut_frames([held[frame] for frame in group.frames], group.plan)
            pieces += keyed_pieces(cut, group.plan)
            needed = {frame for later in frames.groups[index + 1 :] for frame in later.frames}
            held = {frame: image for frame, image in held.items() if frame in needed}
        return pieces

    def preview_frames(self, source: VideoSource, number: int, frames: Frames) -> list[bytes]:
        """A small JPEG for each of `frames.numbers`."""
        decoded = self._decoded(source, number, frames)
        return [as_jpeg(image.copy(), _THUMBNAIL_SIZE) for _, image in decoded]

    def _decoded(
        self, source: VideoSource, number: int, frames: Frames
    ) -> Iterator[tuple[int, Image]]:
        with self._open(source, number, frames.background) as video:
            yield from zip(frames.numbers, video.frames(frames.numbers), strict=True)

    def _open(
        self, source: VideoSource, number: int, background: Colour
    ) -> AbstractContextManager[Video]:
        return open_video(source, number, self._limits, background)
