from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig, VisionConfig

MOST_CROPS = 256

_TEXT_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
# The config does not describe the tower, which is CLIP ViT-L/14.
_TOWER = {"num_hidden_layers": 24, "num_attention_heads": 16, "image_size": 336, "patch_size": 14}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Config:
    text: TextConfig
    vision: VisionConfig
    feature_layer: int
    overview_first: bool
    num_crops: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def side(self) -> int:
        """Tokens along one edge of a crop. Each is 2 x 2 patches."""
        return self.vision.side // 2


def is_crop_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MOST_CROPS


def read_config(checkpoint: Checkpoint) -> Config:
    images = checkpoint.image_config
    tower = checkpoint.config.get("img_processor") or {}
    embedding = checkpoint.config.get("embd_layer")
    embedding = embedding if isinstance(embedding, Mapping) else {}
    order = embedding.get("hd_transform_order", "glb_sub")
    width = tower.get("image_dim_out", 1024)
    config = Config(
        text=_read_text(checkpoint.config),
        vision=VisionConfig.from_transformers(
            {**_TOWER, "hidden_size": width, "intermediate_size": 4 * width, **tower}
        ),
        feature_layer=tower.get("layer_idx", -2),
        overview_first=order == "glb_sub",
        num_crops=images.get("num_crops", 1),
        mean=images.get("image_mean") or _CLIP_MEAN,
        std=images.get("image_std") or _CLIP_STD,
    )
    _require(tower, name="clip_vision_model", type_feature="patch", num_img_tokens=config.side**2)
    _require(embedding, embedding_cls="image", projection_cls="mlp")
    _require(embedding, use_hd_transform=True, with_learnable_separator=True)
    if order != "glb_sub":
        _require(embedding, hd_transform_order="sub_glb")
    if not is_crop_count(config.num_crops):
        raise StartupError(
            f"num_crops is {config.num_crops!r} in the image processor's config. Set it to a "
            f"whole number from 1 to {MOST_CROPS}."
        )
    return config


def _read_text(config: Mapping[str, Any]) -> TextConfig:
    text = TextConfig.from_transformers({**_TEXT_DEFAULTS, **config})
    rope = text.rope_scaling
    _require({**config, **rope}, partial_rotary_factor=1)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind != "default" or text.regime_lengths:
        if kind != "su":  # its older name
            _require({"rope_type": kind}, rope_type="longrope")
        for key in ("short_factor", "long_factor"):
            if len(rope.get(key) or ()) != text.head_dim // 2:
                raise StartupError(
                    f"The rope's {key} must have {text.head_dim // 2} entries, half a head's "
                    f"width. Check that the config belongs to these weights."
                )
    return replace(text, fused_projections=True)


def _require(section: Mapping[str, Any], **supported: Any) -> None:
    for key, value in supported.items():
        if section.get(key, value) != value:
            raise StartupError(
                f"The config sets {key} to {section[key]!r}, but mmcore-phi3v implements only "
                f"{value!r}. Use a checkpoint that is built like the published ones."
            )
