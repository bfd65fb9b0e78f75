"""Chooses the reader for a video."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from mmcore.errors import InvalidRequest
from mmcore.inputs.colour import WHITE, Colour
from mmcore.inputs.formats import format_of
from mmcore.inputs.on_disk import FileOnDisk, FileView
from mmcore.inputs.video.animation import Animation, may_be_animated
from mmcore.inputs.video.base import Damaged, Video, VideoLimits
from mmcore.inputs.video.in_memory import FramesInMemory
from mmcore.inputs.video.sources import FrameFiles, FrameList, VideoSource


@contextmanager
def open_video(
    source: VideoSource, number: int, limits: VideoLimits, background: Colour = WHITE
) -> Iterator[Video]:
    """Parses the file, so a server calls it only in an image worker."""
    name = f"Video {number}"
    source = source.unpack() if isinstance(source, FrameFiles) else source
    try:
        if isinstance(source, FrameList):
            yield FramesInMemory(source, name, limits, background)
        elif may_be_animated(source.data):
            yield Animation(source.data, name, limits, background)
        elif _is_still_image(source.data):
            still = FrameList([source.data], None, range(1), None, source.digest)
            yield FramesInMemory(still, name, limits, background)
        elif find_spec("av") is None:
            raise InvalidRequest(f"{name} is a file, which needs PyAV. Run `pip install av`.")
        else:
            from mmcore.inputs.video.file import VideoFile

            data = FileView(source) if isinstance(source, FileOnDisk) else source.data
            with closing(VideoFile(data, name, limits, background)) as video:
                yield video
    except Damaged as error:
        raise InvalidRequest(
            f"{name} is damaged: {error}. Send the whole file again, or re-encode it, as with "
            f"`ffmpeg -i FILE repaired.mp4`."
        ) from error


def _is_still_image(data: bytes) -> bool:
    is_avif_sequence = data[4:12] == b"ftypavis"
    return format_of(data) not in (None, "PDF") and not is_avif_sequence
