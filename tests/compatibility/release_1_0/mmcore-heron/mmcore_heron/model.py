"""The model. Each layer takes its tensors from `weights`, by name, as it is built."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mmcore.layers import MLP, Decoder, Model, SiglipTower, Stages, Weights, normalise
from torch import Tensor

from mmcore_heron.config import Config


class Encoder:
    def __init__(self, config: Config, weights: Weights) -> None:
        self._config = config
        self._tower = SiglipTower(weights.at("tower"), config.vision)
        widths = config.vision.width, config.text.width, config.text.width
        self._projector = MLP.load(weights.at("projector"), widths, "gelu")

    def __call__(self, tiles: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        """The tiles may be of different requests. Each `yield` lets decoding go on meanwhile."""
        pixels = normalise(torch.stack(list(tiles)), self._config.mean, self._config.std)
        patches = yield from self._tower(pixels)
        return self._projector(patches.flatten(0, 1)).chunk(len(tiles))


def build(config: Config, weights: Weights) -> Model:
    text = weights.at("language_model")
    decoder = Decoder(text.at("model"), text.at("lm_head"), config.text)
    return Model(decoder, Encoder(config, weights))


def merge(tiles: Sequence[Tensor]) -> Tensor:
    """One row for each of the plan's feature positions. The tiles are cached: leave them as is."""
    return torch.cat(list(tiles))
