from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from mmcore.plugin import Checkpoint, Claim, Graphs, ImageOptions, ImagePlan, Pixels, hookimpl
from mmcore_llava_next import images
from mmcore_llava_next.config import Config, read_config

if TYPE_CHECKING:
    from torch import Tensor

    from mmcore.layers import Model, Weights
    from mmcore_llava_next.model import LlavaNext

MMCORE_API_VERSION = 1


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    named = "LlavaNextForConditionalGeneration" in checkpoint.architectures
    if not named and checkpoint.config.get("model_type") != "llava_next":
        return None
    config = read_config(checkpoint)
    return Claim(
        family="llava_next",
        config=config,
        decoder=config.text,
        image_marker=config.marker,
        stop_tokens=("<|im_end|>",),
        reference="LlavaNextForConditionalGeneration",
    )


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_llava_next.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(config: Config, width: int, height: int, options: ImageOptions) -> ImagePlan:
    return images.plan(config, (width, height), options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return images.cut(config, image, plan.layout)


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    return images.costliest(config, options)


@hookimpl
def mmcore_merge(
    config: Config, model: LlavaNext, plan: ImagePlan, pieces: Sequence[Tensor]
) -> Tensor:
    from mmcore_llava_next.model import merge

    return merge(config, model, plan.layout, pieces)


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    size = config.vision.image_size
    return Graphs(decode=True, encoder_pieces=[np.zeros((size, size, 3), np.uint8)])
