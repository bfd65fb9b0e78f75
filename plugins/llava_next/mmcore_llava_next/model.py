from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcore.layers import MLP, ClipTower, Decoder, Model, Stages, Weights, normalise
from mmcore_llava_next.config import Config
from mmcore_llava_next.images import Layout


@dataclass(kw_only=True)
class LlavaNext(Model):
    newline: Tensor


class TileEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._config = config
        self._tower = ClipTower(weights.at("vision_tower"), config.vision, config.feature_layer)
        self._project = MLP.load(
            weights.at("multi_modal_projector"),
            (config.vision.width, config.text.width, config.text.width),
            config.projector_activation,
            names=("linear_1", "linear_2"),
            bias=config.projector_bias,
        )

    def __call__(self, tiles: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        config = self._config
        patches = yield from self._tower(
            normalise(torch.stack(list(tiles)), config.mean, config.std)
        )
        return torch.split(self._project(patches.flatten(0, 1)), config.vision.side**2)


def build(config: Config, weights: Weights) -> LlavaNext:
    # transformers has since moved all but the head under "model", and dropped the decoder's level.
    body, head = weights.at("model", ""), weights.at("language_model.lm_head", "lm_head")
    return LlavaNext(
        Decoder(body.at("language_model").at("model", ""), head, config.text),
        TileEncoder(body, config),
        newline=body.parameter("image_newline", (config.text.width,), weights.dtype),
    )


def merge(config: Config, model: LlavaNext, layout: Layout, pieces: Sequence[Tensor]) -> Tensor:
    overview, *tiles = pieces
    side, width = config.vision.side, config.text.width
    merged = overview.new_empty(len(overview) + layout.rows * (layout.columns + 1), width)
    merged[: len(overview)] = overview
    lines = merged[len(overview) :].view(layout.rows, layout.columns + 1, width)
    lines[:, -1] = model.newline
    top = (layout.tiles_down * side - layout.rows) // 2
    left = (layout.tiles_across * side - layout.columns) // 2
    # Each tile goes straight to its place, because this runs for every prefill chunk.
    for index, tile in enumerate(tiles):
        down, across = divmod(index, layout.tiles_across)
        to_rows, from_rows = _overlap(down * side - top, side, layout.rows)
        to_columns, from_columns = _overlap(across * side - left, side, layout.columns)
        lines[to_rows, to_columns] = tile.view(side, side, width)[from_rows, from_columns]
    return merged


def _overlap(start: int, side: int, kept: int) -> tuple[slice, slice]:
    """What a tile that begins at line `start` shares with the kept lines: in them, and in it."""
    first = max(start, 0)
    stop = max(first, min(start + side, kept))
    return slice(first, stop), slice(first - start, stop - start)
