"""Reads a checkpoint's config, and refuses what can be told to be wrong without its weights."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from mmcore.plugin import Checkpoint, TextConfig
from mmcore_transformers.images import Images
from mmcore_transformers.parts import find_language_model
from mmcore_transformers.processor import load_processor, load_tokenizer
from mmcore_transformers.refusals import refusal, refusing

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Config:
    skeleton: Any  # transformers' model, on the meta device
    text: TextConfig  # only what the core reads; transformers builds the layers
    tokenizer: Any
    images: Images | None
    template: str
    can_capture: bool


def read_config(checkpoint: Checkpoint) -> Config | None:
    kind = checkpoint.config["model_type"]
    with_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    name = with_images or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    if not name:
        if "auto_map" in checkpoint.config:
            raise refusal("it needs the checkpoint's own code, which is never run")
        return None
    with refusing("building it"):
        model_class = getattr(transformers, name)
        stated = transformers.CONFIG_MAPPING[kind].from_dict(_unquantised(checkpoint.config))
        _check_layers(stated)
        with torch.device("meta"):
            # The config's own choice of kernels could name code to download.
            skeleton = model_class._from_config(
                stated, attn_implementation=None, experts_implementation=None
            )
        language = find_language_model(skeleton)
    arguments = inspect.signature(skeleton.forward).parameters
    takes_images = any("pixel" in name or "image" in name for name in arguments)
    if takes_images and language is skeleton.base_model:
        raise refusal("its decoder takes the images itself, and not their embeddings")
    images = None
    with refusing("its processor"):
        front = tokenizer = load_tokenizer(checkpoint)
        if takes_images:
            front = load_processor(checkpoint, tokenizer)
            images = Images(front, skeleton)
    with refusing("reading its config"):
        sizes = language.config
        switch = _rope_switch(sizes)
        text = _text_config(sizes, switch, images.axes if images else 0)
    template = str(front.chat_template or tokenizer.chat_template or "")
    return Config(skeleton, text, tokenizer, images, template, not switch)


def _unquantised(config: dict[str, Any]) -> dict[str, Any]:
    """A copy. mmcore reads quantised weights itself, so transformers must not set up to."""
    return {
        key: _unquantised(value) if key == "text_config" and value else copy.deepcopy(value)
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def _check_layers(stated: Any) -> None:
    if stated.is_encoder_decoder:
        raise refusal("it is an encoder-decoder, whose layers attend to the encoder's output")
    text = stated.get_text_config()
    if odd := set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise refusal(f"it has layers of the type {min(odd)}")
    if any(value for key, value in text.to_dict().items() if key.startswith("cross_")):
        raise refusal("it has cross-attention layers")


def _rope_switch(sizes: Any) -> int | None:
    """The length past which transformers picks the rotary frequencies by the longest sequence."""
    stated = getattr(sizes, "rope_parameters", None) or {}
    lengths = [
        rope["original_max_position_embeddings"]
        if rope["rope_type"] == "longrope"
        else sizes.max_position_embeddings
        for rope in (stated, *stated.values())
        if isinstance(rope, dict) and rope.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(lengths, default=None)


def _text_config(sizes: Any, longest: int | None, axes: int) -> TextConfig:
    heads = sizes.num_attention_heads
    return TextConfig(
        vocab_size=sizes.vocab_size,
        width=sizes.hidden_size,
        mlp_width=sizes.hidden_size,
        layers=sizes.num_hidden_layers,
        heads=heads,
        kv_heads=getattr(sizes, "num_key_value_heads", None) or heads,
        head_dim=sizes.hidden_size // heads,
        max_length=longest or sizes.max_position_embeddings,
        rope_axes=range(axes),
    )
