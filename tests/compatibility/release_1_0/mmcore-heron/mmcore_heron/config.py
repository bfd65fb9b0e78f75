"""What the plugin needs to know from a checkpoint's JSON files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mmcore.plugin import Checkpoint, TextConfig, VisionConfig

MODEL_TYPE = "mmcore_heron"  # as in config.json
MARKER = "<image>"


@dataclass(frozen=True)
class Config:
    text: TextConfig
    vision: VisionConfig
    image_token_id: int
    max_tiles_per_edge: int
    mean: Sequence[float]
    std: Sequence[float]


def read_config(checkpoint: Checkpoint) -> Config:
    config, images = checkpoint.config, checkpoint.image_config
    return Config(
        text=TextConfig.from_transformers(config["text_config"]),
        vision=VisionConfig.from_transformers(config["vision_config"]),
        image_token_id=config["image_token_id"],
        max_tiles_per_edge=images["max_tiles_per_edge"],
        mean=images["image_mean"],
        std=images["image_std"],
    )
