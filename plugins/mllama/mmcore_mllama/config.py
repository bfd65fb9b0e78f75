from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig, VisionConfig

Grid = tuple[int, int]  # rows and columns of tiles

_TEXT_DEFAULTS = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "cross_attention_layers": range(3, 40, 5),
}
_VISION_DEFAULTS = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_global_layers": 8,
    "attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "hidden_act": "gelu",
    "norm_eps": 1e-5,
    "max_num_tiles": 4,
    "intermediate_layers_indices": (3, 7, 15, 23, 30),
}


@dataclass(frozen=True)
class Config:
    text: TextConfig
    cross_layers: frozenset[int]
    vision: VisionConfig
    global_layers: int
    taps: Sequence[int]  # the encoder layers whose inputs join the final features
    tiles: int  # the encoder always runs this many
    grids: Sequence[Grid]  # grid number i has row i + 1 of each tile embedding
    embedding_rows: int
    resample: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def tile_rows(self) -> int:
        """A tile's patches and its class token."""
        return self.vision.side**2 + 1

    @property
    def filler_rows(self) -> int:
        """The zero rows that bring a tile up to a multiple of 8."""
        return -self.tile_rows % 8


def read_config(checkpoint: Checkpoint) -> Config:
    text = _stated(checkpoint.config.get("text_config"), _TEXT_DEFAULTS)
    vision = _stated(checkpoint.config.get("vision_config"), _VISION_DEFAULTS)
    images = _stated(checkpoint.image_config, {})
    decoder = replace(TextConfig.from_transformers(text), extra_embeddings=8)
    cross_layers = frozenset(text["cross_attention_layers"]) & frozenset(range(decoder.layers))
    tiles, side, depth = vision["max_num_tiles"], vision["image_size"], vision["num_hidden_layers"]
    grids = [(r, c) for r in range(1, tiles + 1) for c in range(1, tiles // r + 1)]
    listed, taps = (
        vision.get("supported_aspect_ratios", grids),
        vision["intermediate_layers_indices"],
    )
    size = {"height": side, "width": side}
    for met, need in (
        (cross_layers, f"cross_attention_layers to name some of its {decoder.layers} layers"),
        (type(side) is type(vision["patch_size"]) is int, "one image_size and one patch_size"),
        (vision.get("num_channels", 3) == 3, "num_channels to be 3"),
        (
            all(-depth - 1 <= tap <= depth for tap in taps),
            f"intermediate_layers_indices <= {depth}",
        ),
        (len(listed) >= len(grids), f"supported_aspect_ratios to list {len(grids)} grids"),
        (images.get("size", size) == size, f"the image processor's size to be {size}"),
        (images.get("max_image_tiles", tiles) == tiles, f"max_image_tiles to be {tiles}"),
        (images.get("do_resize", True) and images.get("do_pad", True), "do_resize and do_pad"),
    ):
        if not met:
            raise StartupError(
                f"{checkpoint.name} cannot be served: this model needs {need}. Use the "
                f"config.json and preprocessor_config.json that were published with it."
            )
    vision = {"num_attention_heads": vision["attention_heads"], **vision}
    tower = VisionConfig.from_transformers({**vision, "layer_norm_eps": vision["norm_eps"]})
    mean, std = checkpoint.normalisation(0.5, 0.5)
    return Config(
        text=decoder,
        cross_layers=cross_layers,
        vision=replace(tower, attention_bias=False),
        global_layers=vision["num_global_layers"],
        taps=[tap % (depth + 1) for tap in taps],
        tiles=tiles,
        grids=grids,
        embedding_rows=len(listed) + 1,
        resample=images.get("resample", 2),
        mean=mean,
        std=std,
    )


def _stated(config: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {**defaults, **{key: v for key, v in (config or {}).items() if v is not None}}
