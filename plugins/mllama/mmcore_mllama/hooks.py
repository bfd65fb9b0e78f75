from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from PIL.Image import Image

from mmcore.plugin import (
    ChatOptions,
    Checkpoint,
    Claim,
    Encoded,
    Graphs,
    HubTokenizer,
    ImageOptions,
    ImagePlan,
    InvalidRequest,
    Message,
    Pixels,
    Tokenizer,
    hookimpl,
)
from mmcore_mllama import images
from mmcore_mllama.config import Config, read_config

if TYPE_CHECKING:
    from torch import Tensor

    from mmcore.layers import Model, Weights


class _Tokenizer(HubTokenizer):
    def encode_chat(self, messages: Sequence[Message], options: ChatOptions) -> Encoded:
        """Early templates refuse system text beside an image; it then opens the user's turn."""
        try:
            return super().encode_chat(messages, options)
        except InvalidRequest:
            has_image = any(part["type"] == "image" for m in messages for part in m["content"])
            if not (has_image and messages[0]["role"] == "system"):
                raise
        opening = list(takewhile(lambda message: message["role"] == "system", messages))
        rest, gap = list(messages[len(opening) :]), {"type": "text", "text": "\n\n"}
        if rest and rest[0]["role"] == "user":
            opening.append(rest.pop(0))
        parts = [part for message in opening for part in (gap, *message["content"])][1:]
        return super().encode_chat([{"role": "user", "content": parts}, *rest], options)


@hookimpl
def mmcore_families() -> list[str]:
    return ["mllama"]


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    if checkpoint.config.get("model_type") != "mllama":
        return None
    config = read_config(checkpoint)
    return Claim(
        family="mllama",
        api_version=1,
        config=config,
        max_length=config.text.max_length,
        image_marker=images.MARKER,
        stop_token_ids=config.stop_token_ids,
    )


@hookimpl
def mmcore_load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return _Tokenizer(checkpoint, images.MARKER)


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
def mmcore_merge(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0]


@hookimpl
def mmcore_graphs() -> Graphs:
    return Graphs(decode=True)
