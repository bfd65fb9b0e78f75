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
_ORIGINAL = "original_max_position_embeddings"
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
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    _ORIGINAL: 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_TEXT_TYPES = {"pixtral": "llama", "mistral3": "mistral", "lighton_ocr": "qwen3"}  # if unstated
# The decoders that can be built, with their classes' defaults unless mmcore knows those.
_TEXT_DEFAULTS: dict[str, dict[str, Any] | None] = {
    "llama": None,
    "mistral": None,
    "ministral3": {
        "vocab_size": 131072,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
    "qwen3": {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 32768,
    },
}


@dataclass(frozen=True, kw_only=True)
class Config:
    family: str
    native: bool  # the weights are in Mistral's own format
    text: TextConfig
    head_is_optional: bool = False  # the config leaves it open whether the embeddings are tied
    vision: VisionConfig
    vision_theta: float
    feature_layer: int = -1
    merger_epsilon: float | None = None  # of the norm after the tower, if there is one
    merge: int | None = None  # patches along the edge of a token, if there is a merger
    projector_bias: bool
    projector_activation: str = "gelu"
    bounds: tuple[int, int]  # the width and height that images shrink to fit
    step: int  # they then stretch to a multiple of this
    native_resize: bool  # as mistral-common does it
    markers: Sequence[str] = tuple(MARKERS.values())  # just the first, if rows are not marked
    resample: int = 3
    mean: Sequence[float] = _MEAN
    std: Sequence[float] = _STD


def read_config(checkpoint: Checkpoint) -> Config | None:
    family = _converted_family(checkpoint)
    if not family and checkpoint.config.get("model_type") == "mistral3":
        return None  # its params.json describes the same decoder, which another plugin may serve
    only_native_weights = _has(checkpoint, NATIVE_WEIGHTS) and not (
        _has(checkpoint, "model.safetensors") or _has(checkpoint, "pytorch_model.bin")
    )
    if not family or checkpoint.load_format == "mistral" or only_native_weights:
        params = checkpoint.read_json("params.json")
        if params.get("vision_encoder"):
            return _native(checkpoint, params)
    return _converted(checkpoint, family) if family else None


def read_bounds(size: Any) -> tuple[int, int] | None:
    """From a `size` as transformers' image processor takes it; None if it is malformed."""
    if not isinstance(size, Mapping):
        return None
    width, height = (size.get("longest_edge") or size.get(edge) for edge in ("width", "height"))
    if type(width) is int and type(height) is int and min(width, height) > 0:
        return width, height
    return None


def _converted_family(checkpoint: Checkpoint) -> str | None:
    config, kind = checkpoint.config, checkpoint.config.get("model_type")
    tower, text = (config.get(part) or {} for part in ("vision_config", "text_config"))
    if kind == "llava":
        return "pixtral" if tower.get("model_type") == "pixtral" else None
    if kind not in ("mistral3", "lighton_ocr") or tower.get("model_type", "pixtral") != "pixtral":
        return None
    if text.get("model_type", "mistral") not in _TEXT_DEFAULTS or text.get("use_sliding_window"):
        return None
    # LightOnOCR is published under the type mistral3.
    is_ocr = any(name.lower().startswith("lightonocr") for name in checkpoint.architectures)
    return "lighton_ocr" if is_ocr else kind


def _has(checkpoint: Checkpoint, weights: str) -> bool:
    return checkpoint.has(weights) or checkpoint.has(f"{weights}.index.json")


def _require(file: str, stated: Mapping[str, Any], **supported: Any) -> None:
    for key, value in supported.items():
        if stated.get(key) not in (None, value):
            raise StartupError(
                f"{file} has {key} = {stated[key]!r:.80}, which mmcore-pixtral does not implement. "
                f"Use a checkpoint of its families, with the files that were published with it."
            )


def _vision(file: str, stated: Mapping[str, Any]) -> VisionConfig:
    _require(file, stated, num_channels=3)
    vision = VisionConfig.from_transformers({**_VISION_DEFAULTS, **stated})
    if vision.width % (4 * vision.heads) or not isinstance(vision.patch_size, int):
        raise StartupError(
            f"The vision tower in {file} needs square patches, and heads whose width is a multiple "
            f"of 4. Check that the config belongs to these weights."
        )
    return replace(vision, norm_epsilon=1e-5)


def _tekken_images(checkpoint: Checkpoint) -> dict[str, Any]:
    tekken = checkpoint.read_json("tekken.json")
    return tekken.get("multimodal") or tekken.get("image") or {}


def _native(checkpoint: Checkpoint, params: Mapping[str, Any]) -> Config:
    file, tower, images = "params.json", params["vision_encoder"], _tekken_images(checkpoint)
    _require(file, params, moe=None, lora=None, kv_lora_rank=None)
    merge = None
    if tower.get("mm_projector_id") == "patch_merge":
        merge = tower.get("spatial_merge_size", 1)
    else:
        _require(file, tower, mm_projector_id="", spatial_merge_size=1)
    if isinstance(params.get("sliding_window"), list):
        _require(file, params, sliding_window=None)
    for key in ("dim", "hidden_dim", "n_layers", "n_heads", "vocab_size"):
        if key not in params:
            raise StartupError(f"{file} lacks {key}. Use the one published with the model.")
    vision = replace(_vision(file, tower), activation="silu", interleaved_rope=True)
    _require(
        "tekken.json", images, image_patch_size=vision.patch_size, spatial_merge_size=merge or 1
    )
    edge = images.get("max_image_size") or tower.get("max_image_size") or vision.image_size
    yarn, growth = params.get("yarn"), params.get("llama_4_scaling")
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
        rope_scaling=_native_yarn(yarn) if yarn else {},
        query_growth=(growth["beta"], growth[_ORIGINAL]) if growth else None,
        sliding_window=params.get("sliding_window"),
        tied_embeddings=bool(params.get("tied_embeddings")),
        interleaved_rope=True,
    )
    return Config(
        family="mistral3" if merge else "pixtral",
        native=True,
        text=text,
        vision=vision,
        vision_theta=tower.get("rope_theta", 1e4),
        merger_epsilon=1e-5 if tower.get("add_pre_mm_projector_layer_norm") else None,
        merge=merge,
        projector_bias=tower.get("adapter_bias", True),
        bounds=(edge, edge),
        step=vision.patch_size * (merge or 1),
        native_resize=True,
    )


