"""A text decoder: embeddings, a stack of layers and an output layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from mmcore.checkpoint.adaptable import AdaptableLayers, AdaptedEmbedding, AdaptedLayer
from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore.layer_state import CrossState, LayerState, PagedState, SharedState
from mmcore.layers.attention import CrossAttention, SelfAttention
from mmcore.layers.basic import GatedMLP, RMSNorm
from mmcore.layers.batch import Angles, Batch, only_wanted
from mmcore.layers.rotary import Rotary
from mmcore.layers.vocabulary import Vocabulary, has_own_head
from mmcore_kernels.stored import Shard


class Layer(Protocol):
    """It may also have a `state`, a `LayerState`. Without one, it keeps every key and value."""

    @property
    def cross_attention(self) -> CrossAttention | None:
        """If set, the layer's KV cache holds images instead of text."""

    def __call__(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        """Add to the float32 residual stream in place."""


class _Attention(Protocol):
    @property
    def state(self) -> LayerState: ...

    def __call__(
        self, x: Tensor, batch: Batch, angles: Angles, *, add_to: Tensor | None = None
    ) -> Tensor: ...


class _FeedForward(Protocol):
    def __call__(
        self, x: Tensor, *, as_float: bool = False, add_to: Tensor | None = None
    ) -> Tensor: ...


class DecoderLayer:
    """`attention` and `mlp` take the places of `SelfAttention` and `GatedMLP`."""

    cross_attention = None

    def __init__(
        self,
        weights: Weights,
        config: TextConfig,
        index: int,
        *,
        attention: _Attention | None = None,
        mlp: _FeedForward | None = None,
    ) -> None:
        def norm(name: str) -> RMSNorm:
            return _norm(weights.at(f"{name}_layernorm"), config)

        self._attention_norm = norm("input")
        self._attention = attention or SelfAttention(weights.at("self_attn"), config, index)
        self._mlp_norm = norm("pre_feedforward" if config.post_norms else "post_attention")
        self._mlp = mlp or GatedMLP(
            weights.at("mlp"),
            config.width,
            config.mlp_width,
            config.activation,
            bias=config.mlp_bias,
            fused=config.fused_projections,
        )
        after = ("post_attention", "post_feedforward") if config.post_norms else ()
        self._post_norms = [norm(name) for name in after]

    def __call__(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        self._attend(hidden, batch, angles)
        self._feed_forward(hidden)

    def _attend(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        self._add(partial(self._attention, self._attention_norm(hidden), batch, angles), hidden)

    def _add(self, attend: Callable[..., Tensor], hidden: Tensor) -> None:
        if self._post_norms:
            self._post_norms[0](attend(), add_to=hidden)
        else:
            attend(add_to=hidden)

    def _store(self, hidden: Tensor, batch: Batch, angles: Angles) -> Callable[[Tensor], None]:
        """Does what later tokens need of every row. The function does the rest in place, for
        `hidden[batch.wanted]`.
        """
        attention = self._attention
        if type(attention) is not SelfAttention:
            self._attend(hidden, batch, angles)
            return self._feed_forward
        queries, gates = attention._store(self._attention_norm(hidden), batch, angles)

        def finish(wanted: Tensor) -> None:
            self._add(partial(attention._read, queries, gates, batch, batch.wanted), wanted)
            self._feed_forward(wanted)

        return finish

    def _feed_forward(self, hidden: Tensor) -> None:
        x = self._mlp_norm(hidden)
        if self._post_norms:
            self._post_norms[1](self._mlp(x, as_float=True), add_to=hidden)
        else:
            self._mlp(x, add_to=hidden)


def _norm(weights: Weights, config: TextConfig) -> RMSNorm:
    return RMSNorm(weights, config.width, config.norm_epsilon, offset=config.norm_offset)


def _declared_state(layer: Layer) -> LayerState | None:
    if isinstance(state := getattr(layer, "state", None), LayerState):
        return state
    if type(layer) is DecoderLayer:
        return layer._attention.state
    if isinstance(layer.cross_attention, CrossAttention):
        return layer.cross_attention._state
    return None


def _layer_states(layers: Sequence[Layer], heads: int, head_dim: int) -> list[LayerState]:
    """A layer that declares nothing may read any key through `Batch.seen`, so all are kept."""
    declared, whole = [*map(_declared_state, layers)], PagedState(heads, head_dim)
    states = [
        state or (CrossState(heads, head_dim) if layer.cross_attention else whole)
        for layer, state in zip(layers, declared, strict=True)
    ]
    if None not in declared:
        return states
    states = [whole if _is_within(state, whole) else state for state in states]
    inherited = [
        layer._attention.state
        for layer, state in zip(layers, declared, strict=True)
        if state is None
        and isinstance(layer, DecoderLayer)
        and isinstance(getattr(getattr(layer, "_attention", None), "state", None), LayerState)
    ]
    paged = [state for state in states if isinstance(state, PagedState)]
    if not all(_is_within(state, whole) for state in paged + inherited):
        raise StartupError(
            f"Layer {declared.index(None)} declares no `state`, but the layers do not all keep "
            f"plain keys of one shape. Set each layer's `state` to that of its attention."
        )
    return states


def _is_within(state: object, whole: PagedState) -> bool:
    return isinstance(state, PagedState) and replace(state, window=None) == whole


class Decoder:
    """`weights` holds embed_tokens, layers and norm; `head` holds the output layer's weight.

    `layer` builds each layer from its weights, its own config and its index.
    """

    # These are set if adapters are enabled.
    _adaptable: AdaptableLayers | None = None
    _adapted_embedding: AdaptedEmbedding | None = None
    _adapted_head: AdaptedLayer | None = None

    def __init__(
        self,
        weights: Weights,
        head: Weights,
        config: TextConfig,
        layer: Callable[[Weights, TextConfig, int], Layer] = DecoderLayer,
    ) -> None:
        weights, head = weights.sharded(), head.sharded()
        self.width, self._dtype, self._logit_cap = config.width, weights.dtype, config.logit_cap
        self.input_vocab_size = config.vocab_size + config.extra_embeddings
        self.output_vocab_size = config.vocab_size
        self._load_embeddings(weights.at("embed_tokens"), head, config)
        # Rounded to the model's dtype, as it was in training.
        self._scale = float(torch.tensor(config.embedding_scale, dtype=weights.dtype, device="cpu"))
        configs = [config.for_layer(index) for index in range(config.layers)]
        kinds = [
            (c.rotary_dim or c.head_dim, c.rope_theta, c.rope_scaling, list(c.rope_axes))
            for c in configs
        ]
        self._rotary_of = [kinds.index(kind) for kind in kinds]  # the first layer with the same
        self._rotaries = {i: Rotary(configs[i], weights.device) for i in set(self._rotary_of)}
        self._inner_columns = {
            layer: slice(place * config.width, (place + 1) * config.width)
            for place, layer in enumerate(config.inner_feature_layers)
        }
        self._layers = [layer(weights.at("layers").at(i), c, i) for i, c in enumerate(configs)]
        heads = len(weights.ranks.share(config.kv_heads))
        self.layer_states = _layer_states(self._layers, heads, config.head_dim)
        self._norm = _norm(weights.at("norm"), config)
        # The layers from here on leave nothing for later tokens.
        self._tail = 1 + max(
            index
            for index, state in [(-1, None), *enumerate(self.layer_states)]
            if type(state) not in (LayerState, SharedState) or index in self._inner_columns
        )

    def _splittable_layer(self) -> DecoderLayer | None:
        """The last layer that stores anything, if the rest of its work can be done apart."""
        last, inner = self._layers[self._tail - 1], self._tail - 1 in self._inner_columns
        return last if type(last) is DecoderLayer and not inner else None

    def _load_embeddings(self, weights: Weights, head: Weights, config: TextConfig) -> None:
        size, width = config.vocab_size, config.width
        tied = config.tied_embeddings and not config.extra_embeddings
        # A checkpoint may store a tied head anyway; as in transformers, a different one wins.
        tied = tied and not has_own_head(weights, head, size, width)
        self._embedding = self._head = Vocabulary(
            weights, self.input_vocab_size, width, embeds=True, scores=tied
        )
        if not tied:
            self._head = Vocabulary(head, size, width, embeds=False, scores=True)
        if adaptable := weights._adaptable:  # every rank adds the whole of these updates
            table, output = (own._prefix.removesuffix(".") for own in (weights, head))
            self._adaptable = adaptable
            self._adapted_embedding = AdaptedEmbedding(
                adaptable, table, self.input_vocab_size, width
            )
            self._adapted_head = AdaptedLayer(adaptable, in_decoder=True)
            self._adapted_head.add_parts([Shard(output, (size, width), range(size), range(width))])

    def embed(self, token_ids: Tensor) -> Tensor:
        """The float32 residual stream, into which the core then puts the images' rows."""
        rows = self._embedding.embed(token_ids)
        if self._adapted_embedding:
            self._adapted_embedding.add_rows(token_ids, rows)
        return rows if self._scale == 1 else rows.mul_(self._scale)

    def write_cross(self, rows: Tensor, caches: Sequence[Tensor], slots: Tensor) -> None:
        """Give an image's merged rows to every cross-attention layer."""
        rows = rows.to(self._dtype)
        for layer in self._layers:
            if layer.cross_attention:
                layer.cross_attention.write(rows, caches, slots)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Only the rows in `batch.wanted` are sure to have been through every layer."""
        layers, wanted = range(len(self._layers)), batch.wanted
        tail, last = layers[self._tail :], self._splittable_layer() if self._tail else None
        if wanted is None or not (last or tail):
            return self._run(layers, hidden, batch)
        whole = self._tail - bool(last)
        self._run(layers[:whole], hidden, batch)
        finish = last and last._store(hidden, batch, self._rotaries[self._rotary_of[whole]](batch))
        if len(wanted):
            own = hidden[wanted]
            with self._adaptable.narrowed(wanted) if self._adaptable else nullcontext():
                if finish:
                    finish(own)
                if tail:
                    self._run(tail, own, only_wanted(batch))
            hidden.index_copy_(0, wanted, own)
        return hidden

    def _run(self, layers: range, hidden: Tensor, batch: Batch) -> Tensor:
        angles = {first: rotary(batch) for first, rotary in self._rotaries.items()}
        for index in layers:
            self._layers[index](hidden, batch, angles[self._rotary_of[index]])
            if columns := self._inner_columns.get(index):
                for rows, features in batch.inner_features:
                    hidden.index_add_(0, rows, features[:, columns].float())
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits for some of the rows that `forward` returned."""
        x, adapted = self._norm(hidden), self._adapted_head
        logits = self._head.logits(x)
        if adapted and (parts := adapted.due(len(x))):
            adapted.add_updates(parts, x, logits)
        return self._capped(logits)

    def _capped(self, logits: Tensor) -> Tensor:
        cap = self._logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
