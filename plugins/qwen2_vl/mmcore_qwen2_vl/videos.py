"""A video is one run of tokens. Only the time axis of their positions tells its groups apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmcore.plugin import FrameGroup, Tokenizer, VideoInfo, VideoOptions, VideoPlan
from mmcore_qwen2_vl.config import Config

MARKER = "<|video_pad|>"
# transformers takes every frame unless it is told a rate, which only a short, small clip affords.
_EVERY_FRAME_TOKENS = 8192


def sample(config: Config, video: VideoInfo, options: VideoOptions) -> list[int]:
    if _takes_every_frame(config, video, options):
        return [*range(video.frames)]
    group, count = config.videos.group, config.videos.count(video, options)
    groups = round(count / group) if options.num_frames else count // group
    count = min(max(groups * group, 1), video.frames)
    return [int(n) for n in (np.arange(count) * (video.frames / count)).astype(np.float32)]


def _takes_every_frame(config: Config, video: VideoInfo, options: VideoOptions) -> bool:
    videos, settings = config.videos, options.settings
    if options.fps or options.num_frames or videos.stated.get("do_sample_frames"):
        return False
    at_full_size = videos.group_plan(0, video, video.frames, VideoOptions(settings=settings))
    tokens = len(at_full_size.token_ids) * video.frames / videos.group
    return tokens <= _EVERY_FRAME_TOKENS and not settings.get("max_frames")


def plan(
    config: Config,
    tokenizer: Tokenizer,
    video: VideoInfo,
    frames: Sequence[int],
    options: VideoOptions,
) -> VideoPlan:
    image = config.videos.group_plan(tokenizer.encode(MARKER)[0], video, len(frames), options)
    groups, step = config.videos.groups(frames), np.float32(1)
    if config.tokens_per_second is not None:  # in float32, as the model works it out
        seconds = config.videos.group / (len(frames) / (video.frames - video.first) * video.fps)
        step = np.float32(config.tokens_per_second) * np.float32(seconds)
    times = [int(time) for time in np.arange(len(groups), dtype=np.float32) * step]
    plans = [
        replace(
            image,
            rope_offsets=[[time] * len(image.token_ids), *image.rope_offsets[1:]],
            rope_length=0,  # every group counts from the video's start
            layout=(*image.layout, time),
        )
        for time in times
    ]
    plans[-1] = replace(plans[-1], rope_length=None)
    return VideoPlan(groups=[*map(FrameGroup, groups, plans)])
