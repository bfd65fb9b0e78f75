"""Reads Mistral's params.json or transformers' config.json into one description."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig, VisionConfig

NATIVE_WEIGHTS = "consolidated.safetensors"
MARKERS = {
    "image_token": "[IMG]",
    "image_break_token": "[IMG_BREAK]",
    "image_end_token": "[IMG_END]",
}

_CONTEXT = 128_000
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_VISION_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",  # transformers' default, although the published tower has SiLU
}


@dataclass(frozen=True, kw_only=True)
class Config:
    native: bool  # Mistral's own format
    text: TextConfig
    vision: VisionConfig
    vision_theta: float
    feature_layers: int  # how many of the tower's layers run
    projector_bias: bool
    projector_activation: str = "gelu"
    bounds: tuple[int, int]  # the width and height that images shrink to fit
    markers: Sequence[str] = tuple(MARKERS.values())
    resample: int = 3
    mean: Sequence[float] = _MEAN
    std: Sequence[float] = _STD


def read_config(checkpoint: Checkpoint) -> Config | None:
    config = checkpoint.config
    tower = (config.get("vision_config") or {}).get("model_type")
    converted = (config.get("model_type"), tower) == ("llava", "pixtral")
    only_native_weights = _has(checkpoint, NATIVE_WEIGHTS) and not (
        _has(checkpoint, "model.safetensors") or _has(checkpoint, "pytorch_model.bin")
    )
    if not converted or checkpoint.load_format == "mistral" or only_native_weights:
        params = checkpoint.read_json("params.json")
        if params.get("vision_encoder"):
            return _native(checkpoint, params)
    return _converted(checkpoint) if converted else None


def read_bounds(size: Any) -> tuple[int, int] | None:
    """From a `size` as transformers' image processor takes it; None if it is malformed."""
    if not isinstance(size, Mapping):
        return None
    width, height = (size.get("longest_edge") or size.get(edge) for edge in ("width", "height"))
    if type(width) is int and type(height) is int and min(width, height) > 0:
        return width, height
    return None


def _has(checkpoint: Checkpoint, weights: str) -> bool:
    return checkpoint.has(weights) or checkpoint.has(f"{weights}.index.json")


def _require(file: str, stated: Mapping[str, Any], **supported: Any) -> None:
    for key, value in supported.items():
        if stated.get(key) not in (None, value):
            raise StartupError(
                f"{file} has {key} = {stated[key]!r:.80}, which mmcore-pixtral does not implement. "
                f"Use a Pixtral checkpoint with the files that were published with it."
            )


def _vision(file: str, stated: Mapping[str, Any]) -> VisionConfig:
    _require(file, stated, num_channels=3, spatial_merge_size=1)
    vision = VisionConfig.from_transformers({**_VISION_DEFAULTS, **stated})
    if vision.width % (4 * vision.heads) or not isinstance(vision.patch_size, int):
        raise StartupError(
            f"The vision tower in {file} needs square patches, and heads whose width is a multiple "
            f"of 4. Check that the config belongs to these weights."
        )
    return replace(vision, gated=True, attention_bias=False, norm_epsilon=1e-5)


def _native(checkpoint: Checkpoint, params: Mapping[str, Any]) -> Config:
    file, tower, tekken = (
        "params.json",
        params["vision_encoder"],
        checkpoint.read_json("tekken.json"),
    )
    images = tekken.get("multimodal") or tekken.get("image") or {}
    absent = ("moe", "lora", "yarn", "llama_4_scaling", "quantization", "quantization_config")
    _require(file, params, **dict.fromkeys(absent))
    _require(file, tower, add_pre_mm_projector_layer_norm=False, mm_projector_id="")
    if isinstance(params.get("sliding_window"), list):
        _require(file, params, sliding_window=None)
    for key in ("dim", "hidden_dim", "n_layers", "n_heads", "vocab_size"):
        if key not in params:
            raise StartupError(f"{file} lacks {key}. Use the one published with the model.")
    vision = replace(_vision(file, tower), activation="silu", interleaved_rope=True)
    _require("tekken.json", images, image_patch_size=vision.patch_size, spatial_merge_size=1)
    edge = images.get("max_image_size") or tower.get("max_image_size") or vision.image_size
    text = TextConfig(
        vocab_size=params["vocab_size"],
        width=params["dim"],
        mlp_width=params["hidden_dim"],
        layers=params["n_layers"],
        heads=params["n_heads"],
        kv_heads=params.get("n_kv_heads") or params["n_heads"],
        head_dim=params.get("head_dim") or params["dim"] // params["n_heads"],
        max_length=params.get("max_position_embeddings") or params.get("max_seq_len") or _CONTEXT,
        norm_epsilon=params.get("norm_eps", 1e-5),
        rope_theta=params.get("rope_theta") or 1e6,
        sliding_window=params.get("sliding_window"),
        tied_embeddings=bool(params.get("tied_embeddings")),
        interleaved_rope=True,
    )
    return Config(
        native=True,
        text=text,
        vision=vision,
        vision_theta=tower.get("rope_theta", 1e4),
        feature_layers=vision.layers,
        projector_bias=tower.get("adapter_bias", True),
        bounds=(edge, edge),
    )


def _converted(checkpoint: Checkpoint) -> Config:
    file, images = "config.json", checkpoint.image_config
    config = {"vision_feature_select_strategy": "default", **checkpoint.config}
    processor, tower = checkpoint.read_json("processor_config.json"), config["vision_config"]
    text = {"max_position_embeddings": _CONTEXT, **(config.get("text_config") or {})}
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    if text.get("model_type", "llama") == "llama":
        text["sliding_window"] = None
    else:
        _require(file, text, model_type="mistral")
    vision, rope = _vision(file, tower), tower.get("rope_parameters") or {}
    if rope.get("rope_type") != "default":  # what earlier versions of transformers called axial
        _require(file, rope, rope_type="axial")
    _require(file, config, vision_feature_select_strategy="full")
    layer = config.get("vision_feature_layer", -2)
    if layer not in range(-vision.layers - 1, vision.layers + 1):
        _require(file, config, vision_feature_layer=-1)
    _require("processor_config.json", processor, spatial_merge_size=1)
    _require("The image processor", images, do_resize=True, do_center_crop=False)
    bounds = read_bounds(images.get("size") or {"longest_edge": 1024})
    if bounds is None:
        raise StartupError('Set the size in the image processor\'s config to {"longest_edge": N}.')
    mean, std = checkpoint.normalisation(_MEAN, _STD)
    return Config(
        native=False,
        text=TextConfig.from_transformers(text),
        vision=vision,
        vision_theta=rope.get("rope_theta") or tower.get("rope_theta", 1e4),
        feature_layers=layer % (vision.layers + 1),
        projector_bias=config.get("multimodal_projector_bias", True),
        projector_activation=config.get("projector_hidden_act", "gelu"),
        bounds=bounds,
        markers=[processor.get(key, default) for key, default in MARKERS.items()],
        resample=images.get("resample", 3),
        mean=mean,
        std=std,
    )
