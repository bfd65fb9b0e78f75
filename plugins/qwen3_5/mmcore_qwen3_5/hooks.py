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
from mmcore_qwen3_5.config import MODEL_TYPES, Config, read_config

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 5
_MARKER = "<|image_pad|>"
_VIDEO_MARKS = ("<|vision_start|>", "<|video_pad|>", "<|vision_end|>")


@hookimpl
def mmcore_families() -> Sequence[str]:
    return "qwen3_5", "qwen3_5_moe"


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    if checkpoint.config.get("model_type") not in MODEL_TYPES:
        return None
    config = read_config(checkpoint)
    kind = "Moe" if config.experts else ""
    task = "ConditionalGeneration" if config.tower else "CausalLM"
    return Claim(
        family="qwen3_5_moe" if config.experts else "qwen3_5",
        config=config,
        decoder=config.text,
        image_marker=_MARKER if config.images else None,
        image_settings=config.images.SETTINGS if config.images else (),
        video_marker="".join(_VIDEO_MARKS) if config.videos else None,
        video_settings=config.videos.SETTINGS if config.videos else (),
        # The config names only the second, which does not end a turn.
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        reference=f"Qwen3_5{kind}For{task}",
    )


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_qwen3_5.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(
    config: Config, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    assert config.images
    return config.images.plan(tokenizer.encode(_MARKER)[0], width, height, options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    assert config.images
    return config.images.cut(image, plan)


@hookimpl
def mmcore_sample_frames(config: Config, video: VideoInfo, options: VideoOptions) -> list[int]:
    assert config.videos
    return config.videos.sample(video, options)


@hookimpl
def mmcore_plan_video(
    config: Config,
    tokenizer: Tokenizer,
    video: VideoInfo,
    frames: Sequence[int],
    options: VideoOptions,
) -> VideoPlan:
    assert config.videos
    return config.videos.plan(tokenizer, _VIDEO_MARKS, video, frames, options)


@hookimpl
def mmcore_cut_frames(config: Config, frames: Sequence[Image], plan: ImagePlan) -> list[Pixels]:
    assert config.videos
    return config.videos.cut(frames, plan)


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    assert config.images
    return config.images.dummy_images(options)


@hookimpl
def mmcore_graphs() -> Graphs:
    return Graphs(decode=True)


@hookimpl
def mmcore_tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    start, end = map(tokenizer.token_id, ("<tool_call>", "</tool_call>"))
    if start is None or end is None:
        return None
    return ToolFormat(marker_id=start, end_marker_id=end, style="xml")


@hookimpl
def mmcore_thinking_format(tokenizer: Tokenizer) -> ThinkingFormat | None:
    """The published templates begin a thought, or write an empty one if thinking is off."""
    start, end = map(tokenizer.token_id, ("<think>", "</think>"))
    if start is None or end is None:
        return None
    return ThinkingFormat(start_id=start, end_id=end, separator="\n\n")
