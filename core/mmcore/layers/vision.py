"""The parts of a vision transformer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mmcore.checkpoint.vision_config import VisionConfig
from mmcore.checkpoint.weights import Weights
from mmcore.layers.attention import load_qkv
from mmcore.layers.basic import MLP, GatedMLP, Linear, RMSNorm
from mmcore.layers.batch import Angles
from mmcore.layers.model import Stages
from mmcore_kernels.capture_safety import upload
from mmcore_kernels.packing import plan_packing


@cache  # never evicted, because graphs point into these
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return upload(np.array(values, np.float32), device)


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Values from 0 to 255, channels last, as the float32 that a tower expects."""
    offset, divisor = (_constant(tuple(values), pixels.device) for values in (mean, std))
    return pixels.to(torch.float32, copy=True).div_(255).sub_(offset).div_(divisor)


class PackedAttention:
    """Two-way attention within each of several sequences whose rows lie end to end.

    With `key_counts`, each row sees only that many of its sequence's first rows.
    """

    def __init__(
        self, weights: Weights, lengths: Sequence[int], key_counts: Tensor | None = None
    ) -> None:
        self._kernels = weights.kernels
        packing = plan_packing(weights.kernels, lengths, key_counts)
        self._packing = replace(packing, in_8_bits=weights.tower()._scheme is not None)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None
    ) -> Tensor:
        """From [rows, heads, head_dim] each to [rows, heads * head_dim]."""
        scale = keys.shape[-1] ** -0.5 if scale is None else scale
        return self._kernels.packed_attention(queries, keys, values, self._packing, scale)


class PatchEmbedding:
    """A convolution whose stride is its size, as a matrix product."""

    def __init__(self, weights: Weights, config: VisionConfig, *, bias: bool = False) -> None:
        self._size, self._dtype = config.patch_size, weights.dtype
        kernel = weights.read("weight", (config.width, 3, self._size, self._size))
        biases = weights.read("bias", (config.width,)) if bias else None
        self._linear = Linear(weights, kernel.permute(0, 2, 3, 1).flatten(1), biases)
        self._linear._name_for_adapters(weights._prefix.removesuffix("."), tuple(kernel.shape))

    def __call__(self, images: Tensor) -> Tensor:
        """From [images, height, width, 3] to float32 [images, patches, width], row by row."""
        size = self._size
        count, rows, columns = len(images), images.shape[1] // size, images.shape[2] // size
        grid = images[:, : rows * size, : columns * size].to(self._dtype)
        patches = grid.reshape(count, rows, size, columns, size * 3).transpose(2, 3)
        embedded = self._linear(patches.reshape(count * rows * columns, -1), as_float=True)
        return embedded.view(count, rows * columns, -1)


class _Norm(RMSNorm):
    """A gated tower's RMS norm, or another's layer norm."""

    def __init__(self, weights: Weights, config: VisionConfig) -> None:
        self._centred = not config.gated
        super().__init__(weights, config.width, config.norm_epsilon)

    def after_adding(self, layer: Linear, x: Tensor, hidden: Tensor) -> Tensor:
        """Add `layer(x)` to `hidden` in place, and return the sum's norm."""
        if not layer._is_plain(len(x)):
            return self(layer(x, add_to=hidden))
        return self._kernels.add_and_norm(
            hidden, x, layer._matrix, self._weight, self._bias, self._epsilon, centred=self._centred
        )


class VisionLayer:
    """Reads CLIP's names: layer_norm1, self_attn (with out_proj), layer_norm2 and mlp.

    `gains` scale the attention's and the MLP's results.
    """

    def __init__(
        self, weights: Weights, config: VisionConfig, gains: tuple[Tensor, Tensor] | None = None
    ) -> None:
        weights = weights._in_component("tower")
        width, heads, bias = config.width, config.heads, config.attention_bias
        attention, mlp = weights.at("self_attn"), weights.at("mlp")
        self._kernels, self._heads, self._gains = weights.kernels, heads, gains
        self._attention_norm = _Norm(weights.at("layer_norm1"), config)
        self._qkv = load_qkv(
            attention,
            width,
            (heads, heads),
            width // heads,
            bias=bias,
            interleaved=width // heads * config.interleaved_rope,
        )
        self._out = Linear.load(attention.at("out_proj"), width, width, bias=bias)
        self._mlp_norm = _Norm(weights.at("layer_norm2"), config)
        self._mlp = (
            GatedMLP(mlp, width, config.mlp_width, config.activation, bias=config.gated_bias)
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
        queries, keys, values = heads.chunk(3, dim=1)
        attended = attend(queries, keys, values)
        del heads, queries, keys, values
        if self._gains:
            hidden.addcmul_(self._out(attended, as_float=True), self._gains[0])
            normed = self._mlp_norm(hidden)
        else:
            normed = self._mlp_norm.after_adding(self._out, attended, hidden)
        del attended
        yield
        if self._gains:
            hidden.addcmul_(self._mlp(normed, as_float=True), self._gains[1])
        else:
            self._mlp(normed, add_to=hidden)
        del normed
        yield
