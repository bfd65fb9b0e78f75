"""transformers is imported only inside the hooks, so that other families never wait for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL.Image import Image

from mmcore.plugin import (
    Checkpoint,
    Claim,
    Graphs,
    ImageOptions,
    ImagePlan,
    Pixels,
    Probe,
    ThinkingFormat,
    Tokenizer,
    ToolFormat,
    hookimpl,
)
from mmcore_transformers import formats
from mmcore_transformers.tokenizer import MarkerTokenizer

if TYPE_CHECKING:
    from mmcore.layers import Weights
    from mmcore_transformers.config import Config
    from mmcore_transformers.model import ServedModel

MMCORE_API_VERSION = 3


@hookimpl
def mmcore_is_fallback() -> bool:
    return True


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    if not isinstance(checkpoint.config.get("model_type"), str):
        return None
    from mmcore_transformers.config import read_config

    if (config := read_config(checkpoint)) is None:
        return None
    return Claim(
        family="transformers",
        config=config,
        decoder=config.text,
        image_marker=config.images.marker if config.images else None,
        image_settings=config.images.settings if config.images else (),
        reference=type(config.skeleton).__name__,
    )


@hookimpl
def mmcore_load_tokenizer(config: Config, checkpoint: Checkpoint) -> Tokenizer | None:
    return MarkerTokenizer(checkpoint, config.images) if config.images else None


@hookimpl
def mmcore_build_model(config: Config, weights: Weights) -> ServedModel:
    from mmcore_transformers.model import build

    return build(config, weights)


@hookimpl
def mmcore_plan_image(config: Config, width: int, height: int, options: ImageOptions) -> ImagePlan:
    assert config.images
    return config.images.plan((width, height), options)


@hookimpl
def mmcore_cut_image(config: Config, image: Image, plan: ImagePlan) -> list[Pixels]:
    assert config.images
    return [config.images.cut(image, plan)]


@hookimpl
def mmcore_dummy_images(config: Config, options: ImageOptions) -> list[Image]:
    assert config.images
    return config.images.costliest(options)


@hookimpl
def mmcore_probes(
    config: Config, model: ServedModel, options: ImageOptions | None
) -> Sequence[Probe]:
    from mmcore_transformers.probes import make_probes

    return make_probes(config, model.parts, options)


@hookimpl
def mmcore_graphs(config: Config) -> Graphs:
    return Graphs(decode=config.can_capture)


@hookimpl
def mmcore_tool_format(config: Config, tokenizer: Tokenizer) -> ToolFormat | None:
    return formats.tool_format(tokenizer, config.template)


@hookimpl
def mmcore_thinking_format(config: Config, tokenizer: Tokenizer) -> ThinkingFormat | None:
    return formats.thinking_format(tokenizer, config.template)
