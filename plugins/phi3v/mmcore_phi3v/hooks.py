from __future__ import annotations

from collections.abc import Sequence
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
from mmcore_phi3v import images
from mmcore_phi3v.config import Config, read_config
from mmcore_phi3v.tokenizer import FIRST_MARKER, NumberedTokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from mmcore.layers import Model, Weights
    from mmcore_phi3v.model import PhiVision

MMCORE_API_VERSION = 1


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    named = checkpoint.config.get("model_type") == "phi3_v"
    if not (named or "Phi3VForCausalLM" in checkpoint.architectures):
        return None
    config = read_config(checkpoint)
    return Claim(
        family="phi3v",
        config=config,
        decoder=config.text,
        image_marker=FIRST_MARKER,
        image_settings=("num_crops",),
        stop_tokens=("<|end|>", "<|endoftext|>"),
        reference="golden.json",  # transformers has no class for it
    )


@hookimpl
def mmcore_load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return NumberedTokenizer(checkpoint, FIRST_MARKER)


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_phi3v.model import build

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
def mmcore_merge(
    config: Config, model: PhiVision, plan: ImagePlan, pieces: Sequence[Tensor]
) -> Tensor:
    from mmcore_phi3v.model import merge

    return merge(config, model, plan.layout, pieces)


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    size = config.vision.image_size
    # The overview is resized in floating point; the other crops are exact.
    crops = [np.zeros((size, size, 3), dtype) for dtype in (np.uint8, np.float32)]
    return Graphs(decode=True, encoder_pieces=crops)
