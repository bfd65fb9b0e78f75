"""The shape of a vision transformer, read from a config in transformers' format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    image_size: int
    patch_size: int
    activation: str
    norm_epsilon: float

    @classmethod
    def from_transformers(cls, config: Mapping[str, Any]) -> VisionConfig:
        """Towers differ in their defaults, so the caller fills in whatever a config may omit."""
        return cls(
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            image_size=config["image_size"],
            patch_size=config["patch_size"],
            activation=config["hidden_act"],
            norm_epsilon=config["layer_norm_eps"],
        )

    @property
    def side(self) -> int:
        """Patches along one edge of a tile."""
        return self.image_size // self.patch_size
