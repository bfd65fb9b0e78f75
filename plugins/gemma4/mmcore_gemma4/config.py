from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmcore.plugin import Checkpoint, StartupError, TextConfig

_SLIDING, _FULL = "sliding_attention", "full_attention"
_TEXT_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        _SLIDING: {"rope_theta": 1e4},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
_VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
}
_TOKEN_IDS = {"boi": 255999, "image": 258880, "eoi": 258882, "video": 258884, "audio": 258881}


@dataclass(frozen=True)
class VideoConfig:
    soft_tokens: int  # the most that a frame becomes by default
    frames: int
    fps: float | None  # in place of `frames`
    resample: int


@dataclass(frozen=True)
class Config:
    text: TextConfig
    stated: Mapping[str, Any]  # the text config's own keys, for what TextConfig does not hold
    vision: Mapping[str, Any]  # empty if the model takes only text
    unified: bool  # 12B has no tower: each token's pixels go straight to the decoder
    token_ids: Mapping[str, int]
    soft_tokens: int  # the most that an image becomes by default
    video: VideoConfig
    resample: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def cell(self) -> int:
        """Pixels along the edge of one token."""
        return int(self.vision["patch_size"] * self.vision["pooling_kernel_size"])


def read_config(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config
    unified, text_only = "unified" in config["model_type"], config["model_type"].endswith("_text")
    own = config if text_only else config.get("text_config") or {}
    stated = {**_TEXT_DEFAULTS, **(_UNIFIED_DEFAULTS if unified else {}), **own}
    stated["rope_parameters"] = stated["rope_parameters"] or _TEXT_DEFAULTS["rope_parameters"]
    if config.get("tie_word_embeddings", True):
        stated["tie_word_embeddings"] = True
    tower = config.get("vision_config")
    vision = {} if tower is None else {**_VISION_DEFAULTS, **tower}
    images = checkpoint.image_config if vision else {}
    kinds, shared = _layer_types(stated), stated.get("num_kv_shared_layers") or 0
    needs = {
        "causal attention over text": stated.get("use_bidirectional_attention") != "all",
        "an earlier layer of each type to share its keys": (
            {*kinds} == {*kinds[: max(0, len(kinds) - shared)]}
        ),
        "a per-layer embedding for every token": not stated["hidden_size_per_layer_input"]
        or stated["vocab_size_per_layer_input"] >= stated["vocab_size"],
        "vision heads a multiple of 4 wide": vision.get("head_dim", 0) % 4 == 0,
        **{
            f"the image processor's {key} to be {vision[key]}": images[key] == vision[key]
            for key in images.keys() & {"patch_size", "pooling_kernel_size"}
        },
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise StartupError(
            f"mmcore-gemma4 needs {' and '.join(unmet)} to serve {checkpoint.name}. Use the "
            f"config files that were published with the model."
        )
    ids = {name: config.get(f"{name}_token_id", default) for name, default in _TOKEN_IDS.items()}
    return Config(
        _read_text(stated, kinds, len(kinds) - shared),
        stated,
        vision,
        unified,
        {} if text_only else ids,
        images.get("max_soft_tokens") or 280,
        _read_video(checkpoint.video_config if vision else {}),
        images.get("resample", 3),
        *(checkpoint.normalisation(0, 1) if vision else ((), ())),
    )


def _read_video(stated: Mapping[str, Any]) -> VideoConfig:
    return VideoConfig(
        soft_tokens=stated.get("max_soft_tokens") or 70,
        frames=stated.get("num_frames") or 32,
        fps=None if stated.get("num_frames") else stated.get("fps"),
        resample=stated.get("resample", 3),
    )


def _layer_types(stated: Mapping[str, Any]) -> list[str]:
    """As in transformers, the last layer is always a full one."""
    pattern = [_SLIDING if (n + 1) % 6 else _FULL for n in range(stated["num_hidden_layers"])]
    return [*(stated.get("layer_types") or pattern)[: len(pattern)][:-1], _FULL]


def _read_text(stated: Mapping[str, Any], kinds: list[str], first_shared: int) -> TextConfig:
    text = TextConfig.from_transformers({**stated, "layer_types": kinds}, _TEXT_DEFAULTS)
    two_way = stated.get("use_bidirectional_attention") == "vision"
    keys_as_values = bool(stated.get("attention_k_eq_v"))
    # The first configs gave the full layers' shapes in two keys. Later ones list them by layer.
    kv_heads = keys_as_values and stated.get("num_global_key_value_heads")
    full = {"head_dim": stated["global_head_dim"], "num_key_value_heads": kv_heads}
    shapes = {index: full for index, kind in enumerate(kinds) if kind == _FULL}
    shapes = {int(key): own for key, own in (stated.get("per_layer_config", shapes) or {}).items()}
    sources = {kind: index for index, kind in enumerate(kinds[:first_shared])}

    def fields(index: int, kind: str) -> dict[str, Any]:
        shape, shares = shapes.get(index, {}), index >= first_shared
        return {
            **(text.by_layer[index] if text.by_layer else {}),
            "head_dim": shape.get("head_dim") or text.head_dim,
            "kv_heads": shape.get("num_key_value_heads") or text.kv_heads,
            "keys_as_values": keys_as_values and kind == _FULL,
            "two_way_images": two_way and kind == _SLIDING,
            "kv_source": sources[kind] if shares else None,
            "mlp_width": text.mlp_width
            * (2 if shares and stated.get("use_double_wide_mlp") else 1),
        }

    return replace(
        text,
        by_layer=[fields(index, kind) for index, kind in enumerate(kinds)],
        head_norms=True,
        value_norm=True,
        query_scale=1.0,
        embedding_scale=text.width**0.5,
        logit_cap=stated.get("final_logit_softcapping"),
    )
