from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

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
)
from mmcore_qwen2_vl import videos
from mmcore_qwen2_vl.config import MODEL_TYPES, Config, read_config
from mmcore_qwen2_vl.tokenizer import ToolTokenizer

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 5
_MARKER = "<|image_pad|>"
_CLASSES = {
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
}


@hookimpl
def mmcore_families() -> Sequence[str]:
    return MODEL_TYPES


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    model_type = checkpoint.config.get("model_type")
    if model_type not in MODEL_TYPES:
        return None
    config = read_config(checkpoint)
    return Claim(
        family=model_type,
        config=config,
        decoder=config.text,
        image_marker=_MARKER,
        image_settings=config.images.SETTINGS,
        video_marker=videos.MARKER,
        video_settings=config.videos.SETTINGS,
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        reference=_CLASSES[model_type],
    )


@hookimpl
def mmcore_load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return ToolTokenizer(checkpoint, _MARKER, videos.MARKER)


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_qwen2_vl.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(
    config: Config, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    return config.images.plan(tokenizer.encode(_MARKER)[0], width, height, options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return config.images.cut(image, plan)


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
    return config.videos.cut(frames, plan)


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    return config.images.dummy_images(options)


@hookimpl
def mmcore_graphs() -> Graphs:
    return Graphs(decode=True)


@hookimpl
def mmcore_tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    """Qwen2.5-VL has the tokens, and Qwen2-VL does not."""
    start, end = map(tokenizer.token_id, ("<tool_call>", "</tool_call>"))
    return None if start is None or end is None else ToolFormat(marker_id=start, end_marker_id=end)


@hookimpl
def mmcore_thinking_format(tokenizer: Tokenizer) -> ThinkingFormat | None:
    """Only fine-tunes that think have the tokens."""
    start, end = map(tokenizer.token_id, ("<think>", "</think>"))
    if start is None or end is None:
        return None
    return ThinkingFormat(start_id=start, end_id=end, separator="\n\n")
