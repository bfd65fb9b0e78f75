from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig, VisionConfig

_TEXT_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "rope_theta": 500000.0,
}
_VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}
_PUBLISHED_AREAS = (1 << 16, 1 << 24)
_LARGEST_AREA = 1 << 26


@dataclass(frozen=True)
class Config:
    text: TextConfig
    vision: VisionConfig  # its image_size is that of the table of learned positions
    vision_theta: float
    merge: int  # this many patches along each edge become one token
    frames: int  # an image is embedded as this many equal frames of video
    taps: Sequence[int]  # the tower's layers whose outputs are added to the decoder's first layers
    min_pixels: int
    max_pixels: int
    resample: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def cell(self) -> int:
        """Pixels along the edge of one token."""
        return self.vision.patch_size * self.merge


def read_config(checkpoint: Checkpoint) -> Config:
    config, images = checkpoint.config, checkpoint.image_config
    tower = {**_VISION_DEFAULTS, **(config.get("vision_config") or {})}
    taps, patch = list(tower["deepstack_visual_indexes"]), tower["patch_size"]
    text = _read_text(config, len(taps))
    merge, side = tower["spatial_merge_size"], math.isqrt(tower["num_position_embeddings"])
    areas = read_areas(images, *_PUBLISHED_AREAS)
    needs = {
        "one patch_size": type(patch) is type(tower["temporal_patch_size"]) is int,
        "in_channels to be 3": tower.get("in_channels", 3) == 3,
        "a square num_position_embeddings": side**2 == tower["num_position_embeddings"],
        "vision heads a multiple of 4 wide": tower["hidden_size"] % (4 * tower["num_heads"]) == 0,
        f"distinct deepstack_visual_indexes below {tower['depth']}": (
            len(set(taps) & set(range(tower["depth"]))) == len(taps)
        ),
        f"the image processor's patch_size to be {patch}": images.get("patch_size", patch) == patch,
        f"the image processor's merge_size to be {merge}": images.get("merge_size", merge) == merge,
        "the image processor's size to be whole numbers of pixels": areas is not None,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise StartupError(
            f"mmcore-qwen3-vl needs {' and '.join(unmet)} to serve {checkpoint.name}. Use the "
            f"config files that were published with the model."
        )
    assert areas
    mean, std = checkpoint.normalisation(0.5, 0.5)
    return Config(
        text=text,
        vision=VisionConfig(
            width=tower["hidden_size"],
            mlp_width=tower["intermediate_size"],
            layers=tower["depth"],
            heads=tower["num_heads"],
            image_size=side * patch,
            patch_size=patch,
            activation=tower["hidden_act"],
            norm_epsilon=1e-6,
        ),
        vision_theta=(tower.get("rope_parameters") or {}).get("rope_theta", 1e4),
        merge=merge,
        frames=tower["temporal_patch_size"],
        taps=taps,
        min_pixels=areas[0],
        max_pixels=areas[1],
        resample=images.get("resample", 3),
        mean=mean,
        std=std,
    )


def read_areas(settings: Mapping[str, Any], least: int, most: int) -> tuple[int, int] | None:
    """The least and most pixels, as transformers' processor takes them; None if malformed."""
    size = {} if settings.get("size") is None else settings["size"]
    if not isinstance(size, Mapping):
        return None

    def area(name: str, edge: str, default: int) -> Any:
        stated = (settings.get(name), size.get(edge), size.get(name), default)
        return next(value for value in stated if value is not None)

    areas = area("min_pixels", "shortest_edge", least), area("max_pixels", "longest_edge", most)
    return areas if all(type(one) is int and 0 < one <= _LARGEST_AREA for one in areas) else None


def _read_text(config: Mapping[str, Any], taps: int) -> TextConfig:
    stated = {**_TEXT_DEFAULTS, **(config.get("text_config") or {}), "sliding_window": None}
    if config.get("tie_word_embeddings"):
        stated["tie_word_embeddings"] = True
    text = TextConfig.from_transformers(stated)
    # Time, row and column take turns, until the row's and the column's sections are used up.
    sections = text.rope_scaling.get("mrope_section", (24, 20, 20))
    axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(text.head_dim // 2)]
    return replace(text, head_norms=True, rope_axes=axes, inner_feature_layers=range(taps))
