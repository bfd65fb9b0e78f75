"""Videos whose frames are sized as an `AreaLayout`'s images are, and encoded a few at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from PIL import Image

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest
from mmcore.plugin.area_layout import _LARGEST_AREA, AreaLayout, _read_areas
from mmcore.plugin.resizing import resize_frame
from mmcore.plugin.types import ImagePlan, Pixels
from mmcore.plugin.video import FrameGroup, VideoInfo, VideoOptions, VideoPlan
from mmcore.tokenizing.base import Tokenizer

_SWITCHES = {"do_resize": True, "cap_pixels_per_frame": False}
_COUNTS = {"min_frames": 4, "max_frames": 768, "max_video_tokens": None}
_PIXELS = ("min_pixels", "max_pixels", "total_pixels")
_LARGEST_NUMBER = 1 << 40
_FPS = 2
# For `cap_pixels_per_frame`: the tokens of one group if the areas are shared, else of the video.
_GROUP_TOKENS, _VIDEO_TOKENS = 768, 128_000

_Layout = TypeVar("_Layout", bound="AreaVideoLayout")


@dataclass(frozen=True, kw_only=True)
class AreaVideoLayout:
    """The video hooks for a `MergingTower`. A group of frames is one piece.

    Frames are taken evenly, and each group is written as its time in seconds and then as an image.
    """

    SETTINGS: ClassVar[Sequence[str]] = ("size", *_PIXELS, *_COUNTS, *_SWITCHES)  # for the `Claim`

    images: AreaLayout  # with the video processor's areas and filter
    group: int  # this many frames are encoded together
    shares_areas: bool  # whether the areas bound the sum over all frames, or each frame
    stated: Mapping[str, Any]  # the video processor's settings

    @classmethod
    def from_checkpoint(
        cls: type[_Layout],
        checkpoint: Checkpoint,
        images: AreaLayout,
        group: int,
        *,
        default_areas: tuple[int, int],
        shares_areas: bool = True,
    ) -> _Layout:
        """`default_areas` are the least and most pixels, for a processor that states none."""
        stated = {key: value for key, value in checkpoint.video_config.items() if value is not None}
        sizes = {"size": stated.get("size")} if shares_areas else stated
        least, most = _read_areas(sizes, *default_areas, largest=math.inf) or default_areas
        resample = stated.get("resample", Image.Resampling.BICUBIC)
        images = replace(images, min_pixels=least, max_pixels=most, resample=resample)
        return cls(images=images, group=group, shares_areas=shares_areas, stated=stated)

    def count(self, video: VideoInfo, options: VideoOptions) -> int:
        """How many frames are asked for: by the user, or else by the processor's settings."""
        settings, fps = self._settings(options), options.fps or self.stated.get("fps")
        if wanted := options.num_frames or (not fps and self.stated.get("num_frames")):
            return min(int(wanted), video.frames)
        by_rate = max(video.duration * (fps or _FPS), settings["min_frames"])
        return int(min(by_rate, settings["max_frames"], video.frames))

    def sample(self, video: VideoInfo, options: VideoOptions) -> list[int]:
        """For `mmcore_sample_frames`: from the first frame to the last."""
        return [round(n) for n in np.linspace(0, video.frames - 1, self.count(video, options))]

    def groups(self, frames: Sequence[int]) -> list[list[int]]:
        """The last frame is repeated to fill its group."""
        filled = [*frames, *[frames[-1]] * (-len(frames) % self.group)]
        return [filled[start : start + self.group] for start in range(0, len(filled), self.group)]

    def group_plan(
        self, token_id: int, video: VideoInfo, count: int, options: VideoOptions
    ) -> ImagePlan:
        """One group as an image with no text around it, when `count` frames are taken."""
        settings, cell = self._settings(options), self.images._cell
        size, shared = (video.width, video.height), 1
        if self.shares_areas:
            shared = math.ceil(count / self.group) * self.group
            if min(size) < cell:
                size = int(size[0] * (cell / min(size))), int(size[1] * (cell / min(size)))
        least, most = self._areas(settings, count, shared)
        areas = min(least, _LARGEST_AREA * shared), min(most, _LARGEST_AREA * shared)
        return self.images._plan(token_id, size, self.images._cells(size, areas, shared), options)

    def plan(
        self,
        tokenizer: Tokenizer,
        marks: Sequence[str],
        video: VideoInfo,
        frames: Sequence[int],
        options: VideoOptions,
    ) -> VideoPlan:
        """For `mmcore_plan_video`. `marks` are the tokens that open, fill and close a group."""
        ids = [token for token in map(tokenizer.token_id, marks) if token is not None]
        if len(ids) < len(marks):
            raise InvalidRequest(
                f"A video needs the tokens {', '.join(marks)}, and this checkpoint's tokenizer "
                f"lacks one. Use the tokenizer that was published with the model."
            )
        image, groups = self.group_plan(ids[1], video, len(frames), options), self.groups(frames)
        times = [(group[0] / video.fps + group[-1] / video.fps) / 2 for group in groups]
        first, *others = (f"<{seconds:.1f} seconds>" for seconds in times)
        # Text is tokenized between its neighbours, as it will stand in the prompt.
        openings = [ids[:1], *(tokenizer.encode(marks[2] + text + marks[0])[1:] for text in others)]
        plans = (_between(opening, image, ids[2]) for opening in openings)
        return VideoPlan(groups=[*map(FrameGroup, groups, plans)], before=first)

    def cut(self, frames: Sequence[Image.Image], plan: ImagePlan) -> list[Pixels]:
        """For `mmcore_cut_frames`: one piece, uint8 [frames, height, width, 3]."""
        size, resample = plan.layout[:2], self.images.resample
        return [np.stack([resize_frame(frame, size, resample) for frame in frames])]

    def _areas(self, settings: Mapping[str, Any], count: int, shared: int) -> tuple[int, int]:
        """The least and most pixels of `shared` frames together, out of `count`."""
        images, token = self.images, self.images._cell**2
        if not settings["do_resize"]:
            return token * shared, _LARGEST_NUMBER
        most = images.max_pixels
        if not self.shares_areas:
            most = min(most, images.default_tokens * token)
        sizes = {"size": settings.get("size")}
        areas = _read_areas(sizes, min(images.min_pixels, most), most, _LARGEST_NUMBER)
        if areas is None:
            raise _refusal("size's shortest_edge and longest_edge", "positive whole numbers")
        least, most = areas
        if total := settings.get("total_pixels"):  # it counts one frame of each group
            spread = max(total * self.group * shared // count, 1)
            most = spread if self.shares_areas else min(most, spread)
        if each := settings.get("max_pixels"):
            most = min(most, each * shared) if self.shares_areas or total else each
        least = settings.get("min_pixels", 0) * shared or least
        if settings["cap_pixels_per_frame"]:
            tokens, floor = settings["max_video_tokens"], int(least * 1.05)
            if self.shares_areas:
                most = max(min((tokens or _GROUP_TOKENS) * token, most // count), floor) * count
            else:
                allowed = int((tokens or _VIDEO_TOKENS) * token * 0.9) * self.group // count
                most = max(min(most, allowed), floor)
        return least, most

    def _settings(self, options: VideoOptions) -> dict[str, Any]:
        given = {key: value for key, value in options.settings.items() if value is not None}
        for key, value in given.items():
            if key in _SWITCHES and not isinstance(value, bool):
                raise _refusal(key, "true or false")
            is_count = type(value) is int and 0 < value <= _LARGEST_NUMBER
            if key in (*_COUNTS, *_PIXELS) and not is_count:
                raise _refusal(key, "a positive whole number")
        defaults = {**_SWITCHES, **_COUNTS}
        return {key: self.stated.get(key, default) for key, default in defaults.items()} | given


def _refusal(what: str, expected: str) -> InvalidRequest:
    return InvalidRequest(f"{what} must be {expected}.", "mm_processor_kwargs")


def _between(opening: Sequence[int], image: ImagePlan, closing: int) -> ImagePlan:
    """The tokens around the image are numbered as text is."""
    start = len(opening)
    end = start + 1 + max(axis[-1] for axis in image.rope_offsets)
    return replace(
        image,
        token_ids=[*opening, *image.token_ids, closing],
        feature_positions=range(start, start + len(image.token_ids)),
        rope_offsets=[
            [*range(start), *(start + offset for offset in axis), end]
            for axis in image.rope_offsets
        ],
    )
