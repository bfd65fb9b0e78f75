"""Calls a plugin's hooks one at a time, without starting an engine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mmcore.args import EngineArgs
from mmcore.family import Family, Source
from mmcore.plugin import (
    Checkpoint,
    Claim,
    ImageOptions,
    ImagePlan,
    Pixels,
    Tokenizer,
    VideoInfo,
    VideoOptions,
    VideoPlan,
)

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mmcore.layers import Model, Weights


class BoundPlugin:
    """The installed plugin that claims a checkpoint. `settings` are the fields of `EngineArgs`.

    Each result is checked as the engine would check it. Only `build_model` reads weights.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        args = EngineArgs(model=os.fspath(model), **settings)
        self._family = Family(args, Source.locate(args))
        self._wants_head = "mtp" in args._speculation.sources

    @property
    def checkpoint(self) -> Checkpoint:
        return self._family.checkpoint

    @property
    def claim(self) -> Claim:
        return self._family.claim

    @property
    def tokenizer(self) -> Tokenizer:
        return self._family.tokenizer

    @property
    def stop_token_ids(self) -> frozenset[int]:
        return self._family.stop_token_ids

    def plan_image(self, width: int, height: int, options: ImageOptions | None = None) -> ImagePlan:
        """`options` are a request's: their settings go over the engine's `mm_processor_kwargs`."""
        options = options or ImageOptions()
        merged = self._family.image_options(options.low_detail, options.settings)
        return self._family.plan_image(width, height, replace(options, settings=merged.settings))

    def cut_image(self, image: Image, plan: ImagePlan) -> Sequence[Pixels]:
        return self._family.cut_image(image, plan)

    def sample_frames(self, video: VideoInfo, options: VideoOptions | None = None) -> Sequence[int]:
        return self._family.sample_frames(video, self._video_options(options))

    def plan_video(
        self, video: VideoInfo, frames: Sequence[int], options: VideoOptions | None = None
    ) -> VideoPlan:
        return self._family.plan_video(video, frames, self._video_options(options))

    def cut_frames(self, frames: Sequence[Image], plan: ImagePlan) -> Sequence[Pixels]:
        return self._family.cut_frames(frames, plan)

    def _video_options(self, options: VideoOptions | None) -> VideoOptions:
        options = options or VideoOptions()
        asked = {**options.settings, "fps": options.fps, "num_frames": options.num_frames}
        return replace(self._family.video_options(options.low_detail, asked), scale=options.scale)

    def dummy_images(self) -> Sequence[Image]:
        return self._family.dummy_images()

    def build_model(self) -> Model:
        """Build the model from the checkpoint's weights, on the CPU and in float32."""
        from mmcore.testing.dequantised import open_weights

        return self._build(open_weights(self.checkpoint, self.claim.weights_file))

    def build_on_meta(self, shapes: Mapping[str, Sequence[int]]) -> Model:
        """Build the model in bfloat16 on torch's meta device, where any size takes no memory.

        Raises `StartupError` unless it takes exactly the tensors in `shapes`, which is by name.
        """
        import torch

        from mmcore.layers import Weights
        from mmcore_kernels.reference import ReferenceKernels

        kernels = ReferenceKernels(torch.device("meta"))
        return self._build(Weights(_MetaTensors(shapes), kernels, torch.bfloat16))

    def _build(self, weights: Weights) -> Model:
        return self._family.build_model(replace(weights, wants_draft_head=self._wants_head))

    def encode(self, model: Model, pieces: Sequence[Pixels]) -> Sequence[Tensor]:
        """Run the encoder to its end on one batch of pieces, and return the rows of each."""
        import torch

        from mmcore.layers.model import run_to_end

        if model.encoder is None:
            raise ValueError("The model has no encoder. Give one to Model in mmcore_build_model.")
        return run_to_end(model.encoder([torch.tensor(piece) for piece in pieces]))

    def merge(self, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]) -> Tensor:
        return self._family.merge(model, plan, pieces)


class _MetaTensors:
    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        import torch

        return torch.empty(shape, dtype=torch.bfloat16, device="meta")[part]
