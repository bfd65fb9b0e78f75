"""Puts the runs of images and videos into a prompt's tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmcore.grammar.constraint import Thoughts
from mmcore.inputs.image_pipeline import PlannedImage
from mmcore.inputs.video_pipeline import PlannedVideo
from mmcore.plugin import ImagePlan
from mmcore.tokenizing.base import Encoded, image_slot, video_slot

_TAKEN = -1


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None
    images: Sequence[PlannedImage] = ()
    cache_salt: str = ""
    thoughts: Thoughts | None = None
    lora_request: Any = None
    videos: Sequence[PlannedVideo] = ()

    @property
    def plans(self) -> list[ImagePlan]:
        """Those of its images, and of its videos' groups of frames."""
        groups = (group for video in self.videos for group in video.groups)
        return [*(image.plan for image in self.images), *(group.plan for group in groups)]


def count_slots(encoded: Encoded) -> tuple[int, int]:
    """Of images and of videos. Until their plans are known, negative ids hold their places."""
    slots = [token for token in encoded.token_ids if token < 0]
    videos = sum(slot <= video_slot(0) for slot in slots)
    return len(slots) - videos, videos


def slots_match(encoded: Encoded, images: int, videos: int) -> bool:
    slots = sorted((token for token in encoded.token_ids if token < 0), reverse=True)
    return slots == [*map(image_slot, range(images)), *map(video_slot, range(videos))]


def expand(
    encoded: Encoded, images: Sequence[PlannedImage], videos: Sequence[PlannedVideo]
) -> Prompt:
    token_ids: list[int] = []
    placed_images, placed_videos = [], []
    for token in encoded.token_ids:
        if token <= video_slot(0):
            placed_videos.append(replace(videos[video_slot(0) - token], start=len(token_ids)))
            token_ids += placed_videos[-1].token_ids
        elif token < 0:
            placed_images.append(replace(images[image_slot(0) - token], start=len(token_ids)))
            token_ids += placed_images[-1].plan.token_ids
        else:
            token_ids.append(token)
    return Prompt(token_ids, encoded.text, placed_images, videos=placed_videos)


def find_runs(
    given: Sequence[int],
    marked: Encoded,
    images: Sequence[PlannedImage],
    videos: Sequence[PlannedVideo],
) -> Prompt | None:
    """For ids that a processor has already expanded: each planned run, exactly and in order."""
    plans = Prompt([], None, images, videos=videos).plans
    placeholders = [plan.token_ids[min(plan.feature_positions, default=0)] for plan in plans]
    if len(given) != len(marked.token_ids):  # a marker of several tokens is still unexpanded
        return None
    # A processor writes an image's run with the tokenizer's id, which need not be the plan's.
    ids = [
        placeholders[0] if images and video_slot(0) < slot < 0 else token
        for token, slot in zip(given, marked.token_ids, strict=True)
    ]
    rest = list(ids)  # videos go first, since a frame's run may be the same as an image's
    video_starts = _take_runs(rest, (video.token_ids for video in videos))
    image_starts = _take_runs(rest, (list(image.plan.token_ids) for image in images))
    if video_starts is None or image_starts is None or not set(placeholders).isdisjoint(rest):
        return None
    return Prompt(
        ids,
        marked.text,
        [replace(image, start=start) for image, start in zip(images, image_starts, strict=True)],
        videos=[replace(one, start=start) for one, start in zip(videos, video_starts, strict=True)],
    )


def _take_runs(token_ids: list[int], runs: Iterable[list[int]]) -> list[int] | None:
    """Where each starts. It blanks them out."""
    starts, start = [], 0
    for run in runs:
        while token_ids[start : start + 1] != run[:1] or token_ids[start : start + len(run)] != run:
            if start >= len(token_ids):
                return None
            start += 1
        starts.append(start)
        token_ids[start : start + len(run)] = [_TAKEN] * len(run)
        start += len(run)
    return starts
