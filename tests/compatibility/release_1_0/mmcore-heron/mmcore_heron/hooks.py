"""What mmcore calls. Every process imports this, so torch is imported only where it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from mmcore.plugin import Checkpoint, Claim, Graphs, ImageOptions, ImagePlan, Pixels, hookimpl
from PIL.Image import Image

from mmcore_heron import images
from mmcore_heron.config import MARKER, MODEL_TYPE, Config, read_config

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights
    from torch import Tensor

MMCORE_API_VERSION = 1


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    if checkpoint.config.get("model_type") != MODEL_TYPE:
        return None
    config = read_config(checkpoint)
    return Claim(
        family="heron",
        config=config,
        decoder=config.text,
        image_marker=MARKER,
        reference="golden.json",  # or the name of a transformers class
    )


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_heron.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(config: Config, width: int, height: int, options: ImageOptions) -> ImagePlan:
    return images.plan(config, width, height, options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return images.cut(config, image, plan)


@hookimpl
def mmcore_dummy_images(config: Config) -> list[Image]:
    return [images.costliest(config)]


@hookimpl
def mmcore_merge(pieces: Sequence[Tensor]) -> Tensor:
    from mmcore_heron.model import merge

    return merge(pieces)


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    tile = config.vision.image_size
    return Graphs(decode=True, encoder_pieces=[np.zeros((tile, tile, 3), np.uint8)])
