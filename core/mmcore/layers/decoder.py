"""A Llama-style text decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.weights import Weights
from mmcore.layer_state import CrossState, KVState, PagedState
from mmcore.layers.attention import Angles, Batch, CrossAttention, SelfAttention
from mmcore.layers.basic import GatedMLP, RMSNorm
from mmcore.layers.rotary import Rotary
from mmcore.layers.vocabulary import Vocabulary, has_own_head


class Layer(Protocol):
    @property
    def cross_attention(self) -> CrossAttention | None:
        """If set, the layer's KV cache holds images instead of text."""

    def __call__(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        """Add to the float32 residual stream in place."""


class DecoderLayer:
    cross_attention = None

    def __init__(self, weights: Weights, config: TextConfig, index: int) -> None:
        width, epsilon = config.width, config.norm_epsilon
        self._attention_norm = RMSNorm(weights.at("input_layernorm"), width, epsilon)
        self._attention = SelfAttention(weights.at("self_attn"), config, index)
        self._mlp_norm = RMSNorm(weights.at("post_attention_layernorm"), width, epsilon)
        self._mlp = GatedMLP(
            weights.at("mlp"),
            width,
            config.mlp_width,
            config.activation,
            bias=config.mlp_bias,
            fused=config.fused_projections,
        )

    def __call__(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        self._attention(self._attention_norm(hidden), batch, angles, add_to=hidden)
        self._mlp(self._mlp_norm(hidden), add_to=hidden)


def _declared_state(layer: Layer, heads: int, head_dim: int) -> KVState:
    """What a layer keeps between steps. A plugin's own code may read any key, so all are kept."""
    if type(layer) is DecoderLayer:
        return layer._attention._state
    if isinstance(layer.cross_attention, CrossAttention):
        return layer.cross_attention._state
    return (CrossState if layer.cross_attention else PagedState)(heads, head_dim)


class Decoder:
    """`weights` holds embed_tokens, layers and norm; `head` holds the output layer's weight.

    `layer` builds each layer from its weights and index.
    """

    def __init__(
        self,
        weights: Weights,
        head: Weights,
        config: TextConfig,
        layer: Callable[[Weights, TextConfig, int], Layer] = DecoderLayer,
    ) -> None:
        weights, head = weights.sharded(), head.sharded()
        self.width, self._dtype = config.width, weights.dtype
        self.input_vocab_size = config.vocab_size + config.extra_embeddings
        self.output_vocab_size = config.vocab_size
        self._load_embeddings(weights.at("embed_tokens"), head, config)
        self._rotary = Rotary(config, weights.device)
        self._inner_columns = {
            layer: slice(place * config.width, (place + 1) * config.width)
            for place, layer in enumerate(config.inner_feature_layers)
        }
        self._layers = [layer(weights.at("layers").at(i), config, i) for i in range(config.layers)]
        heads = len(weights.ranks.share(config.kv_heads))
        self._states = [_declared_state(one, heads, config.head_dim) for one in self._layers]
        self._norm = RMSNorm(weights.at("norm"), config.width, config.norm_epsilon)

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

    def embed(self, token_ids: Tensor) -> Tensor:
        """The float32 residual stream, into which the core then puts the images' rows."""
        return self._embedding.embed(token_ids)

    def write_cross(self, rows: Tensor, caches: Sequence[Tensor], slots: Tensor) -> None:
        """Give an image's merged rows to every cross-attention layer."""
        rows = rows.to(self._dtype)
        for layer in self._layers:
            if layer.cross_attention:
                layer.cross_attention.write(rows, caches, slots)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        angles = self._rotary(batch)
        for index, layer in enumerate(self._layers):
            layer(hidden, batch, angles)
            if columns := self._inner_columns.get(index):
                for rows, features in batch.inner_features:
                    hidden.index_add_(0, rows, features[:, columns].float())
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits for some of the rows that `forward` returned."""
        return self._head.logits(self._norm(hidden))
