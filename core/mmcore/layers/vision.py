"""Vision transformers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.checkpoint.vision_config import VisionConfig
from mmcore.checkpoint.weights import Weights
from mmcore.layers.basic import MLP, LayerNorm, Linear
from mmcore.layers.model import Stages
from mmcore_kernels import Kernels, Visibility


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Values from 0 to 255, channels last, as the float32 that a tower expects."""
    offset, divisor = (torch.tensor(values, device=pixels.device) for values in (mean, std))
    return pixels.to(torch.float32, copy=True).div_(255).sub_(offset).div_(divisor)


class PackedAttention:
    """Two-way attention within each of several sequences whose rows lie end to end."""

    def __init__(self, kernels: Kernels, lengths: Sequence[int]) -> None:
        def ints(values: Tensor) -> Tensor:
            return values.to(kernels.device, torch.int32)

        self._kernels = kernels
        sizes = torch.tensor(lengths)
        pages = -(-sizes // kernels.page_size)
        first_pages, first_rows = pages.cumsum(0) - pages, sizes.cumsum(0) - sizes
        sequences = torch.arange(len(lengths)).repeat_interleave(sizes)
        offsets = torch.arange(len(sequences)) - first_rows[sequences]
        self._pages = int(pages.sum())
        self._slots = ints(first_pages[sequences] * kernels.page_size + offsets)
        table = (first_pages[:, None] + torch.arange(int(pages.max()))).clamp(max=self._pages - 1)
        self._seen = Visibility(
            ints(table), ints(sequences), ints(offsets * 0), ints(sizes[sequences]), max(lengths)
        )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """From [rows, heads, head_dim] each to [rows, heads * head_dim]."""
        _, heads, head_dim = keys.shape
        cache = self._kernels.scratch_cache(self._pages, heads, head_dim, keys.dtype)
        self._kernels.write_kv(cache, keys, values, self._slots)
        return self._kernels.attention(queries, cache, self._seen, head_dim**-0.5)


class VisionLayer:
    def __init__(self, weights: Weights, config: VisionConfig) -> None:
        width, attention = config.width, weights.at("self_attn")
        self._heads = config.heads
        self._attention_norm = LayerNorm(weights.at("layer_norm1"), width, config.norm_epsilon)
        parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        self._qkv = Linear.load(attention, width, parts, bias=True)
        self._out = Linear.load(attention.at("out_proj"), width, width, bias=True)
        self._mlp_norm = LayerNorm(weights.at("layer_norm2"), width, config.norm_epsilon)
        self._mlp = MLP.load(weights.at("mlp"), (width, config.mlp_width, width), config.activation)

    def __call__(self, hidden: Tensor, attend: PackedAttention) -> Stages[None]:
        """Adds to `hidden` in place."""
        qkv = self._qkv(self._attention_norm(hidden)).view(len(hidden), 3, self._heads, -1)
        self._out(attend(*qkv.unbind(1)), add_to=hidden)
        del qkv
        yield
        self._mlp(self._mlp_norm(hidden), add_to=hidden)
        yield


class VisionTower:
    """A SigLIP tower on square tiles. `weights` holds embeddings, encoder and post_layernorm."""

    def __init__(self, weights: Weights, config: VisionConfig) -> None:
        self._config, self._kernels, self._dtype = config, weights.kernels, weights.dtype
        width, patch, embeddings = config.width, config.patch_size, weights.at("embeddings")
        kernel = embeddings.read("patch_embedding.weight", (width, 3, patch, patch))
        bias = embeddings.read("patch_embedding.bias", (width,))
        self._patches = Linear(weights, kernel.permute(0, 2, 3, 1).flatten(1), bias)
        self._positions = embeddings.parameter("position_embedding.weight", (config.side**2, width))
        layers = weights.at("encoder.layers")
        self._layers = [VisionLayer(layers.at(index), config) for index in range(config.layers)]
        self._norm = LayerNorm(weights.at("post_layernorm"), width, config.norm_epsilon)

    def __call__(self, tiles: Tensor) -> Stages[Tensor]:
        """From normalised [tiles, size, size, 3] to [tiles, patches, width]."""
        count, side, patch = len(tiles), self._config.side, self._config.patch_size
        grid = tiles[:, : side * patch, : side * patch].to(self._dtype)
        patches = grid.reshape(count, side, patch, side, patch * 3).transpose(2, 3)
        hidden = self._patches(patches.reshape(count * side**2, -1), as_float=True)
        hidden.view(count, side**2, -1).add_(self._positions)
        attend = PackedAttention(self._kernels, [side**2] * count)
        for layer in self._layers:
            yield from layer(hidden, attend)
        return self._norm(hidden).view(count, side**2, -1)
