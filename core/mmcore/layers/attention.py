"""The decoder's attention, on the paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore.layer_state import CrossState, PagedState
from mmcore.layers.basic import Linear, RMSNorm, RowParallelLinear, read_stacked
from mmcore_kernels import Visibility

Angles = tuple[Tensor, Tensor]  # cosines and sines, [rows, pairs]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step's tokens, of all its requests. Tensors are int32, with one entry per token."""

    positions: Tensor  # rotary; after an image with rope offsets, not the index in the request
    slots: Tensor  # where each token's keys and values go
    seen: Visibility
    caches: Sequence[Tensor]  # one for each layer
    regimes: Tensor  # how many of `TextConfig.regime_lengths` the token's request is longer than
    cross: Visibility | None = None  # None if no token attends to an image
    # The last two are for steps that hold part of an image, so a captured decode step has neither.
    coordinates: Tensor | None = None  # [tokens, axes], in place of `positions`
    # For each image: its tokens' indices in this batch, and the features for all the inner layers.
    inner_features: Sequence[tuple[Tensor, Tensor]] = ()

    def attends_to_image(self) -> Tensor:
        """[tokens, 1] booleans. Only for a batch that has `cross`."""
        assert self.cross is not None
        return (self.cross.key_stops > self.cross.key_starts)[:, None]


def load_qkv(
    weights: Weights,
    width: int,
    heads: tuple[int, int],
    head_dim: int,
    *,
    bias: bool,
    fused: bool = False,
    interleaved: bool = False,
) -> Linear:
    """Queries, keys and values in one product. `heads` counts query heads, then KV heads.

    They are read from qkv_proj if `fused`, or if there is such a tensor.
    """
    fused = fused or weights.has("qkv_proj")
    parts = {
        "q_proj": heads[0] * head_dim,
        **dict.fromkeys(["k_proj", "v_proj"], heads[1] * head_dim),
    }
    shares = [weights.ranks.share(count, head_dim) for count in (*heads, heads[1])]
    queries, keys, _ = map(len, shares)
    weight, biases = read_stacked(
        weights, width, parts, bias, shares, "qkv_proj" if fused else None
    )
    if interleaved:  # the kernels pair each channel with the one half a head further on
        rows = torch.arange(weight.shape[0])
        rotated = rows[: queries + keys].view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
        order = torch.cat([rotated, rows[queries + keys :]])
        weight, biases = weight.permute_rows(order), None if biases is None else biases[order]
    return Linear(weights, weight, biases)


def _load_output(weights: Weights, config: TextConfig, bias: bool) -> Linear:
    own = weights.ranks.share(config.heads, config.head_dim)
    return RowParallelLinear(
        weights.at("o_proj"), config.heads * config.head_dim, config.width, own, bias
    )


class SelfAttention:
    def __init__(self, weights: Weights, config: TextConfig, layer: int) -> None:
        self._kernels, self._config, self._layer = weights.kernels, config, layer
        width, bias = config.width, config.attention_bias
        self._qkv = load_qkv(
            weights,
            width,
            (config.heads, config.kv_heads),
            config.head_dim,
            bias=bias,
            fused=config.fused_projections,
            interleaved=config.interleaved_rope,
        )
        self._out = _load_output(weights, config, bias)
        self._heads = [
            len(weights.ranks.share(n)) for n in (config.heads, config.kv_heads, config.kv_heads)
        ]
        self._state = PagedState(self._heads[1], config.head_dim, config.sliding_window or None)
        if config.head_norms and config.interleaved_rope:
            raise StartupError("head_norms cannot be combined with interleaved_rope.")
        self._norms = [
            RMSNorm(weights.at(name), config.head_dim, config.norm_epsilon)
            for name in (("q_norm", "k_norm") if config.head_norms else ())
        ]

    def __call__(self, x: Tensor, batch: Batch, angles: Angles, *, add_to: Tensor) -> None:
        config, kernels, cache = self._config, self._kernels, batch.caches[self._layer]
        heads = self._qkv(x).view(x.shape[0], -1, config.head_dim)
        queries, keys, values = heads.split_with_sizes(self._heads, 1)
        if self._norms:
            queries, keys = (self._normed(heads, part, angles) for part in (0, 1))
        else:
            kernels.rotate(heads[:, : -self._heads[2]], *angles)
        kernels.write_kv(cache, keys, values, batch.slots)
        scale, window = config.head_dim**-0.5, config.sliding_window or 0
        self._out(kernels.attention(queries, cache, batch.seen, scale, window), add_to=add_to)

    def _normed(self, heads: Tensor, part: int, angles: Angles) -> Tensor:
        """The queries or the keys, normalised and rotated.

        Normalising every head costs less than copying some out, which would split a recorded step.
        """
        normed = self._norms[part](heads.flatten(0, 1)).view(heads.shape)
        own = normed.split_with_sizes(self._heads, 1)[part]
        self._kernels.rotate(own, *angles)
        return own


class CrossAttention:
    """Text attends to images, with queries and keys normalised per head and no positions."""

    def __init__(self, weights: Weights, config: TextConfig, layer: int) -> None:
        self._kernels, self._head_dim, self._layer = weights.kernels, config.head_dim, layer
        self._state = CrossState(len(weights.ranks.share(config.kv_heads)), config.head_dim)

        def projection(name: str, heads: int) -> Linear:
            own = weights.ranks.share(heads, config.head_dim)
            shape = heads * config.head_dim, config.width
            return Linear(weights, weights.at(name)._matrix(shape, own))

        self._queries = projection("q_proj", config.heads)
        self._keys, self._values = (projection(n, config.kv_heads) for n in ("k_proj", "v_proj"))
        self._out = _load_output(weights, config, bias=False)
        self._query_norm = RMSNorm(weights.at("q_norm"), config.head_dim, config.norm_epsilon)
        self._key_norm = RMSNorm(weights.at("k_norm"), config.head_dim, config.norm_epsilon)

    def write(self, rows: Tensor, caches: Sequence[Tensor], slots: Tensor) -> None:
        """Store the keys and values of an image's merged rows."""
        keys = self._normed(self._keys(rows), self._key_norm)
        self._kernels.write_kv(caches[self._layer], keys, self._values(rows).view_as(keys), slots)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Float32; zeros for a token that attends to no image. Only for a batch with `cross`."""
        assert batch.cross is not None
        queries, cache = self._normed(self._queries(x), self._query_norm), batch.caches[self._layer]
        attended = self._kernels.attention(queries, cache, batch.cross, self._head_dim**-0.5)
        return self._out(attended, as_float=True)

    def _normed(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return norm(x.view(-1, self._head_dim)).view(len(x), -1, self._head_dim)
