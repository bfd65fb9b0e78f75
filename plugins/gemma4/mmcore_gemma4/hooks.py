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
    ThinkingFormat,
    Tokenizer,
    ToolFormat,
    VideoInfo,
    VideoOptions,
    VideoPlan,
    hookimpl,
    resize_frame,
)
from mmcore_gemma4 import images, videos
from mmcore_gemma4.config import Config, read_config

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 5
# By model type. transformers' 12B masks images otherwise than the model was trained to.
_REFERENCES = {
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified": "golden.json",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
}


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    if not (reference := _REFERENCES.get(str(checkpoint.config.get("model_type")))):
        return None
    config = read_config(checkpoint)
    return Claim(
        family="gemma4",
        config=config,
        decoder=config.text,
        image_marker="<|image|>" if config.vision else None,
        image_settings=("max_soft_tokens",),
        video_marker="<|video|>" if config.vision else None,
        video_settings=("max_soft_tokens",),
        stop_tokens=("<turn|>", "<|tool_response>"),
        reference=reference,
    )


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore.layers import Model
    from mmcore_gemma4.decoder import Gemma4Decoder
    from mmcore_gemma4.vision import PixelEmbedder, Tower

    body = weights.at("model", "")
    for unused in ("audio_tower", "embed_audio"):
        body.skip(unused)
    decoder = Gemma4Decoder(body.at("language_model", ""), weights.at("lm_head"), config)
    encoder = PixelEmbedder if config.unified else Tower
    return Model(decoder, encoder(body, config) if config.vision else None, reentrant_encoder=True)


@hookimpl
def mmcore_plan_image(config: Config, width: int, height: int, options: ImageOptions) -> ImagePlan:
    return images.plan(config, width, height, options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return [np.asarray(image.resize(plan.layout, config.resample))]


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
    return [resize_frame(frame, plan.layout, config.video.resample) for frame in frames]


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    return [images.costliest(config, options)]


@hookimpl
def mmcore_graphs() -> Graphs:
    return Graphs(decode=True)


@hookimpl
def mmcore_tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    start, end, quote = map(tokenizer.token_id, ("<|tool_call>", "<tool_call|>", '<|"|>'))
    if start is None or end is None or quote is None:
        return None
    return ToolFormat(
        marker_id=start, end_marker_id=end, style="bare", inner_id=quote, name_prefix="call:"
    )


@hookimpl
def mmcore_thinking_format(tokenizer: Tokenizer) -> ThinkingFormat | None:
    start, end = map(tokenizer.token_id, ("<|channel>", "<channel|>"))
    if start is None or end is None:
        return None
    return ThinkingFormat(start_id=start, end_id=end, label="thought\n")
