from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from mmcore.plugin import (
    Checkpoint,
    Claim,
    Graphs,
    ImageOptions,
    ImagePlan,
    Pixels,
    Tokenizer,
    VideoInfo,
    VideoOptions,
    VideoPlan,
    hookimpl,
)
from mmcore_smolvlm import images, videos
from mmcore_smolvlm.config import IMAGE_DEFAULTS, Config, read_config
from mmcore_smolvlm.tokenizer import VideoTokenizer

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 5
_CLASS_NAMES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    name = _CLASS_NAMES.get(str(checkpoint.config.get("model_type")))
    if name is None:
        return None
    config = read_config(checkpoint)
    return Claim(
        family="smolvlm",
        config=config,
        decoder=config.text,
        image_marker=images.MARKER,
        image_settings=tuple(IMAGE_DEFAULTS),
        video_marker=videos.MARKER if config.takes_videos else None,
        video_settings=("size",),
        reference=f"{name}ForConditionalGeneration",
    )


@hookimpl
def mmcore_load_tokenizer(config: Config, checkpoint: Checkpoint) -> Tokenizer | None:
    return VideoTokenizer(checkpoint, images.MARKER, videos.MARKER) if config.takes_videos else None


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_smolvlm.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(
    config: Config, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    return images.plan(config, tokenizer, (width, height), options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return images.cut(config, image, plan.layout)


@hookimpl
def mmcore_sample_frames(config: Config, video: VideoInfo, options: VideoOptions) -> list[int]:
    return videos.sample(config, video, options)


@hookimpl
def mmcore_plan_video(
    config: Config,
    tokenizer: Tokenizer,
    video: VideoInfo,
    frames: Sequence[int],
    options: VideoOptions,
) -> VideoPlan:
    return videos.plan(config, tokenizer, video, frames, options)


@hookimpl
def mmcore_cut_frames(config: Config, frames: Sequence[Image], plan: ImagePlan) -> list[Pixels]:
    return [videos.cut(config, frame, plan.layout) for frame in frames]


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    return [images.costliest(config, options)]


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    size = config.vision.image_size
    return Graphs(decode=True, encoder_pieces=[np.zeros((size, size, 3), np.uint8)])
