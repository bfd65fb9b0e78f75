"""The decoder's attention, on the paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.weights import Weights
from mmcore.layers.basic import Linear
from mmcore_kernels import Visibility

Angles = tuple[Tensor, Tensor]  # cosines and sines, [rows, pairs]


@dataclass(frozen=True)
class KVLayout:
    kinds: Sequence[Literal["self"]]  # one for each layer
    heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step's tokens, of all its requests. Tensors are int32, with one entry per token."""

    positions: Tensor
    slots: Tensor  # where each token's keys and values go
    seen: Visibility
    caches: Sequence[Tensor]  # one for each layer


class SelfAttention:
    def __init__(self, weights: Weights, config: TextConfig, layer: int) -> None:
        self._kernels, self._config, self._layer = weights.kernels, config, layer
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        bias = config.attention_bias
        self._qkv = Linear.load(weights, config.width, parts, bias=bias)
        self._out = Linear.load(weights.at("o_proj"), queries, config.width, bias=bias)

    def __call__(self, x: Tensor, batch: Batch, angles: Angles, *, add_to: Tensor) -> None:
        config, kernels, cache = self._config, self._kernels, batch.caches[self._layer]
        heads = self._qkv(x).view(x.shape[0], -1, config.head_dim)
        kernels.rotate(heads[:, : config.heads + config.kv_heads], *angles)
        queries, keys, values = heads.split_with_sizes(
            (config.heads, config.kv_heads, config.kv_heads), 1
        )
        kernels.write_kv(cache, keys, values, batch.slots)
        scale, window = config.head_dim**-0.5, config.sliding_window or 0
        self._out(kernels.attention(queries, cache, batch.seen, scale, window), add_to=add_to)
