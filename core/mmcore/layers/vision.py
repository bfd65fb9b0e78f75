"""The parts of a vision transformer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.checkpoint.vision_config import VisionConfig
from mmcore.checkpoint.weights import Weights
from mmcore.layers.attention import Angles, load_qkv
from mmcore.layers.basic import MLP, GatedMLP, LayerNorm, Linear, RMSNorm
from mmcore.layers.model import Stages
from mmcore_kernels import Visibility


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Values from 0 to 255, channels last, as the float32 that a tower expects."""
    offset, divisor = (torch.tensor(values, device=pixels.device) for values in (mean, std))
    return pixels.to(torch.float32, copy=True).div_(255).sub_(offset).div_(divisor)


class PackedAttention:
    """Two-way attention within each of several sequences whose rows lie end to end.

    With `key_counts`, each row sees only that many of its sequence's first rows.
    """

    def __init__(
        self, weights: Weights, lengths: Sequence[int], key_counts: Tensor | None = None
    ) -> None:
        kernels = weights.kernels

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
        stops = sizes[sequences] if key_counts is None else key_counts
        self._seen = Visibility(
            ints(table), ints(sequences), ints(offsets * 0), ints(stops), max(lengths)
        )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """From [rows, heads, head_dim] each to [rows, heads * head_dim]."""
        _, heads, head_dim = keys.shape
        cache = self._kernels.scratch_cache(self._pages, heads, head_dim, keys.dtype)
        self._kernels.write_kv(cache, keys, values, self._slots)
        return self._kernels.attention(queries, cache, self._seen, head_dim**-0.5)


class PatchEmbedding:
    """A convolution whose stride is its size, as a matrix product."""

    def __init__(self, weights: Weights, config: VisionConfig, *, bias: bool = False) -> None:
        self._size, self._dtype = config.patch_size, weights.dtype
        kernel = weights.read("weight", (config.width, 3, self._size, self._size))
        biases = weights.read("bias", (config.width,)) if bias else None
        self._linear = Linear(weights, kernel.permute(0, 2, 3, 1).flatten(1), biases)

    def __call__(self, images: Tensor) -> Tensor:
        """From [images, height, width, 3] to float32 [images, patches, width], row by row."""
        size = self._size
        count, rows, columns = len(images), images.shape[1] // size, images.shape[2] // size
        grid = images[:, : rows * size, : columns * size].to(self._dtype)
        patches = grid.reshape(count, rows, size, columns, size * 3).transpose(2, 3)
        embedded = self._linear(patches.reshape(count * rows * columns, -1), as_float=True)
        return embedded.view(count, rows * columns, -1)


class VisionLayer:
    """Reads CLIP's names: layer_norm1, self_attn (with out_proj), layer_norm2 and mlp.

    `gains` scale the attention's and the MLP's results.
    """

    def __init__(
        self, weights: Weights, config: VisionConfig, gains: tuple[Tensor, Tensor] | None = None
    ) -> None:
        width, heads, bias = config.width, config.heads, config.attention_bias
        norm, attention, mlp = (
            RMSNorm if config.gated else LayerNorm,
            weights.at("self_attn"),
            weights.at("mlp"),
        )
        self._kernels, self._heads, self._gains = weights.kernels, heads, gains
        self._attention_norm = norm(weights.at("layer_norm1"), width, config.norm_epsilon)
        self._qkv = load_qkv(
            attention,
            width,
            (heads, heads),
            width // heads,
            bias=bias,
            interleaved=config.interleaved_rope,
        )
        self._out = Linear.load(attention.at("out_proj"), width, width, bias=bias)
        self._mlp_norm = norm(weights.at("layer_norm2"), width, config.norm_epsilon)
        self._mlp = (
            GatedMLP(mlp, width, config.mlp_width, config.activation)
            if config.gated
            else MLP.load(mlp, (width, config.mlp_width, width), config.activation)
        )

    def __call__(
        self, hidden: Tensor, attend: PackedAttention, angles: Angles | None = None
    ) -> Stages[None]:
        """Adds to `hidden`, float32 [rows, width], in place."""
        heads = self._qkv(self._attention_norm(hidden)).view(len(hidden), 3 * self._heads, -1)
        if angles:
            self._kernels.rotate(heads[:, : 2 * self._heads], *angles)
        self._add(hidden, self._out, attend(*heads.chunk(3, dim=1)), 0)
        del heads
        yield
        self._add(hidden, self._mlp, self._mlp_norm(hidden), 1)
        yield

    def _add(self, hidden: Tensor, layer: Linear | MLP, x: Tensor, which: int) -> None:
        if self._gains:
            hidden.addcmul_(layer(x, as_float=True), self._gains[which])
        else:
            layer(x, add_to=hidden)
