from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.layers import (
    Angles,
    Batch,
    CrossAttention,
    Decoder,
    DecoderLayer,
    GatedMLP,
    Layer,
    LayerNorm,
    Linear,
    Model,
    PackedAttention,
    PatchEmbedding,
    RMSNorm,
    Stages,
    VisionLayer,
    Weights,
    normalise,
)
from mmcore.plugin import TextConfig
from mmcore_mllama.config import Config

_LAYER_NAMES = {
    "layer_norm1": "input_layernorm",
    "layer_norm2": "post_attention_layernorm",
    "out_proj": "o_proj",
}
_OUTER_EPSILON = 1e-5  # the config's norm_eps holds only inside the encoder's layers


def _gate(weights: Weights, name: str = "gate") -> Tensor:
    return weights.parameter(name, (1,)).tanh()


class CrossLayer:
    """Leaves a token that attends to no image as it was."""

    def __init__(self, weights: Weights, config: TextConfig, index: int) -> None:
        width, epsilon = config.width, config.norm_epsilon
        self.cross_attention = CrossAttention(weights.at("cross_attn"), config, index)
        self._attention_norm = RMSNorm(weights.at("input_layernorm"), width, epsilon)
        self._attention_gate = _gate(weights, "cross_attn_attn_gate")
        self._mlp_norm = RMSNorm(weights.at("post_attention_layernorm"), width, epsilon)
        self._mlp = GatedMLP(weights.at("mlp"), width, config.mlp_width, config.activation)
        self._mlp_gate = _gate(weights, "cross_attn_mlp_gate")

    def __call__(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        if batch.cross is None:
            return
        attended = self.cross_attention(self._attention_norm(hidden), batch)
        hidden.addcmul_(attended, self._attention_gate)
        update = self._mlp(self._mlp_norm(hidden), as_float=True)
        # Not a product with the mask: an overflow in a row that is left out would become NaN.
        hidden.addcmul_(update.masked_fill_(~batch.attends_to_image(), 0), self._mlp_gate)


class TileEmbedding:
    """Gated values for each tile of each grid. The largest table has 74 million."""

    def __init__(self, weights: Weights, name: str, config: Config, rows: int = 1) -> None:
        shape = (config.embedding_rows, config.tiles * rows * config.vision.width)
        table = weights.at(name).parameter("weight", shape, weights.dtype)
        self._table = table.view(len(table), config.tiles, rows, -1)
        self.gate = _gate(weights)

    def add_to(self, tiles: Tensor, grid_id: int) -> None:
        tiles.addcmul_(self._table[grid_id], self.gate)


class ImageEncoder:
    """Runs every tile, used or not: real rows attend to padding, and only padding does not.

    The rows lie as real tiles, unused tiles, then all tiles' filler, so each row sees a prefix.
    """

    def __init__(self, weights: Weights, projector: Weights, config: Config) -> None:
        vision, width = config.vision, config.vision.width
        self._weights, self._config = weights, config
        self._patches = PatchEmbedding(weights.at("patch_embedding"), vision)
        self._class_token = weights.parameter("class_embedding", (width,))
        self._before, self._after = (
            TileEmbedding(weights.at(f"{when}_tile_positional_embedding"), "embedding", config)
            for when in ("pre", "post")
        )
        positions = weights.at("gated_positional_embedding")
        self._tile_positions = TileEmbedding(positions, "tile_embedding", config, config.tile_rows)
        self._positions = positions.parameter("embedding", (config.tile_rows, width))
        self._positions *= 1 - self._tile_positions.gate
        self._first_norm = LayerNorm(weights.at("layernorm_pre"), width, _OUTER_EPSILON)
        self._middle_norm = LayerNorm(weights.at("layernorm_post"), width, _OUTER_EPSILON)
        layers = weights.renamed(_LAYER_NAMES)
        self._local = [
            VisionLayer(layers.at(f"transformer.layers.{i}"), vision) for i in range(vision.layers)
        ]
        gated = (layers.at(f"global_transformer.layers.{i}") for i in range(config.global_layers))
        self._global = [
            VisionLayer(own, vision, (_gate(own, "gate_attn"), _gate(own, "gate_ffn")))
            for own in gated
        ]
        features = width * (1 + len(config.taps))
        self._project = Linear.load(projector, features, config.text.width, bias=True)
        self._attend: dict[int, PackedAttention] = {}  # by real rows; graphs point into these

    def __call__(self, images: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        encoded = []
        for image in images:
            encoded.append((yield from self._encode(image)))
        return encoded

    def _encode(self, image: Tensor) -> Stages[Tensor]:
        config, width = self._config, self._config.vision.width
        rows, columns = image.shape[:2]
        grid_id, real = config.grids.index((rows, columns)) + 1, rows * columns * config.tile_rows
        hidden = self._embed(image.flatten(0, 1), grid_id)
        if real not in self._attend:
            key_counts = torch.where(torch.arange(len(hidden)) < real, len(hidden), real)
            self._attend[real] = PackedAttention(self._weights, [len(hidden)], key_counts)
        attend = self._attend[real]

        # Taps go straight into the projector's input, where they alternate channel by channel.
        features = hidden.new_empty(real, width * (1 + len(config.taps)), dtype=self._weights.dtype)
        for depth in range(len(self._local) + 1):
            for place, tap in enumerate(config.taps):
                if tap == depth:
                    features[:, width + place :: len(config.taps)] = hidden[:real]
            if depth < len(self._local):
                yield from self._local[depth](hidden, attend)

        hidden = self._middle_norm(hidden, as_float=True)
        for part in hidden.tensor_split([config.tiles * config.tile_rows]):
            self._after.add_to(part.view(config.tiles, -1, width), grid_id)
        for layer in self._global:
            yield from layer(hidden, attend)
        features[:, :width] = hidden[:real]
        return self._project(features)

    def _embed(self, pixels: Tensor, grid_id: int) -> Tensor:
        config, width = self._config, self._config.vision.width
        # Unused tiles are zero after normalisation, and so are their patch embeddings.
        tiles = self._positions.new_zeros(config.tiles, config.tile_rows, width)
        tiles[: len(pixels), 1:] = self._patches(normalise(pixels, config.mean, config.std))
        self._before.add_to(tiles, grid_id)
        tiles[:, 0] = self._class_token
        self._tile_positions.add_to(tiles.add_(self._positions), grid_id)
        filler = tiles.new_zeros(config.tiles * config.filler_rows, width)
        return torch.cat([self._first_norm(tiles.flatten(0, 1), as_float=True), filler])


def build(config: Config, weights: Weights) -> Model:
    def layer(own: Weights, text: TextConfig, index: int) -> Layer:
        return (CrossLayer if index in config.cross_layers else DecoderLayer)(own, text, index)

    body = weights.at("model", "")
    text = body.at("language_model").at("model", "")
    decoder = Decoder(text, weights.at("language_model.lm_head", "lm_head"), config.text, layer)
    encoder = ImageEncoder(body.at("vision_model"), body.at("multi_modal_projector"), config)
    return Model(decoder, encoder)
