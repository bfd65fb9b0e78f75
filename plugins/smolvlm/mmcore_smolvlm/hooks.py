from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from mmcore.plugin import (
    Checkpoint,
    Claim,
    Graphs,
    ImageOptions,
    ImagePlan,
    Pixels,
    Tokenizer,
    hookimpl,
)
from mmcore_smolvlm import images
from mmcore_smolvlm.config import IMAGE_DEFAULTS, Config, read_config

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 4
_CLASS_NAMES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    name = _CLASS_NAMES.get(str(checkpoint.config.get("model_type")))
    if name is None:
        return None
    config = read_config(checkpoint)
    return Claim(
        family="smolvlm",
        config=config,
        decoder=config.text,
        image_marker=images.MARKER,
        image_settings=tuple(IMAGE_DEFAULTS),
        reference=f"{name}ForConditionalGeneration",
    )


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_smolvlm.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(
    config: Config, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    return images.plan(config, tokenizer, (width, height), options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return images.cut(config, image, plan.layout)


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    return [images.costliest(config, options)]


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    size = config.vision.image_size
    return Graphs(decode=True, encoder_pieces=[np.zeros((size, size, 3), np.uint8)])
