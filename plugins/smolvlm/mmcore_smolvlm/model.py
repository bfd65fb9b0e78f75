from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.layers import Decoder, Linear, Model, SiglipTower, Stages, Weights, normalise
from mmcore_smolvlm.config import Config


class TileEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._config = config
        self._tower = SiglipTower(weights.at("vision_model"), config.vision)
        self._project = Linear.load(
            weights.at("connector.modality_projection.proj"),
            config.vision.width * config.shuffle**2,
            config.text.width,
        )

    def __call__(self, tiles: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        config = self._config
        patches = yield from self._tower(
            normalise(torch.stack(list(tiles)), config.mean, config.std)
        )
        side = config.vision.side // config.shuffle
        squares = patches.view(len(tiles), side, config.shuffle, side, -1).transpose(2, 3)
        rows = self._project(squares.reshape(len(tiles) * config.tile_tokens, -1))
        return torch.split(rows, config.tile_tokens)


def build(config: Config, weights: Weights) -> Model:
    decoder = Decoder(weights.at("model.text_model"), weights.at("lm_head"), config.text)
    return Model(decoder, TileEncoder(weights.at("model"), config))
