"""A tower for images of any size, with rotary positions in two dimensions and a patch merger."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mmcore.checkpoint.merging_config import MergingTowerConfig
from mmcore.checkpoint.weights import Weights
from mmcore.layers.basic import MLP, LayerNorm, Linear, RMSNorm
from mmcore.layers.model import Stages
from mmcore.layers.vision import PackedAttention, VisionLayer, normalise
from mmcore_kernels.capture_safety import upload

_BLOCK_NAMES = {
    "layer_norm1": "norm1",
    "layer_norm2": "norm2",
    "self_attn": "attn",
    "qkv_proj": "qkv",
    "out_proj": "proj",
}


class MergingTower:
    """A whole, reentrant `Encoder` for the pieces of an `AreaLayout` or `AreaVideoLayout`.

    Reads patch_embed.proj, pos_embed, blocks (norm1, attn.qkv, attn.proj, norm2, mlp), merger and
    deepstack_merger_list. Each row of the result holds the last layer's features and then those of
    the config's `inner_layers`.
    """

    def __init__(self, weights: Weights, config: MergingTowerConfig) -> None:
        vision, size = config.vision, config.vision.patch_size
        self._weights, self._config = weights, config
        patches = weights.at("patch_embed.proj")
        shape = vision.width, 3, config.frames, size, size
        kernel = patches.read("weight", shape)
        bias = patches.read("bias", (vision.width,)) if config.patch_bias else None
        self._patches = Linear(patches, kernel.movedim(1, -1).flatten(1), bias)
        self._patches._name_for_adapters(patches._prefix.removesuffix("."), shape)
        self._positions = None
        if side := vision.side:
            table = weights.parameter("pos_embed.weight", (side**2, vision.width))
            self._positions = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        blocks = weights.at("blocks").renamed(_BLOCK_NAMES)
        if blocks.has("0.mlp.linear_fc1"):
            blocks = blocks.renamed({"fc1": "linear_fc1", "fc2": "linear_fc2"})
        self._layers = [VisionLayer(blocks.at(i), vision) for i in range(vision.layers)]
        self._merger = _Merger(weights.at("merger"), config, together=False)
        self._inner_mergers = {
            layer: _Merger(weights.at("deepstack_merger_list").at(i), config, together=True)
            for i, layer in enumerate(config.inner_layers)
        }
        pairs = vision.width // vision.heads // 2
        frequencies = 1.0 / config.rope_theta ** (torch.arange(0, pairs, 2) / pairs)
        self._frequencies = frequencies.to(weights.device)

    def __call__(self, images: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        """From uint8 [height, width, 3], or [frames, ...] of those, to [tokens, width] for each."""
        config, per_token = self._config, self._config.merge**2
        embedded, places = zip(*map(self._embed, images), strict=True)
        tokens, hidden, angles = list(map(len, embedded)), torch.cat(embedded), torch.cat(places)
        del embedded, places
        whole = local = PackedAttention(self._weights, [count * per_token for count in tokens])
        order = None
        if config.window:
            order, sizes = self._windows(images, config.window)
            hidden, angles = hidden.index_select(0, order), angles.index_select(0, order)
            local = PackedAttention(self._weights, [size * per_token for size in sizes])
        hidden, angles = hidden.flatten(0, 1), angles.flatten(0, 1)
        rotation, inner = (angles.cos(), angles.sin()), []
        for index, layer in enumerate(self._layers):
            yield from layer(hidden, whole if index in config.global_layers else local, rotation)
            if index in self._inner_mergers:
                inner.append(self._inner_mergers[index](hidden))
        features = torch.cat([self._merger(hidden), *inner], dim=1)
        if order is not None:
            features = torch.empty_like(features).index_copy_(0, order, features)
        return torch.split(features, tokens)

    def _embed(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Each patch's embedding, and its angles: those of its row, then those of its column."""
        config, size = self._config, self._config.vision.patch_size
        rows, columns = (edge // size for edge in image.shape[-3:-1])
        pixels = normalise(image, config.mean, config.std).to(self._weights.dtype)
        # An image is a video that stands still.
        frames = pixels.view(-1, rows, size, columns, size * 3).expand(
            config.frames, -1, -1, -1, -1
        )
        patches = self._by_token(frames.permute(1, 3, 0, 2, 4))
        embedded = self._patches(patches.flatten(0, 1), as_float=True).view(*patches.shape[:2], -1)
        if self._positions is not None:
            positions = interpolate(
                self._positions, (rows, columns), mode="bilinear", align_corners=True
            )
            embedded += self._by_token(positions[0].permute(1, 2, 0))
        axes = (torch.arange(count, device=image.device) for count in (rows, columns))
        places = torch.cartesian_prod(*axes).view(rows, columns, 2, 1)
        return embedded, self._by_token(places * self._frequencies)

    def _by_token(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] of patches to [tokens, patches of a token, values]."""
        merge, (rows, columns) = self._config.merge, grid.shape[:2]
        squares = grid.view(rows // merge, merge, columns // merge, merge, *grid.shape[2:])
        return (
            squares.transpose(1, 2).reshape(rows * columns // merge**2, merge**2, -1).contiguous()
        )

    def _windows(self, images: Sequence[Tensor], edge: int) -> tuple[Tensor, list[int]]:
        """The order that puts the images' tokens window by window, and each window's tokens."""
        cell = self._config.vision.patch_size * self._config.merge
        numbers, first = [], 0
        for image in images:
            rows, columns = (np.arange(pixels // cell) // edge for pixels in image.shape[-3:-1])
            numbers.append((first + rows[:, None] * (columns[-1] + 1) + columns).ravel())
            first = numbers[-1][-1] + 1
        windows = np.concatenate(numbers)
        order = upload(np.argsort(windows, kind="stable"), self._weights.device)
        return order, np.bincount(windows).tolist()


class _Merger:
    """Projects each token's patches to one row. They are normalised `together` or one by one."""

    def __init__(self, weights: Weights, config: MergingTowerConfig, *, together: bool) -> None:
        vision = config.vision
        self._joined = joined = vision.width * config.merge**2
        self._normed = joined if together else vision.width
        norm = RMSNorm if vision.gated else LayerNorm
        self._norm = norm(weights.at("norm", "ln_q"), self._normed, vision.norm_epsilon)
        names = ("mlp.0", "mlp.2") if weights.has("mlp") else ("linear_fc1", "linear_fc2")
        widths = joined, joined, config.output_width
        self._project = MLP.load(weights, widths, "gelu", names=names)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._project(self._norm(hidden.view(-1, self._normed)).view(-1, self._joined))
