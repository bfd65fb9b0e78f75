from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import (
    AreaLayout,
    AreaVideoLayout,
    Checkpoint,
    MergingTowerConfig,
    TextConfig,
    mrope_axes,
)

MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl")

_TEXT_DEFAULTS: dict[str, Any] = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
    "sliding_window": 4096,
    "max_window_layers": 80,
}
_VISION_DEFAULTS: dict[str, Any] = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "hidden_act": "quick_gelu",
    "num_heads": 16,
    "patch_size": 14,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_WINDOWED = {"hidden_act": "silu", "window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31)}
_PROCESSOR_AREAS = (56 * 56, 28 * 28 * 1280)
_PROCESSOR_VIDEO_AREAS = (28 * 28 * 128, 28 * 28 * 768)
_DEFAULT_TOKENS = 2700  # a 1920 x 1080 screen is 2,691


@dataclass(frozen=True)
class Config:
    text: TextConfig
    tower: MergingTowerConfig
    images: AreaLayout
    videos: AreaVideoLayout
    tokens_per_second: float | None  # of the time axis. Qwen2-VL's counts groups of frames


def read_config(checkpoint: Checkpoint) -> Config:
    text = _read_text(checkpoint.config)
    tower = _read_tower(checkpoint, text.width)
    images = AreaLayout.from_checkpoint(
        checkpoint,
        tower.vision.patch_size,
        tower.merge,
        default_areas=_PROCESSOR_AREAS,
        default_tokens=_DEFAULT_TOKENS,
    )
    videos = AreaVideoLayout.from_checkpoint(
        checkpoint, images, tower.frames, default_areas=_PROCESSOR_VIDEO_AREAS, shares_areas=False
    )
    rate = (checkpoint.config.get("vision_config") or {}).get("tokens_per_second", 4)
    is_timed = checkpoint.config["model_type"] == "qwen2_5_vl"
    return Config(text, tower, images, videos, rate if is_timed else None)


def _read_text(config: Mapping[str, Any]) -> TextConfig:
    """The published configs are flat. Later versions of transformers save a text_config."""
    stated = {**_TEXT_DEFAULTS, **(config.get("text_config") or config), "head_dim": None}
    if not stated.get("use_sliding_window"):
        stated["sliding_window"] = None
    elif not stated.get("layer_types"):
        stated["layer_types"] = [
            "full_attention" if index < (stated["max_window_layers"] or 0) else "sliding_attention"
            for index in range(stated["num_hidden_layers"])
        ]
    text = TextConfig.from_transformers(stated, _TEXT_DEFAULTS)
    return replace(
        text,
        tied_embeddings=text.tied_embeddings or bool(config.get("tie_word_embeddings")),
        attention_bias=False,  # some fine-tunes state it, and mean the next
        qkv_bias=True,
        rope_axes=mrope_axes(text, (16, 24, 24), interleaved=False),
    )


def _read_tower(checkpoint: Checkpoint, output_width: int) -> MergingTowerConfig:
    if checkpoint.config["model_type"] == "qwen2_5_vl":
        return MergingTowerConfig.from_checkpoint(
            checkpoint, _VISION_DEFAULTS | _WINDOWED, output_width, gated=True, patch_bias=False
        )
    # Qwen2-VL's hidden_size is the width of the tower's output.
    stated = checkpoint.config.get("vision_config") or {}
    width = stated.get("embed_dim", 1280)
    widths = {"hidden_size": width, "intermediate_size": int(width * stated.get("mlp_ratio", 4))}
    return MergingTowerConfig.from_checkpoint(
        checkpoint, _VISION_DEFAULTS, output_width, config=stated | widths, patch_bias=False
    )
