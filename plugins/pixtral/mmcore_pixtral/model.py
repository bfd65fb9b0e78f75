from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mmcore.layers import (
    MLP,
    Decoder,
    Linear,
    Model,
    NativeResolutionTower,
    RMSNorm,
    Stages,
    Weights,
    normalise,
)
from mmcore.plugin import ImageOptions
from mmcore_pixtral.config import Config
from mmcore_pixtral.images import fitted

_NATIVE_NAMES = {
    "self_attn": "attention",
    "mlp": "feed_forward",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "linear_1": "w_in",
    "linear_2": "w_out",
}


class ImageEncoder:
    """`parts` are the weights of the tower, the norm after it, the merger and the projector."""

    def __init__(self, parts: Sequence[Weights], config: Config) -> None:
        tower, norm, merger, projector = parts
        width, text_width = config.vision.width, config.text.width
        self._config, self._dtype = config, tower.dtype
        self._tower = NativeResolutionTower(
            tower, config.vision, config.vision_theta, config.feature_layer
        )
        self._norm = RMSNorm(norm, width, config.merger_epsilon) if config.merger_epsilon else None
        self._merger = None
        if config.merge:
            self._merger = Linear.load(merger.at("merging_layer"), width * config.merge**2, width)
        self._project = MLP.load(
            projector,
            (width, text_width, text_width),
            config.projector_activation,
            names=("linear_1", "linear_2"),
            bias=config.projector_bias,
        )

    def __call__(self, images: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        config, patch = self._config, self._config.vision.patch_size
        images = [_resized(config, image) if image.dim() == 4 else image for image in images]
        hidden = yield from self._tower(normalise(i, config.mean, config.std) for i in images)
        hidden = self._norm(hidden) if self._norm else hidden.to(self._dtype)
        grids = [(image.shape[0] // patch, image.shape[1] // patch) for image in images]
        parts: Sequence[Tensor] = hidden.split([rows * columns for rows, columns in grids])
        if self._merger and (side := config.merge):
            parts = [_squares(p.unflatten(0, g), side) for p, g in zip(parts, grids, strict=True)]
            hidden = self._merger(torch.cat(parts))
        return torch.split(self._project(hidden), [len(part) for part in parts])


def _resized(config: Config, image: Tensor) -> Tensor:
    """torch's cubic is OpenCV's, which Mistral's code uses."""
    width, height = fitted(config, (image.shape[2], image.shape[1]), ImageOptions())
    channels = image.permute(0, 3, 1, 2).float()
    resized = torch.nn.functional.interpolate(channels, (height, width), mode="bicubic")
    return resized[0].permute(1, 2, 0)


def _squares(grid: Tensor, side: int) -> Tensor:
    """From [rows, columns, width] to a row for each whole square of patches, channel by channel."""
    return grid.unfold(0, side, side).unfold(1, side, side).flatten(2).flatten(0, 1).contiguous()


def build(config: Config, weights: Weights) -> Model:
    if config.native:
        text = weights.renamed(_NATIVE_NAMES)
        head = text.at("output")
        names = "vision_encoder pre_mm_projector_norm patch_merger vision_language_adapter"
        parts = [text.at(name) for name in names.split()]
    else:
        body = weights.at("model", "")
        text = weights.at("model.language_model", "language_model").at("model", "")
        head = weights.at("language_model.lm_head", "lm_head")
        tower = body.at("vision_tower", "vision_encoder").at("vision_model", "")
        projector = body.at("multi_modal_projector", "vision_projection")
        parts = [tower, projector.at("norm"), projector.at("patch_merger"), projector]
    tied = config.head_is_optional and text.has("embed_tokens") and not head.has("weight")
    decoder = Decoder(
        text, head, replace(config.text, tied_embeddings=True) if tied else config.text
    )
    return Model(decoder, ImageEncoder(parts, config), reentrant_encoder=True)
