"""Whole vision towers, from normalised [tiles, size, size, 3] to [tiles, patches, width]."""

from __future__ import annotations

import torch
from torch import Tensor

from mmcore.checkpoint.vision_config import VisionConfig
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore.layers.basic import LayerNorm
from mmcore.layers.model import Stages
from mmcore.layers.vision import PackedAttention, PatchEmbedding, VisionLayer


class _Layers:
    def __init__(self, weights: Weights, config: VisionConfig, count: int) -> None:
        self._weights = weights
        self._layers = [VisionLayer(weights.at(index), config) for index in range(count)]
        self._attend: dict[int, PackedAttention] = {}  # by tiles; graphs point into these
        for index in range(count, config.layers):
            weights.skip(str(index))

    def __call__(self, hidden: Tensor) -> Stages[None]:
        tiles, rows, width = hidden.shape
        if tiles not in self._attend:
            self._attend[tiles] = PackedAttention(self._weights, [rows] * tiles)
        for layer in self._layers:
            yield from layer(hidden.view(-1, width), self._attend[tiles])


class SiglipTower:
    def __init__(self, weights: Weights, config: VisionConfig) -> None:
        width, embeddings = config.width, weights.at("embeddings")
        self._patches = PatchEmbedding(embeddings.at("patch_embedding"), config, bias=True)
        self._positions = embeddings.parameter("position_embedding.weight", (config.side**2, width))
        self._layers = _Layers(weights.at("encoder.layers"), config, config.layers)
        self._norm = LayerNorm(weights.at("post_layernorm"), width, config.norm_epsilon)

    def __call__(self, tiles: Tensor) -> Stages[Tensor]:
        hidden = self._patches(tiles).add_(self._positions)
        yield from self._layers(hidden)
        return self._norm(hidden.flatten(0, 1)).view(hidden.shape)


class ClipTower:
    """Gives transformers' `hidden_states[feature_layer]`, without the class token."""

    def __init__(self, weights: Weights, config: VisionConfig, feature_layer: int = -2) -> None:
        weights, width = weights.at("vision_model", ""), config.width
        count = feature_layer if feature_layer >= 0 else config.layers + 1 + feature_layer
        if not 0 <= count <= config.layers:
            raise StartupError(f"A tower of {config.layers} layers has no layer {feature_layer}.")
        embeddings, self._dtype = weights.at("embeddings"), weights.dtype
        self._patches = PatchEmbedding(embeddings.at("patch_embedding"), config)
        self._class_token = embeddings.parameter("class_embedding", (width,))
        self._positions = embeddings.parameter(
            "position_embedding.weight", (config.side**2 + 1, width)
        )
        self._norm = LayerNorm(weights.at("pre_layrnorm"), width, config.norm_epsilon)
        self._layers = _Layers(weights.at("encoder.layers"), config, count)
        weights.skip("post_layernorm")

    def __call__(self, tiles: Tensor) -> Stages[Tensor]:
        rows = torch.cat([self._class_token.expand(len(tiles), 1, -1), self._patches(tiles)], dim=1)
        hidden = self._norm(rows.add_(self._positions).flatten(0, 1), as_float=True).view(
            rows.shape
        )
        yield from self._layers(hidden)
        return hidden[:, 1:].to(self._dtype).contiguous()
