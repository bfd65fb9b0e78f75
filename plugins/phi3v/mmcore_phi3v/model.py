from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcore.layers import MLP, ClipTower, Decoder, Model, Stages, Weights, normalise
from mmcore_phi3v.config import Config
from mmcore_phi3v.images import Layout


@dataclass(kw_only=True)
class PhiVision(Model):
    """The separators are projected at each merge, since an adapter may change the projector."""

    separators: Tensor  # one ends a row, and one lies between the grid and the overview
    project: MLP


class CropEncoder:
    def __init__(self, tower: ClipTower, project: MLP, config: Config) -> None:
        self._tower, self._project, self._config = tower, project, config

    def __call__(self, crops: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        config, side = self._config, self._config.side
        patches = yield from self._tower(
            torch.stack([normalise(crop, config.mean, config.std) for crop in crops])
        )
        squares = patches.view(len(crops), side, 2, side, -1).transpose(2, 3)
        return torch.split(self._project(squares.reshape(len(crops) * side**2, -1)), side**2)


def build(config: Config, weights: Weights) -> PhiVision:
    text, images = weights.at("model"), weights.at("model.vision_embed_tokens")
    # The embeddings have a second name, and a saved checkpoint may keep either or both.
    if images.has("wte") and not text.has("embed_tokens"):
        text = text.renamed({"embed_tokens": "vision_embed_tokens.wte"})
    images.skip("wte")
    decoder = Decoder(text, weights.at("lm_head"), config.text)
    tower = ClipTower(images.at("img_processor"), config.vision, config.feature_layer)
    merged, width = 4 * config.vision.width, config.text.width
    project = MLP.load(
        images.at("img_projection"), (merged, width, width), "gelu", names=("0", "2")
    )
    separators = [
        images.parameter(name, shape, weights.dtype).view(1, merged)
        for name, shape in (("sub_GN", (1, 1, 1, merged)), ("glb_GN", (1, 1, merged)))
    ]
    encoder = CropEncoder(tower, project, config)
    return PhiVision(decoder, encoder, separators=torch.cat(separators), project=project)


def merge(config: Config, model: PhiVision, layout: Layout, pieces: Sequence[Tensor]) -> Tensor:
    row_end, divider = model.project(model.separators).chunk(2)

    def stitched(crops: Sequence[Tensor], columns: int) -> Tensor:
        side, width = config.side, model.decoder.width
        cells = torch.stack(list(crops)).view(-1, columns, side, side, width)
        rows = cells.transpose(1, 2).reshape(-1, columns * side, width)
        return torch.cat([rows, row_end.expand(len(rows), 1, width)], dim=1).flatten(0, 1)

    parts = [stitched(pieces[:-1], layout.columns), divider, stitched(pieces[-1:], 1)]
    return torch.cat(parts[::-1] if config.overview_first else parts)
