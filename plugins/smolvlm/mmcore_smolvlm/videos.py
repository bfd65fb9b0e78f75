"""A video is a sentence about it, then each frame as its time and an image of one tile."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
from PIL.Image import Image

from mmcore.plugin import (
    FrameGroup,
    ImagePlan,
    PiecePlan,
    Pixels,
    Tokenizer,
    VideoInfo,
    VideoOptions,
    VideoPlan,
    resize_frame,
)
from mmcore_smolvlm import images
from mmcore_smolvlm.config import Config
from mmcore_smolvlm.numerals import in_words

MARKER = "<video>"  # plain text, not a token
# The words that the model was trained on.
_INTRODUCTION = "You are provided the following series of {} frames from a {} [H:MM:SS] video.\n"
_TIME = "\nFrame from {:02d}:{:02d}:"


def sample(config: Config, video: VideoInfo, options: VideoOptions) -> list[int]:
    fps, most = options.fps or config.video.fps, options.num_frames or config.video.max_frames
    count = options.num_frames or max(round(min(fps * video.duration, most)), 1)
    first, last = 0, video.frames - 1
    # A long video loses a second at each end. The processor multiplies here, and does not divide.
    if video.duration - 2 > most * fps:
        first, last = int(video.fps), min(int(video.frames - video.fps), last)
    return sorted({int(n) for n in np.linspace(first, last, count)})


def plan(
    config: Config,
    tokenizer: Tokenizer,
    video: VideoInfo,
    frames: Sequence[int],
    options: VideoOptions,
) -> VideoPlan:
    longest = images.longest_edge(options.settings.get("size", config.video.size))
    scaled = images.fit((video.width, video.height), min(longest, images.LONGEST_EDGE), even=True)
    first, *others = (_TIME.format(*divmod(int(frame / video.fps), 60)) for frame in frames)
    [border, filler], rows = tokenizer.encode(images.BORDER + images.MARKER), config.tile_tokens

    def frame_plan(text: str) -> ImagePlan:
        # Text is tokenized between its neighbours, as it will stand in the prompt.
        opening = tokenizer.encode(f"{images.BORDER}{text}{images.BORDER}<global-img>")[1:]
        return ImagePlan(
            token_ids=[*opening, *[filler] * rows, border],
            feature_positions=range(len(opening), len(opening) + rows),
            pieces=[PiecePlan(cost=config.vision.side**2, rows=rows)],
            layout=scaled,
        )

    plans = map(frame_plan, ["", *others])
    duration = timedelta(seconds=int(video.duration))
    return VideoPlan(
        groups=[FrameGroup([frame], plan) for frame, plan in zip(frames, plans, strict=True)],
        before=_INTRODUCTION.format(in_words(len(frames)), duration) + first,
        after="\n\n",
    )


def cut(config: Config, frame: Image, scaled: images.Size) -> Pixels:
    tile, resample = config.vision.image_size, config.video.resample
    return resize_frame(resize_frame(frame, scaled, resample), (tile, tile), resample)
