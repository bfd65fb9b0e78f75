from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig, VisionConfig

_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
IMAGE_DEFAULTS = {"size": {"longest_edge": 1456}, "do_resize": True, "do_image_splitting": True}


@dataclass(frozen=True)
class VideoConfig:
    fps: float
    max_frames: int
    size: Mapping[str, Any]
    resample: int


@dataclass(frozen=True)
class Config:
    text: TextConfig
    vision: VisionConfig
    shuffle: int  # this many patches along each edge become one token
    settings: Mapping[str, Any]  # the keys of IMAGE_DEFAULTS
    resample: int
    mean: Sequence[float]
    std: Sequence[float]
    takes_videos: bool
    video: VideoConfig

    @property
    def tile_tokens(self) -> int:
        return (self.vision.side // self.shuffle) ** 2


def read_config(checkpoint: Checkpoint) -> Config:
    config, images = checkpoint.config, checkpoint.image_config
    text = dict(config["text_config"])
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    vision = VisionConfig.from_transformers({**_VISION_DEFAULTS, **config["vision_config"]})
    tile = images.get("max_image_size", {}).get("longest_edge", vision.image_size)
    if tile != vision.image_size:
        raise StartupError(
            f"The image processor cuts tiles of {tile} pixels, but the vision tower takes "
            f"{vision.image_size}. Use the preprocessor_config.json published with the model."
        )
    mean, std = checkpoint.normalisation(0.5, 0.5)
    return Config(
        text=TextConfig.from_transformers(text),
        vision=vision,
        shuffle=config.get("scale_factor", 2),
        settings={key: images.get(key, default) for key, default in IMAGE_DEFAULTS.items()},
        resample=images.get("resample", 1),
        mean=mean,
        std=std,
        takes_videos=config["model_type"] == "smolvlm",
        video=_read_video(checkpoint.video_config),
    )


def _read_video(stated: Mapping[str, Any]) -> VideoConfig:
    """As in transformers, the images' size goes before video_sampling's own."""
    sampling = stated.get("video_sampling") or {}
    return VideoConfig(
        fps=sampling.get("fps") or stated.get("fps") or 1,
        max_frames=sampling.get("max_frames") or stated.get("num_frames") or 64,
        size=stated.get("size") or sampling.get("video_size") or {"longest_edge": 1456},
        resample=stated.get("resample", 1),
    )
