"""A video is its frames, each written as its time and then as an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mmcore.plugin import FrameGroup, ImagePlan, Tokenizer, VideoInfo, VideoOptions, VideoPlan
from mmcore_gemma4 import images
from mmcore_gemma4.config import Config


def sample(config: Config, video: VideoInfo, options: VideoOptions) -> list[int]:
    fps = options.fps or config.video.fps
    wanted = options.num_frames or (video.duration * fps if fps else config.video.frames)
    count = max(int(min(wanted, video.frames)), 1)
    return [index * video.frames // count for index in range(count)]


def plan(
    config: Config,
    tokenizer: Tokenizer,
    video: VideoInfo,
    frames: Sequence[int],
    options: VideoOptions,
) -> VideoPlan:
    for_frames = replace(config, soft_tokens=config.video.soft_tokens)
    image, ids = images.plan(for_frames, video.width, video.height, options), config.token_ids
    rows, closing = len(image.feature_positions), tokenizer.decode([ids["eoi"]])
    first, *others = ("{:02d}:{:02d} ".format(*divmod(int(n / video.fps), 60)) for n in frames)

    def frame_plan(time: Sequence[int]) -> ImagePlan:
        return replace(
            image,
            token_ids=[*time, ids["boi"], *[ids["video"]] * rows, ids["eoi"]],
            feature_positions=range(len(time) + 1, len(time) + 1 + rows),
        )

    # Text is tokenized after its neighbour, as it will stand in the prompt.
    times = [[], *(tokenizer.encode(f"{closing} {text}")[1:] for text in others)]
    groups = [FrameGroup([n], frame_plan(time)) for n, time in zip(frames, times, strict=True)]
    return VideoPlan(groups=groups, before=first)
