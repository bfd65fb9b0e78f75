"""A checkpoint's multi-token head, which drafts the tokens after the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore.layers.basic import Linear
from mmcore.layers.batch import Batch
from mmcore.layers.decoder import Decoder, DecoderLayer, Layer, _layer_states, _norm
from mmcore.layers.rotary import Rotary
from mmcore.log import logger

BuildLayer = Callable[[Weights, TextConfig, int], Layer]


class DraftHead:
    """From the hidden state at position i and the embedding of token i + 1, predicts token i + 2.

    `weights` holds pre_fc_norm_embedding, pre_fc_norm_hidden, fc, layers.0 and norm. The embedding
    and the output layer are the decoder's. `layer` is as in `Decoder`, and is given the index that
    follows the decoder's last.
    """

    _prefix = ""  # of its tensors' names

    def __init__(
        self,
        weights: Weights,
        decoder: Decoder,
        config: TextConfig,
        layer: BuildLayer = DecoderLayer,
    ) -> None:
        # No adapter changes the head, so that one graph drafts for every request.
        weights, config = replace(weights.sharded(), _adaptable=None), replace(config, by_layer=())
        self._decoder, self._prefix = decoder, weights._prefix
        self._embedding_norm = _norm(weights.at("pre_fc_norm_embedding"), config)
        self._previous_norm = _norm(weights.at("pre_fc_norm_hidden"), config)
        self._join = Linear.load(weights.at("fc"), 2 * config.width, config.width)
        self._layer = layer(weights.at("layers").at(0), config, len(decoder.layer_states))
        self._norm = _norm(weights.at("norm"), config)
        self._rotary = Rotary(config, weights.device)
        heads = len(weights.ranks.share(config.kv_heads))
        self.layer_states = _layer_states([self._layer], heads, config.head_dim)

    @classmethod
    def load(
        cls,
        weights: Weights,
        decoder: Decoder,
        config: TextConfig,
        layer: BuildLayer = DecoderLayer,
    ) -> DraftHead | None:
        """None if the engine wants no head, or the checkpoint has none, or it cannot be built.

        In every case, all the tensors under `weights` count as used.
        """
        name = weights._prefix.removesuffix(".")
        replace(weights, _prefix="", _stored_names={}).skip(name)
        if not (weights.wants_draft_head and weights.has("layers")):
            return None
        try:
            head = cls(weights, decoder, config, layer)
        except StartupError as error:
            warn_of_no_head(str(error))
            return None
        head._prefix = weights._prefix
        return head

    def from_decoder(self, hidden: Tensor) -> Tensor:
        """Turns rows that `Decoder.forward` returned into `previous`."""
        return self._decoder._norm(hidden)

    def forward(self, embeddings: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        """The row at position i has the decoder's input for token i + 1, and the state of i.

        Every row's keys are stored. Returns the rows in `batch.wanted`, or all if that is None.
        They go to `logits`, and are `previous` at the next position.
        """
        joined = torch.cat([self._embedding_norm(embeddings), self._previous_norm(previous)], 1)
        hidden, wanted = self._join(joined, as_float=True), batch.wanted
        layer, angles = self._layer, self._rotary(batch)
        if wanted is not None and type(layer) is DecoderLayer:
            finish = layer._store(hidden, batch, angles)
            hidden = hidden[wanted]
            if len(wanted):
                finish(hidden)
        else:
            layer(hidden, batch, angles)
            hidden = hidden if wanted is None else hidden[wanted]
        return self._norm(hidden) if len(hidden) else previous[:0]

    def logits(self, rows: Tensor) -> Tensor:
        """Float32 logits for rows that `forward` returned."""
        return self._decoder._capped(self._decoder._head.logits(rows))


def warn_of_no_head(why: str) -> None:
    logger.warning("The multi-token head will not draft, which changes only the speed. %s", why)
