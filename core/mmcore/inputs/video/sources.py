"""Brings the forms in which callers give a video to two, without parsing any file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from PIL import Image

from mmcore.errors import InvalidRequest
from mmcore.inputs.documents import HashedFile
from mmcore.inputs.formats import format_of
from mmcore.inputs.video.animation import may_be_animated

_Timing = tuple[float | None, range, tuple[int, ...] | None]  # as in FrameList

_BYTES = (bytes, bytearray, memoryview)
_CHANNELS = (1, 3, 4)
_FORMS = (
    "Give a video file's bytes, an array of shape (frames, height, width, 3) or (frames, 3, "
    "height, width), a list of images, or a tuple of the frames and their metadata."
)


@dataclass(frozen=True)
class FrameList:
    """Frames in memory: uint8 arrays, PIL images or image files."""

    frames: Sequence[Any] = field(repr=False)
    fps: float | None  # of the original
    span: range  # the original's frames, or those of the excerpt that these came from
    chosen: Sequence[int] | None  # where these were in it; None if they are still to be sampled
    digest: bytes


@dataclass(frozen=True)
class FrameFiles(HashedFile):
    """Image files end to end. As a HashedFile, they are parsed only in an image worker."""

    ends: Sequence[int] = field(repr=False)
    timing: _Timing

    def unpack(self) -> FrameList:
        files = [self.data[start:end] for start, end in pairwise((0, *self.ends))]
        return FrameList(files, *self.timing, self.digest)


VideoSource = HashedFile | FrameList


def split_videos(value: Any) -> list[Any]:
    """The videos in what may be one video or several."""
    if getattr(value, "ndim", None) == 5:
        return list(value)
    if not isinstance(value, list | tuple) or _has_metadata(value):
        return [] if value is None else [value]
    return [value] if value and all(map(_is_frame, value)) else list(value)


def video_source(value: Any, number: int) -> VideoSource:
    """`number` counts a request's videos from 1."""
    name, metadata = f"Video {number}", None
    value = getattr(value, "media", value)  # vLLM's loaders wrap what they return
    if _has_metadata(value):
        value, metadata = value
    if isinstance(value, HashedFile | FrameList):
        return value
    if isinstance(value, _BYTES):
        return HashedFile(bytes(value), sha256(value).digest())
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", None) == 4):
        raise InvalidRequest(f"{name} is {_describe(value)}. {_FORMS}")
    if not len(value):
        raise InvalidRequest(f"{name} has no frames. {_FORMS}")
    frames = [_frame(frame, name) for frame in value]
    scale = 255 if _spans_zero_to_one(frames) else 1
    frames = [_to_uint8(x, scale) if isinstance(x, np.ndarray) else x for x in frames]
    timing = _timing(metadata, len(frames), name)
    digest = sha256(repr(timing).encode())
    for frame in frames:
        digest.update(_digest(frame, name))
    if all(isinstance(frame, bytes) for frame in frames):
        ends = tuple(accumulate(map(len, frames)))
        return FrameFiles(b"".join(frames), digest.digest(), ends, timing)
    return FrameList(frames, *timing, digest.digest())


def _has_metadata(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        return False
    is_absent = value[1] is None and isinstance(value, tuple)
    return is_absent or isinstance(value[1], Mapping) or hasattr(value[1], "total_num_frames")


def _is_frame(value: Any) -> bool:
    if isinstance(value, _BYTES):
        return format_of(bytes(value[:64])) is not None and not may_be_animated(bytes(value))
    return isinstance(value, Image.Image) or getattr(value, "ndim", None) in (2, 3)


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _frame(value: Any, name: str) -> Any:
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, _BYTES):
        return bytes(value)
    if hasattr(value, "detach"):  # a tensor, which may be on a GPU or in bfloat16
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "uif":
        if value.ndim == 2 or (value.ndim == 3 and value.shape[2] in _CHANNELS):
            return value
        if value.ndim == 3 and value.shape[0] in _CHANNELS:
            return value.transpose(1, 2, 0)
    raise InvalidRequest(f"A frame of {name.lower()} is {_describe(value)}. {_FORMS}")


def _spans_zero_to_one(frames: list[Any]) -> bool:
    """Floats go up to 255, unless the whole video would then be black."""
    floats = [x for x in frames if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    return all(x.max() < 1.5 for x in floats)  # resizing overshoots


def _to_uint8(frame: np.ndarray[Any, Any], float_scale: int) -> np.ndarray[Any, Any]:
    if frame.dtype.kind == "f":
        frame = np.rint(np.nan_to_num(frame) * float_scale)
    elif frame.dtype == np.uint16:
        frame = frame >> 8
    return np.ascontiguousarray(frame if frame.dtype == np.uint8 else frame.clip(0, 255), np.uint8)


def _digest(frame: Any, name: str) -> bytes:
    if isinstance(frame, bytes):
        return sha256(b"file" + frame).digest()
    if isinstance(frame, np.ndarray):
        digest = sha256(repr(frame.shape).encode())
        digest.update(frame.data)
        return digest.digest()
    try:
        pixels = frame.tobytes()
    except Exception as error:  # an image that was opened lazily is decoded here
        raise InvalidRequest(f"A frame of {name.lower()} cannot be read: {error}") from error
    tags = [frame.info.get(key) for key in ("exif", "xmp", "icc_profile", "transparency")]
    about = (frame.mode, frame.size, frame.getpalette(None), tags)
    return sha256(repr(about).encode() + pixels).digest()


def _timing(metadata: Any, count: int, name: str) -> _Timing:
    read = (
        dict(metadata) if isinstance(metadata, Mapping) else getattr(metadata, "__dict__", {})
    ).get

    def positive(key: str) -> float | None:
        try:
            value = float(read(key) or 0)  # loaders write 0 for what they do not know
        except (TypeError, ValueError, OverflowError, RuntimeError):
            value = math.nan
        if value and not 1e-6 <= value <= 1e9:
            raise InvalidRequest(
                f"{name} has {key}={read(key)!r} in its metadata. Give a positive number."
            )
        return value or None

    fps, duration, stated = positive("fps"), positive("duration"), positive("total_num_frames")
    total = round(stated or (fps * duration if fps and duration else count))
    first = 0
    if (given := read("frames_indices")) is not None:
        numbers = _frame_numbers(given, count, name)
        if stated and total:  # loaders count an excerpt's frames, but number them as the original's
            first = max(0, numbers[-1] + 1 - total)
        total = max(total, numbers[-1] + 1)
    else:
        total = max(total, count)
        numbers = tuple(np.linspace(0, total - 1, count).round().astype(int).tolist())
    sample = read("do_sample_frames")
    is_whole = total == count and numbers == tuple(range(count))
    is_chosen = not is_whole or (given is not None if sample is None else not sample)
    fps = fps or ((total - first) / duration if duration else None)
    return fps, range(first, total), numbers if is_chosen else None


def _frame_numbers(given: Any, count: int, name: str) -> tuple[int, ...]:
    try:
        numbers = tuple(int(number) for number in given)
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if len(numbers) != count or any(a > b for a, b in pairwise((0, *numbers, 10**9))):
        raise InvalidRequest(
            f"{name} has {count} frames, so frames_indices in its metadata must be {count} frame "
            f"numbers in ascending order. Correct it, or leave it out."
        )
    return numbers
