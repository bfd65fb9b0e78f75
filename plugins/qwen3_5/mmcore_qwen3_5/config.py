from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import (
    AreaLayout,
    AreaVideoLayout,
    Checkpoint,
    MergingTowerConfig,
    StartupError,
    TextConfig,
    mrope_axes,
)

MODEL_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")

_TEXT_DEFAULTS: dict[str, Any] = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_EXPERT_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_PUBLISHED_AREAS = (1 << 16, 1 << 24)
_PUBLISHED_VIDEO_AREAS = (1 << 12, 3 << 23)
_LINEAR, _FULL = "linear_attention", "full_attention"


@dataclass(frozen=True)
class DeltaNetConfig:
    layers: frozenset[int]  # the others have gated attention
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the length of the convolution


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    width: int  # of one expert's MLP
    shared_width: int  # of the expert that every token passes through


@dataclass(frozen=True)
class Config:
    text: TextConfig
    delta_net: DeltaNetConfig
    experts: ExpertsConfig | None
    tower: MergingTowerConfig | None = None  # none of these is in a checkpoint for text alone
    images: AreaLayout | None = None
    videos: AreaVideoLayout | None = None


def read_config(checkpoint: Checkpoint) -> Config:
    config, has_experts = checkpoint.config, "_moe" in checkpoint.config["model_type"]
    defaults = _TEXT_DEFAULTS | (_EXPERT_DEFAULTS if has_experts else {})
    stated = {**defaults, **(config.get("text_config") or config), "sliding_window": None}
    text = TextConfig.from_transformers(stated, defaults)
    text = replace(
        text,
        tied_embeddings=text.tied_embeddings or bool(config.get("tie_word_embeddings")),
        head_norms=True,
        output_gate=True,
        norm_offset=1.0,
        rope_axes=mrope_axes(text, (11, 11, 10), interleaved=True),
    )
    delta_net = _read_delta_net(stated, text, checkpoint.name)
    experts = _read_experts(stated) if has_experts else None
    if not _has_tower(config):
        return Config(replace(text, rope_axes=()), delta_net, experts)
    tower = MergingTowerConfig.from_checkpoint(checkpoint, _VISION_DEFAULTS, text.width)
    images = AreaLayout.from_checkpoint(
        checkpoint, tower.vision.patch_size, tower.merge, default_areas=_PUBLISHED_AREAS
    )
    videos = AreaVideoLayout.from_checkpoint(
        checkpoint, images, tower.frames, default_areas=_PUBLISHED_VIDEO_AREAS
    )
    return Config(text, delta_net, experts, tower, images, videos)


def _has_tower(config: Mapping[str, Any]) -> bool:
    is_text = config["model_type"].endswith("_text") or config.get("language_model_only")
    return not is_text and config.get("vision_config") is not None


def _read_delta_net(stated: Mapping[str, Any], text: TextConfig, name: str) -> DeltaNetConfig:
    kinds = stated.get("layer_types") or [
        _LINEAR if (index + 1) % stated["full_attention_interval"] else _FULL
        for index in range(text.layers)
    ]
    gate = stated.get("output_gate_type") or "silu"
    needs = {
        f"each of layer_types to be {_LINEAR} or {_FULL}": set(kinds) <= {_LINEAR, _FULL},
        "output_gate_type to be swish": gate in ("silu", "swish"),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise StartupError(
            f"mmcore-qwen3-5 needs {' and '.join(unmet)} to serve {name}. Use the config that "
            f"was published with the model."
        )
    return DeltaNetConfig(
        layers=frozenset(index for index in range(text.layers) if kinds[index] == _LINEAR),
        key_heads=stated["linear_num_key_heads"],
        value_heads=stated["linear_num_value_heads"],
        key_dim=stated["linear_key_head_dim"],
        value_dim=stated["linear_value_head_dim"],
        taps=stated["linear_conv_kernel_dim"],
    )


def _read_experts(stated: Mapping[str, Any]) -> ExpertsConfig:
    return ExpertsConfig(
        count=stated["num_experts"],
        top_k=stated["num_experts_per_tok"],
        width=stated["moe_intermediate_size"],
        shared_width=stated["shared_expert_intermediate_size"],
    )
