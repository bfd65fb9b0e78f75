"""The image encoders: a tower whose patches are pooled, or 12B's embedding of raw pixels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmcore.layers import (
    Angles,
    LayerNorm,
    Linear,
    PackedAttention,
    RMSNorm,
    Stages,
    Weights,
    gate,
    normalise,
    rotate,
)
from mmcore_gemma4.config import Config


def _patches(pixels: Tensor, size: int) -> Tensor:
    """From [height, width, 3] to [rows, columns, values]."""
    return pixels.view(len(pixels) // size, size, -1, size * 3).transpose(1, 2).flatten(2)


class Projector:
    def __init__(self, weights: Weights, width: int, config: Config) -> None:
        self._norm = RMSNorm(weights, width, config.vision["rms_norm_eps"], weight=1.0)
        self.linear = Linear.load(weights.at("embedding_projection"), width, config.text.width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(self._norm(x))


class ClippedLinear:
    """The small models clip each layer's inputs and outputs. `order` rearranges the outputs."""

    def __init__(
        self, weights: Weights, shape: tuple[int, int], clipped: bool, order: Tensor | None = None
    ) -> None:
        self._linear = Linear.load(weights.at("linear"), shape[1], shape[0], order=order)
        names = ("input_min", "input_max", "output_min", "output_max") if clipped else ()
        # As numbers, because torch does not vectorise a clamp between two tensors with no axis.
        bounds = [weights.read(name, ()).to(weights.dtype) for name in names]
        self._bounds = [float(bound) for bound in bounds if not bound.is_meta]

    def __call__(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self._linear(x)
        input_min, input_max, output_min, output_max = self._bounds
        return self._linear(x.clamp(input_min, input_max)).clamp_(output_min, output_max)


class TowerLayer:
    def __init__(self, weights: Weights, vision: Mapping[str, Any]) -> None:
        width, hidden, size = vision["hidden_size"], vision["intermediate_size"], vision["head_dim"]
        queries, keys = vision["num_attention_heads"] * size, vision["num_key_value_heads"] * size
        self._weights, self._size, self._activation = weights, size, vision["hidden_activation"]
        epsilon, clipped = vision["rms_norm_eps"], bool(vision.get("use_clipped_linears"))

        def linear(name: str, shape: tuple[int, int], order: Tensor | None = None) -> ClippedLinear:
            return ClippedLinear(weights.at(f"{name}_proj"), shape, clipped, order)

        def paired(channels: int) -> Tensor:
            """Half of a head turns by column and half by row. This makes the two one rotation."""
            return torch.arange(channels).view(-1, 2, 2, size // 4).transpose(1, 2).flatten()

        self._projections = [
            linear("self_attn.q", (queries, width), paired(queries)),
            linear("self_attn.k", (keys, width), paired(keys)),
            linear("self_attn.v", (keys, width)),
        ]
        scales = [weights.read(f"self_attn.{n}_norm.weight", (size,))[paired(size)] for n in "qk"]
        scales.append(torch.ones(size))  # the values' norm has no weight
        self._head_norms = [RMSNorm(weights, size, epsilon, weight=scale) for scale in scales]
        self._out = linear("self_attn.o", (width, queries))
        self._gate, self._up = (linear(f"mlp.{name}", (hidden, width)) for name in ("gate", "up"))
        self._down = linear("mlp.down", (width, hidden))
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            RMSNorm(weights.at(f"{name}_layernorm"), width, epsilon)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def attend(self, hidden: Tensor, attention: PackedAttention, angles: Angles) -> None:
        x = self._before_attention(hidden)
        queries, keys, values = (
            norm(project(x).view(-1, self._size)).view(len(x), -1, self._size)
            for project, norm in zip(self._projections, self._head_norms, strict=True)
        )
        rotate(self._weights, queries, angles)
        rotate(self._weights, keys, angles)
        self._after_attention(self._out(attention(queries, keys, values, 1.0)), add_to=hidden)

    def feed_forward(self, hidden: Tensor) -> None:
        x = self._before_mlp(hidden)
        x = gate(self._weights, self._up(x), self._gate(x), self._activation)
        self._after_mlp(self._down(x), add_to=hidden)


class Tower:
    def __init__(self, body: Weights, config: Config) -> None:
        weights, vision, width = (
            body.at("vision_tower"),
            config.vision,
            config.vision["hidden_size"],
        )
        self._weights, self._config, embedder = weights, config, weights.at("patch_embedder")
        self._embed = Linear.load(embedder.at("input_proj"), 3 * vision["patch_size"] ** 2, width)
        shape = 2, vision["position_embedding_size"], width
        self._positions = embedder.parameter("position_embedding_table", shape, weights.dtype)
        layers = map(weights.tower().at("encoder.layers").at, range(vision["num_hidden_layers"]))
        self._layers = [TowerLayer(layer, vision) for layer in layers]
        names = ("std_bias", "std_scale") if vision.get("standardize") else ()
        self._standard = [weights.parameter(name, (width,)) for name in names]
        self._project = Projector(body.at("embed_vision"), width, config)
        theta = (vision.get("rope_parameters") or {}).get("rope_theta", 100.0)
        pairs = vision["head_dim"] // 2
        self._frequencies = (1.0 / theta ** (torch.arange(0, pairs, 2) / pairs)).to(weights.device)

    def __call__(self, images: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        grids, turns = zip(*map(self._start, images), strict=True)
        shapes, lengths = [grid.shape for grid in grids], list(map(len, turns))
        hidden, angles = torch.cat([grid.flatten(0, 1) for grid in grids]), torch.cat(turns)
        del grids, turns
        attention, rotation = PackedAttention(self._weights, lengths), (angles.cos(), angles.sin())
        for layer in self._layers:
            layer.attend(hidden, attention, rotation)
            yield
            layer.feed_forward(hidden)
            yield
        parts = zip(torch.split(hidden, lengths), shapes, strict=True)
        return [self._project(self._pool(part.view(shape))) for part, shape in parts]

    def _start(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The patches' embeddings, and the angles of each: its column's, then its row's."""
        pixels = normalise(image, self._config.mean, self._config.std).sub_(0.5).mul_(2)
        patches = _patches(pixels.to(self._weights.dtype), self._config.vision["patch_size"])
        rows, columns = patches.shape[:2]
        grid = self._embed(patches.flatten(0, 1), as_float=True).view(rows, columns, -1)
        grid.add_(self._positions[0, :columns]).add_(self._positions[1, :rows, None])
        places = torch.cartesian_prod(
            *(torch.arange(n, device=grid.device) for n in (rows, columns))
        )
        return grid, (places.flip(1)[..., None] * self._frequencies).flatten(1)

    def _pool(self, grid: Tensor) -> Tensor:
        side, (rows, _, width) = self._config.vision["pooling_kernel_size"], grid.shape
        x = grid.view(rows // side, side, -1, side, width).mean((1, 3)).flatten(0, 1)
        x *= width**0.5
        return (x - self._standard[0]) * self._standard[1] if self._standard else x


class PixelEmbedder:
    def __init__(self, body: Weights, config: Config) -> None:
        weights, self._config = body.at("vision_embedder", "embed_vision"), config
        values, width = 3 * config.cell**2, config.vision["mm_embed_dim"]
        self._before = LayerNorm(weights.at("patch_ln1"), values, 1e-5)
        self._embed = Linear.load(weights.at("patch_dense"), values, width, bias=True)
        self._embed.known_as("embed_vision.patch_dense")  # transformers renames it as it loads
        self._after = LayerNorm(weights.at("patch_ln2"), width, 1e-5)
        shape = config.vision["mm_posemb_size"], 2, width
        self._positions = weights.parameter("pos_embedding", shape, weights.dtype)
        self._norm = LayerNorm(weights.at("pos_norm"), width, 1e-5)
        self._project = Projector(
            body.at("embed_vision").at("multimodal_embedder", ""), width, config
        )
        self._project.linear.known_as("embed_vision.multimodal_embedder.embedding_projection")

    def __call__(self, images: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        config, encoded = self._config, []
        for image in images:
            patches = _patches(normalise(image, config.mean, config.std), config.cell)
            rows, columns = patches.shape[:2]
            x = self._after(self._embed(self._before(patches.flatten(0, 1))), as_float=True)
            grid = x.view(rows, columns, -1)
            grid.add_(self._positions[:columns, 0]).add_(self._positions[:rows, None, 1])
            encoded.append(self._project(self._norm(x, as_float=True)))
            yield
        return encoded
