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
    ToolFormat,
    hookimpl,
)
from mmcore_mllama import images, tools
from mmcore_mllama.config import Config, read_config

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 1


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    if checkpoint.config.get("model_type") != "mllama":
        return None
    config = read_config(checkpoint)
    return Claim(
        family="mllama",
        config=config,
        decoder=config.text,
        image_marker=images.MARKER,
        stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
        reference="golden_meta_rule.json",  # transformers departs from Meta's code
    )


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> Model:
    from mmcore_mllama.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(
    config: Config, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    token_id = tokenizer.token_id(images.MARKER)
    assert token_id is not None  # a tokenizer without it does not load
    return images.plan(config, token_id, (width, height), options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    return [images.cut(config, image, plan.layout)]


@hookimpl
def mmcore_dummy_images(config: Config) -> list[Image]:
    return [images.costliest(config)]


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    size = config.vision.image_size
    # The grid decides what attends to what, so each has a graph. Images are encoded singly.
    grids = [np.zeros((*grid, size, size, 3), np.uint8) for grid in config.grids]
    return Graphs(decode=True, encoder_pieces=grids, encoder_batch_sizes=[1])


@hookimpl
def mmcore_tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    return tools.tool_format(tokenizer)
