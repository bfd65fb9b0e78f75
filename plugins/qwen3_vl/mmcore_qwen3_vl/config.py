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

_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3_vl": {"intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_vl_moe": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
    },
}
_COMMON_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 128000, "rope_theta": 500000.0}
_VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
    "image_mean": 0.5,
    "image_std": 0.5,
}
_PUBLISHED_AREAS = (1 << 16, 1 << 24)
_PUBLISHED_VIDEO_AREAS = (1 << 12, 3 << 23)

MODEL_TYPES = tuple(_TEXT_DEFAULTS)


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    width: int  # of one expert's MLP
    layers: frozenset[int]  # the others have a dense MLP


@dataclass(frozen=True)
class Config:
    text: TextConfig
    experts: ExpertsConfig | None
    tower: MergingTowerConfig
    images: AreaLayout
    videos: AreaVideoLayout


def read_config(checkpoint: Checkpoint) -> Config:
    config, model_type = checkpoint.config, checkpoint.config["model_type"]
    stated = {**(config.get("text_config") or {}), "sliding_window": None}
    text = TextConfig.from_transformers(stated, _COMMON_DEFAULTS | _TEXT_DEFAULTS[model_type])
    tower = MergingTowerConfig.from_checkpoint(checkpoint, _VISION_DEFAULTS, text.width)
    images = AreaLayout.from_checkpoint(
        checkpoint, tower.vision.patch_size, tower.merge, default_areas=_PUBLISHED_AREAS
    )
    has_experts = model_type == "qwen3_vl_moe"
    # With experts, transformers saves the text_config as tied even where the model is not.
    tied = config.get("tie_word_embeddings") or (text.tied_embeddings and not has_experts)
    return Config(
        text=replace(
            text,
            tied_embeddings=bool(tied),
            head_norms=True,
            rope_axes=mrope_axes(text, (24, 20, 20), interleaved=True),
            inner_feature_layers=range(len(tower.inner_layers)),
        ),
        experts=_read_experts(stated, text.layers) if has_experts else None,
        tower=tower,
        images=images,
        videos=AreaVideoLayout.from_checkpoint(
            checkpoint, images, tower.frames, default_areas=_PUBLISHED_VIDEO_AREAS
        ),
    )


def _read_experts(stated: Mapping[str, Any], layers: int) -> ExpertsConfig | None:
    # transformers 5 saves the count under the first name.
    count = stated.get("num_local_experts", stated.get("num_experts", 60))
    if not count:
        return None
    step = stated.get("decoder_sparse_step", 1)
    return ExpertsConfig(
        count=count,
        top_k=stated.get("num_experts_per_tok", 4),
        width=stated.get("moe_intermediate_size", 1408),
        layers=frozenset(range(step - 1, layers, step)) - {*(stated.get("mlp_only_layers") or ())},
    )
