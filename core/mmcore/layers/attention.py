"""The decoder's attention, on the paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore.layer_state import CrossState, LayerState, PagedState, SharedState
from mmcore.layers.basic import Linear, RMSNorm, RowParallelLinear, read_stacked
from mmcore.layers.batch import Angles, Batch, BlockTable, only_rows


def load_qkv(
    weights: Weights,
    width: int,
    heads: tuple[int, int],
    head_dim: int,
    *,
    bias: bool,
    fused: bool = False,
    interleaved: int = 0,
    projections: int = 3,
    gated: bool = False,
) -> Linear:
    """Queries, keys and values in one product, or the first `projections` of them.

    `heads` counts query heads, then KV heads. They are read from qkv_proj if `fused`, or if there
    is such a tensor. A head's first `interleaved` channels are stored in rotary pairs. If `gated`,
    each head of q_proj is followed by its gate, and the product gives all the gates first.
    """
    fused = fused or weights.has("qkv_proj")
    shapes = [(heads[0], head_dim * (1 + gated)), *[(heads[1], head_dim)] * 2][:projections]
    parts = {f"{name}_proj": n * size for name, (n, size) in zip("qkv", shapes, strict=False)}
    shares = [weights.ranks.share(*shape) for shape in shapes]
    weight, biases = read_stacked(
        weights, width, parts, bias, shares, "qkv_proj" if fused else None
    )
    if gated or interleaved:
        order, queries = torch.arange(weight.shape[0]), len(shares[0])
        if gated:
            order[:queries] = (
                order[:queries].view(-1, 2, head_dim).flip(1).transpose(0, 1).flatten()
            )
        if interleaved:  # the kernels pair each channel with the one half as many further on
            turned = order[queries // 2 * gated : sum(map(len, shares[:2]))].view(-1, head_dim)
            pairs = torch.arange(interleaved).view(-1, 2).T.flatten()
            turned[:, :interleaved] = turned[:, pairs]
        weight, biases = weight.permute_rows(order), None if biases is None else biases[order]
    return Linear(weights, weight, biases)


def _load_output(weights: Weights, config: TextConfig, bias: bool) -> Linear:
    own = weights.ranks.share(config.heads, config.head_dim)
    return RowParallelLinear(
        weights.at("o_proj"), config.heads * config.head_dim, config.width, own, bias
    )


class PagedAttention:
    """Self-attention on the cache, for a layer of any design. That layer must declare `state`.

    `kv_heads` are this rank's. With a `source`, it reads that earlier layer's keys and values.
    """

    def __init__(
        self,
        weights: Weights,
        layer: int,
        kv_heads: int,
        head_dim: int,
        *,
        window: int | None = None,
        two_way: bool = False,
        source: int | None = None,
    ) -> None:
        self._kernels, self._layer, self._window = weights.kernels, layer, window or 0
        self._two_way = two_way
        own = PagedState(kv_heads, head_dim, window or None, two_way)
        self.state: LayerState = own if source is None else SharedState(source, own)

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        batch: Batch,
        scale: float | None = None,
    ) -> Tensor:
        """From [rows, heads, head_dim], already rotated, to [rows, heads * head_dim].

        It stores the keys and values, which are None under a `source`.
        """
        self._store(keys, values, batch)
        return self._read(queries, batch, scale)

    def _table(self, batch: Batch) -> BlockTable:
        return batch.tables.get(self._layer) or BlockTable(batch.slots, batch.seen)

    def _store(self, keys: Tensor | None, values: Tensor | None, batch: Batch) -> None:
        if (keys is None or values is None) != isinstance(self.state, SharedState):
            raise ValueError("Give keys and values, unless the attention has a source.")
        table = self._table(batch)
        if table.two_way != self._two_way:
            raise ValueError(f"Layer {self._layer} must set its `state` to that of its attention.")
        if keys is not None and values is not None:
            self._kernels.write_kv(batch.caches[self._layer], keys, values, table.slots)

    def _read(
        self, queries: Tensor, batch: Batch, scale: float | None, rows: Tensor | None = None
    ) -> Tensor:
        """With `rows`, the queries are only those of the batch."""
        table = self._table(batch)
        seen = table.seen if rows is None else only_rows(table.seen, rows)
        scale = queries.shape[2] ** -0.5 if scale is None else scale
        window = 0 if table.windowed else self._window
        return self._kernels.attention(queries, batch.caches[self._layer], seen, scale, window)


class SelfAttention:
    """The projections, norms and rotation that `TextConfig` describes, around `PagedAttention`."""

    def __init__(self, weights: Weights, config: TextConfig, layer: int) -> None:
        if config.head_norms and config.interleaved_rope:
            raise StartupError("head_norms cannot be combined with interleaved_rope.")
        self._kernels, self._config, size = weights.kernels, config, config.head_dim
        heads, kv_heads = (len(weights.ranks.share(n)) for n in (config.heads, config.kv_heads))
        self._attend = PagedAttention(
            weights,
            layer,
            kv_heads,
            size,
            window=config.sliding_window,
            two_way=config.two_way_images,
            source=config.kv_source,
        )
        self.state = self._attend.state
        keys = kv_heads if config.kv_source is None else 0
        # The heads that the one product gives: gates, queries, keys and values.
        self._heads = [heads * config.output_gate, heads, keys, keys * (not config.keys_as_values)]
        self._qkv = load_qkv(
            weights,
            config.width,
            (config.heads, config.kv_heads),
            size,
            bias=config.attention_bias or config.qkv_bias,
            fused=config.fused_projections,
            interleaved=(config.rotary_dim or size) * config.interleaved_rope,
            projections=sum(map(bool, self._heads[1:])),
            gated=config.output_gate,
        )
        self._out = _load_output(weights, config, config.attention_bias)

        def norm(name: str, weight: float | None = None) -> RMSNorm:
            epsilon, offset = config.norm_epsilon, config.norm_offset * (weight is None)
            return RMSNorm(weights.at(name), size, epsilon, offset=offset, weight=weight)

        self._query_norm = norm("q_norm") if config.head_norms else None
        self._key_norm = norm("k_norm") if config.head_norms and keys else None
        self._value_norm = norm("v_norm", 1.0) if config.value_norm and keys else None
        for unused in () if keys else ("k_proj", "v_proj", "k_norm"):
            weights.skip(unused)

    def __call__(
        self, x: Tensor, batch: Batch, angles: Angles, *, add_to: Tensor | None = None
    ) -> Tensor:
        """Float32. With `add_to`, the result is added there in place."""
        return self._read(*self._store(x, batch, angles), batch, add_to=add_to)

    def _store(self, x: Tensor, batch: Batch, angles: Angles) -> tuple[Tensor, Tensor | None]:
        """Stores the keys and values, and returns the queries and any gates."""
        config, kernels = self._config, self._kernels
        heads = self._qkv(x).view(x.shape[0], -1, config.head_dim)
        keys = values = None
        if self._heads[2]:
            values = self._part(heads, 2 if config.keys_as_values else 3, self._value_norm)
            if config.keys_as_values and not (self._value_norm or self._key_norm):
                values = values.clone()  # the keys are about to turn in place
            keys = self._part(heads, 2, self._key_norm)
        queries = self._part(heads, 1, self._query_norm)
        if self._query_norm:
            for own in (queries,) if keys is None else (queries, keys):
                kernels.rotate(own, *angles)
        else:
            kernels.rotate(heads[:, self._heads[0] : sum(self._heads[:3])], *angles)
        if config.query_growth:
            queries.mul_(_query_growth(batch, *config.query_growth))
        self._attend._store(keys, values, batch)
        return queries, self._part(heads, 0, None).flatten(1) if config.output_gate else None

    def _read(
        self,
        queries: Tensor,
        gates: Tensor | None,
        batch: Batch,
        rows: Tensor | None = None,
        *,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """The result for all the batch's rows, or only for `rows`."""
        if rows is not None:
            queries, gates = queries[rows], None if gates is None else gates[rows]
        attended = self._attend._read(queries, batch, self._config.query_scale, rows)
        if gates is not None:
            attended = self._kernels.gate(attended, gates, "sigmoid")
        return self._out(attended, as_float=True, add_to=add_to)

    def _part(self, heads: Tensor, part: int, norm: RMSNorm | None) -> Tensor:
        """Normalising all heads costs less than copying some, which would split a recorded step."""
        if norm:
            heads = norm(heads.flatten(0, 1)).view(heads.shape)
        return heads.split_with_sizes(self._heads, 1)[part]


def _query_growth(batch: Batch, beta: float, length: int) -> Tensor:
    if (key := (beta, length)) not in batch._derived:
        stretches = batch.positions.div(length, rounding_mode="floor").float()
        batch._derived[key] = (stretches.log1p_() * beta + 1)[:, None, None]
    return batch._derived[key]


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