def _native_yarn(yarn: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "rope_type": "yarn",
        "factor": yarn["factor"],
        _ORIGINAL: yarn[_ORIGINAL],
        "beta_fast": yarn.get("beta"),
        "beta_slow": yarn.get("alpha"),
        "attention_factor": None if yarn.get("apply_scale", True) else 1.0,
    }


def _converted_text(config: Mapping[str, Any], family: str) -> TextConfig:
    # These decoders take no notice of layer_types, and only Mistral's of a window.
    text = {
        "model_type": _TEXT_TYPES[family],
        **(config.get("text_config") or {}),
        "layer_types": None,
    }
    kind = text["model_type"]
    if kind not in _TEXT_DEFAULTS:
        _require("config.json", text, model_type="mistral")
    _require("config.json", text, use_sliding_window=False)
    if kind in ("llama", "qwen3"):
        text["sliding_window"] = None
    if family == "pixtral":
        text.setdefault("max_position_embeddings", _CONTEXT)
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    if kind == "ministral3" and not (text.get("rope_parameters") or text.get("rope_scaling")):
        text["rope_parameters"] = _MINISTRAL_ROPE
    read = TextConfig.from_transformers(text, _TEXT_DEFAULTS[kind])
    beta = read.rope_scaling.get("llama_4_scaling_beta") if kind == "ministral3" else None
    growth = (beta, read.rope_scaling[_ORIGINAL]) if beta else None
    return replace(read, query_growth=growth, head_norms=kind == "qwen3")


def _converted(checkpoint: Checkpoint, family: str) -> Config:
    file, config, images = "config.json", checkpoint.config, checkpoint.image_config
    processor, tower = (
        checkpoint.read_json("processor_config.json"),
        config.get("vision_config") or {},
    )
    text, vision = _converted_text(config, family), _vision(file, tower)
    rope = tower.get("rope_parameters") or {}
    if rope.get("rope_type") != "default":  # what earlier versions of transformers called axial
        _require(file, rope, rope_type="axial")
    merge = None if family == "pixtral" else config.get("spatial_merge_size", 2)
    if not merge:
        strategy = {"vision_feature_select_strategy": "default", **config}
        _require(file, strategy, vision_feature_select_strategy="full")
        _require(file, tower, spatial_merge_size=1)
        _require("processor_config.json", processor, spatial_merge_size=1)
    layer = config.get("vision_feature_layer", -1 if merge else -2)
    if layer not in range(-vision.layers - 1, vision.layers + 1):
        _require(file, config, vision_feature_layer=-1)
    _require("The image processor", images, do_resize=True, do_center_crop=False)
    # Some repositories have no image processor, and leave images to mistral-common.
    tekken = _tekken_images(checkpoint) if merge and not images else {}
    edge = tekken.get("max_image_size") or (vision.image_size if merge and not images else 1024)
    bounds = read_bounds(images.get("size") or {"longest_edge": edge})
    if bounds is None:
        raise StartupError('Set the size in the image processor\'s config to {"longest_edge": N}.')
    mean, std = checkpoint.normalisation(_MEAN, _STD)
    markers = [processor.get(key, default) for key, default in MARKERS.items()]
    step = vision.patch_size * (merge or 1)
    if family == "lighton_ocr":  # it marks no rows, and resizes to patches before they are merged
        named = checkpoint.read_json("tokenizer_config.json").get("image_token")
        markers = [named if isinstance(named, str) else "<|image_pad|>"]
        patch = images.get("patch_size") or vision.patch_size
        step = patch if isinstance(patch, int) else patch["width"]
    return Config(
        family=family,
        native=False,
        text=text,
        head_is_optional=bool(merge) and "tie_word_embeddings" not in config,
        vision=vision,
        vision_theta=rope.get("rope_theta") or tower.get("rope_theta", 1e4),
        feature_layer=layer,
        merger_epsilon=text.norm_epsilon if merge else None,
        merge=merge,
        projector_bias=config.get("multimodal_projector_bias", not merge),
        projector_activation=config.get("projector_hidden_act", "gelu"),
        bounds=bounds,
        step=step,
        native_resize=bool(tekken),
        markers=markers,
        resample=images.get("resample", 3),
        mean=mean,
        std=std,
    )
