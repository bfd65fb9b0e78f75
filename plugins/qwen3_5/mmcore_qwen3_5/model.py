from __future__ import annotations

from functools import partial

from mmcore.layers import (
    Decoder,
    DecoderLayer,
    DraftHead,
    GatedDeltaNet,
    MergingTower,
    Model,
    SparseMLP,
    Weights,
)
from mmcore.plugin import TextConfig
from mmcore_qwen3_5.config import Config


def build(config: Config, weights: Weights) -> Model:
    text, layer = weights.at("model", ""), partial(_layer, config)
    while text.has("language_model"):  # some versions of transformers save this level three times
        text = text.at("language_model")
    model = Model(Decoder(text, weights.at("lm_head"), config.text, layer))
    towers = "model.visual", "visual", "model.language_model.visual"
    if config.tower:
        model.encoder = MergingTower(weights.at(*towers), config.tower)
        model.reentrant_encoder = True
    else:
        for name in towers:
            weights.skip(name)
    # Its layer has full attention. If there are several, vLLM too drafts with only the first.
    model.draft_head = DraftHead.load(weights.at("mtp"), model.decoder, config.text, layer)
    return model


def _layer(config: Config, weights: Weights, text: TextConfig, index: int) -> DecoderLayer:
    net, attention, mlp = config.delta_net, None, None
    if index in net.layers:
        attention = GatedDeltaNet(
            weights.at("linear_attn"),
            text,
            index,
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_dim=net.key_dim,
            value_dim=net.value_dim,
            taps=net.taps,
        )
    if experts := config.experts:
        mlp = SparseMLP(
            weights.at("mlp"),
            text.width,
            experts.width,
            experts.count,
            experts.top_k,
            text.activation,
            shared_hidden=experts.shared_width,
        )
    return DecoderLayer(weights, text, index, attention=attention, mlp=mlp)
