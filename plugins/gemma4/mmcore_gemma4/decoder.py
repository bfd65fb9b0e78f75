"""The text decoder. Each torch operation splits a recorded step, so constants go into norms."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from mmcore.layers import (
    Angles,
    Batch,
    Decoder,
    Embedding,
    Experts,
    GatedMLP,
    Linear,
    RMSNorm,
    SelfAttention,
    Weights,
    gate,
)
from mmcore.plugin import TextConfig
from mmcore_gemma4.config import Config


class Mixture:
    """Adds experts to the dense MLP's result. `exact` is the same layer, never quantised."""

    def __init__(self, weights: Weights, exact: Weights, config: Config) -> None:
        text, stated, router = config.text, config.stated, exact.at("router")
        width, epsilon, count = text.width, text.norm_epsilon, stated["num_experts"]
        scale = router.parameter("scale", (width,)) * width**-0.5
        self._router_norm = RMSNorm(router, width, epsilon, weight=scale)
        self._router = Linear.load(router.at("proj"), width, count)
        self._experts = Experts(
            weights.at("experts", "moe.experts"),  # the second is ModelOpt's
            width,
            stated["moe_intermediate_size"],
            count,
            stated["top_k_experts"],
            text.activation,
            expert_scales=router.parameter("per_expert_scale", (count,)),
        )
        self._after_dense, self._before, self._after = (
            RMSNorm(weights.at(f"{side}_feedforward_layernorm_{number}"), width, epsilon)
            for side, number in (("post", 1), ("pre", 2), ("post", 2))
        )

    def __call__(self, hidden: Tensor, dense: Tensor) -> Tensor:
        logits = self._router(self._router_norm(hidden), as_float=True)
        mixed = self._after(self._experts(self._before(hidden), logits), as_float=True)
        return self._after_dense(dense, add_to=mixed)


class Gemma4Layer:
    cross_attention = None

    def __init__(
        self, weights: Weights, text: TextConfig, index: int, config: Config, exact: Weights
    ) -> None:
        width, extra = text.width, config.stated["hidden_size_per_layer_input"]
        self._weights, self._index, self._activation = weights, index, text.activation
        self._attention = SelfAttention(weights.at("self_attn"), text, index)
        self.state = self._attention.state
        self._mlp = GatedMLP(weights.at("mlp"), width, text.mlp_width, text.activation)
        sparse = config.stated.get("enable_moe_block")
        self._mixture = Mixture(weights, exact, config) if sparse else None
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            RMSNorm(weights.at(f"{name}_layernorm"), width, text.norm_epsilon)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        scalar = weights.read("layer_scalar", (1,))  # multiplies the whole residual stream
        self._scalar = 1.0 if scalar.is_meta else float(scalar)
        if extra:
            self._gate = Linear.load(weights.at("per_layer_input_gate"), width, extra)
            self._project = Linear.load(weights.at("per_layer_projection"), extra, width)
            after = weights.at("post_per_layer_input_norm")
            self._after_input = RMSNorm(after, width, text.norm_epsilon)

    def __call__(self, hidden: Tensor, batch: Batch, angles: Angles) -> None:
        attended = self._attention(self._before_attention(hidden), batch, angles)
        self._after_attention(attended, add_to=hidden)
        fed = self._mlp(self._before_mlp(hidden), as_float=True)
        fed = self._mixture(hidden, fed) if self._mixture else fed
        self._after_mlp(fed, add_to=hidden, then_scale=self._scalar if batch.extra is None else 1)
        if batch.extra is not None:
            own = batch.extra[:, self._index]
            gated = gate(self._weights, own, self._gate(hidden.to(own.dtype)), self._activation)
            projected = self._project(gated, as_float=True)
            self._after_input(projected, add_to=hidden, then_scale=self._scalar)


class PerLayerInputs:
    """Gives each layer [rows, width] of its own, from the tokens and from the decoder's input."""

    def __init__(self, weights: Weights, config: Config) -> None:
        text, width = config.text, config.stated["hidden_size_per_layer_input"]
        shape = config.stated["vocab_size_per_layer_input"], text.layers * width
        # The table is up to half the model, so it is never widened beyond its stored dtype.
        table = weights.sharded().at("embed_tokens_per_layer")
        dtypes = weights.dtype, table.read("weight", shape, range(1)).dtype
        self._table = Embedding(replace(table, dtype=min(dtypes, key=lambda d: d.itemsize)), *shape)
        self._project = Linear.load(weights.at("per_layer_model_projection"), text.width, shape[1])
        # Dividing a norm's input by the root of the width is multiplying its epsilon by the width.
        scale = weights.parameter("per_layer_projection_norm.weight", (width,)) * 0.5**0.5
        self._norm = RMSNorm(weights, width, text.norm_epsilon * text.width, weight=scale)
        self._width, self._dtype = width, weights.dtype

    def __call__(self, hidden: Tensor, ids: Tensor) -> Tensor:
        width = self._width
        projected = self._project(hidden.to(self._dtype), as_float=True).view(-1, width)
        inputs = self._norm(projected, as_float=True)
        inputs.add_(self._table(ids).view(-1, width), alpha=(width / 2) ** 0.5)
        return inputs.to(self._dtype).view(len(hidden), -1, width)


class Gemma4Decoder(Decoder):
    def __init__(self, weights: Weights, head: Weights, config: Config) -> None:
        def layer(own: Weights, text: TextConfig, index: int) -> Gemma4Layer:
            return Gemma4Layer(own, text, index, config, weights.at("layers").at(index))

        super().__init__(weights, head, config.text, layer)
        has_inputs = config.stated["hidden_size_per_layer_input"]
        self._inputs = PerLayerInputs(weights, config) if has_inputs else None
        # The placeholders of images, video and audio have the pad token's embeddings.
        ids = torch.arange(config.text.vocab_size, dtype=torch.int32)
        for kind in config.token_ids.keys() - {"boi", "eoi"}:
            ids.masked_fill_(ids == config.token_ids[kind], config.stated.get("pad_token_id") or 0)
        self._embedded_as = ids.to(weights.device)

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(self._embedded_as.index_select(0, token_ids))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        if self._inputs:
            ids = self._embedded_as.index_select(0, batch.token_ids)
            batch = replace(batch, extra=self._inputs(hidden, ids))
        return super().forward(hidden, batch)
