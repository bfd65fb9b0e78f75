from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig, VisionConfig

Size = tuple[int, int]  # width, height

_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
# The tower of a config that has no vision_config at all.
_CLIP_LARGE: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


@dataclass(frozen=True)
class Config:
    text: TextConfig
    vision: VisionConfig
    feature_layer: int
    projector_activation: str
    projector_bias: bool
    marker: str
    image_id: int  # fills an image's run; the tokenizer may give the marker another id
    canvases: Sequence[Size]  # whole numbers of tiles
    resample: int
    mean: Sequence[float]
    std: Sequence[float]


def read_config(checkpoint: Checkpoint) -> Config:
    config, images = checkpoint.config, checkpoint.image_config
    text, tower = dict(config.get("text_config") or {}), config.get("vision_config") or _CLIP_LARGE
    _require("text_config.model_type", text.get("model_type"), "llama", "mistral")
    _require("vision_config.model_type", tower.get("model_type"), "clip_vision_model")
    strategy = "vision_feature_select_strategy"
    _require(strategy, config.get(strategy), "default")
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    decoder, vision = TextConfig.from_transformers(text), VisionConfig.from_transformers(tower)
    mean, std = checkpoint.normalisation(_CLIP_MEAN, _CLIP_STD)
    return Config(
        text=decoder,
        vision=vision,
        feature_layer=_feature_layer(config.get("vision_feature_layer", -2)),
        projector_activation=config.get("projector_hidden_act", "gelu"),
        projector_bias=config.get("multimodal_projector_bias", True),
        marker=checkpoint.read_json("processor_config.json").get("image_token") or "<image>",
        image_id=_image_id(config, decoder.vocab_size),
        canvases=_canvases(config, images, vision.image_size),
        resample=images.get("resample", 3),
        mean=mean,
        std=std,
    )


def _require(key: str, value: str | None, *supported: str) -> None:
    if value is not None and value not in supported:
        raise StartupError(
            f"The config's {key} is {value!r}, which mmcore-llava-next does not support. "
            f"Use a checkpoint with {' or '.join(map(repr, supported))}."
        )


def _feature_layer(stated: int | list[int]) -> int:
    layers = stated if isinstance(stated, list) else [stated]
    if len(layers) != 1:
        raise StartupError(
            f"The config's vision_feature_layer is {stated}, but mmcore-llava-next cannot join "
            f"the features of several layers. Use a checkpoint that takes one."
        )
    return layers[0]


def _image_id(config: Mapping[str, Any], vocab_size: int) -> int:
    image_id: int = config.get("image_token_id", config.get("image_token_index", 32000))
    if not 0 <= image_id < vocab_size:
        raise StartupError(
            f"The config's image_token_index is {image_id}, outside the vocabulary of "
            f"{vocab_size}. Set it to the id of the image token."
        )
    return image_id


def _canvases(config: Mapping[str, Any], images: Mapping[str, Any], tile: int) -> list[Size]:
    for key in ("size", "crop_size"):
        stated = images.get(key) or tile
        edges = stated.values() if isinstance(stated, Mapping) else [stated]
        if any(edge not in (tile, None) for edge in edges):
            raise StartupError(
                f"The image processor's {key} is {stated}, but the vision tower takes tiles of "
                f"{tile} pixels. Use the preprocessor_config.json published with the model."
            )
    models, processors = (source.get("image_grid_pinpoints") for source in (config, images))
    if models and processors and sorted(models) != sorted(processors):
        raise StartupError(
            f"image_grid_pinpoints is {models} in the config but {processors} for the image "
            f"processor. Set both to the grids that the model was trained with."
        )
    pinpoints = processors or models or _PINPOINTS
    if any(edge < tile or edge % tile for pinpoint in pinpoints for edge in pinpoint):
        raise StartupError(
            f"image_grid_pinpoints {pinpoints} cannot be cut into whole tiles. "
            f"Make every edge a multiple of {tile}."
        )
    return [(width, height) for height, width in pinpoints]
