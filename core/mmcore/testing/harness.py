"""What the checks share: the claimed checkpoint, and one model in memory."""

from __future__ import annotations

import gc
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.family import Family, Source
from mmcore.layers import Encoder, Model, Weights
from mmcore.layers.model import run_to_end
from mmcore.plugin import ImagePlan, Pixels, VideoOptions, VideoPlan
from mmcore.testing.clips import Clip
from mmcore.testing.pictures import Picture
from mmcore.testing.tracing import WeightTrace
from mmcore.testing.verdicts import ENCODER, MODEL, Failure, HookTracker, Skipped
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.startup import Worker, start_worker
from mmcore_kernels import Kernels
from mmcore_kernels.capture_safety import upload

SLOW = 20  # step timeouts allowed for loading a model, or for one that reports no progress
_SEQUENCES = 8
# Of the sources of drafts, only a head is the plugin's own.
_DRAFTING = {"method": ["mtp"], "adaptive": False}


@dataclass(frozen=True)
class Built:
    model: Model
    kernels: Kernels
    trace: WeightTrace
    encoded: dict[Hashable, Tensor] = field(default_factory=dict)


class _WatchedFamily(Family):
    """Keeps what the worker builds and merges."""

    built: Built | None = None
    merged: list[Tensor] | None = None  # while it is a list: the first channel of each merge

    def merge(self, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]) -> Tensor:
        rows = super().merge(model, plan, pieces)
        if self.merged is not None:
            self.merged.append(rows[:, 0].to("cpu", copy=True))
        return rows

    def build_model(self, weights: Weights) -> Model:
        trace = WeightTrace(weights)
        with trace.building() as traced:
            model = super().build_model(traced)
        self.built = Built(model, weights.kernels, trace)
        return model


class Harness:
    """Calls the plugin under a HookTracker, so that every error has a hook and an input."""

    def __init__(self, args: EngineArgs, track: HookTracker) -> None:
        self.asked, self.track = args, track
        self.args = replace(
            args,
            dtype="float32",
            quantization=None,
            max_image_tokens=None,
            enforce_eager=True,
            max_logprobs=-1,
            max_num_seqs=args.max_num_seqs or _SEQUENCES,
            tensor_parallel_size=1,
            data_parallel_size=1,
            speculative_config=_DRAFTING if args._speculation.sources else "none",
            spec_method=None,
            spec_model=None,
            spec_tokens=None,
        )
        self.source = Source.locate(self.args)
        self._started: Worker | Failure | None = None

    @cached_property
    def family(self) -> _WatchedFamily:
        with self.track("mmcore_claim", "the checkpoint's config"):
            family = _WatchedFamily(self.args, self.source)
        with self.track("mmcore_load_tokenizer", "the checkpoint's tokenizer"):
            family.tokenizer  # noqa: B018
        return family

    def describe(self) -> str:
        family = self.family
        with self.track("mmcore_tool_format", "the checkpoint's tokenizer"):
            family.tool_format  # noqa: B018
        with self.track("mmcore_thinking_format", "the checkpoint's tokenizer"):
            family.thinking_format  # noqa: B018
        kind = "images and text" if family.takes_images else "text only"
        kind = "images, video and text" if family.takes_videos else kind
        ignored = [
            f"--{name.replace('_', '-')}"
            for name in ("dtype", "quantization", "max_image_tokens", "data_parallel_size")
            if getattr(self.asked, name) not in ("auto", getattr(self.args, name))
        ]
        aside = f"; {' and '.join(ignored)} ignored" if ignored else ""
        return f"{family.claim.family}, {kind}, in float32{aside}"

    def need_images(self) -> None:
        if not self.family.takes_images:
            raise Skipped("the model takes no images")

    @property
    def built(self) -> Built:
        """The model, even if start-up failed later on: a smaller input may then show why."""
        started = self._start()
        if self.family.built is None:
            assert isinstance(started, Failure)
            raise started
        return self.family.built

    @property
    def worker(self) -> Worker:
        if isinstance(started := self._start(), Failure):
            raise started
        return started

    @property
    def buffers(self) -> BatchBuffers:
        return self.worker.runner._buffers

    def _start(self) -> Worker | Failure:
        family = self.family
        if self._started is None:
            try:
                if self.args.load_format != "dummy":
                    with self.track(MODEL, "the checkpoint's weights", timeouts=None):
                        family.checkpoint.weight_files(family.claim.weights_file)
                with self.track(MODEL, "start-up, with the dummy images if any", SLOW):
                    self._started = start_worker(self.args, family)
            except Failure as failure:
                self._started = failure
        return self._started

    def release(self) -> None:
        """Make room for another copy of the model."""
        self._started = self.family.built = None
        gc.collect()
        torch.cuda.empty_cache()

    def dummies(self) -> list[Picture]:
        with self.track("mmcore_dummy_images", "the engine's image settings"):
            return [Picture(*image.size) for image in self.family.dummy_images()]

    def plan(self, picture: Picture) -> ImagePlan:
        with self.track("mmcore_plan_image", str(picture), may_refuse=True):
            options = self.family.image_options(picture.low_detail)
            options = replace(options, scale=picture.scale)
            return self.family.plan_image(picture.width, picture.height, options)

    def plans(self, pictures: Sequence[Picture]) -> dict[Picture, ImagePlan]:
        """Leaves out what the plugin refuses or fails on; the rows check reports the failures."""
        plans = {}
        for picture in pictures:
            with suppress(InvalidRequest, Failure):
                plans[picture] = self.plan(picture)
        return plans

    def cut(self, picture: Picture) -> list[Pixels]:
        plan, image = self.plan(picture), picture.draw()
        with self.track("mmcore_cut_image", str(picture), may_refuse=True):
            return [np.ascontiguousarray(piece) for piece in self.family.cut_image(image, plan)]

    def sample(self, clip: Clip) -> Sequence[int]:
        with self.track("mmcore_sample_frames", str(clip), may_refuse=True):
            return self.family.sample_frames(clip.info, self._video_options(clip))

    def plan_video(self, clip: Clip) -> VideoPlan:
        frames = self.sample(clip)
        with self.track("mmcore_plan_video", str(clip), may_refuse=True):
            return self.family.plan_video(clip.info, frames, self._video_options(clip))

    def cut_frames(self, clip: Clip, frames: Sequence[int], plan: ImagePlan) -> list[Pixels]:
        images = [clip.draw(frame) for frame in frames]
        with self.track("mmcore_cut_frames", str(clip), may_refuse=True):
            return [np.ascontiguousarray(piece) for piece in self.family.cut_frames(images, plan)]

    def _video_options(self, clip: Clip) -> VideoOptions:
        return replace(self.family.video_options(clip.low_detail, clip.settings), scale=clip.scale)

    def encode(
        self, pieces: Sequence[Pixels], case: str, encoder: Encoder | None = None
    ) -> list[Tensor]:
        encoder, device = encoder or self.built.model.encoder, self.built.kernels.device
        if encoder is None:
            raise Failure(MODEL, "the model takes images but has no encoder", case)
        with self.track(ENCODER, case, SLOW):
            stages = encoder([upload(torch.tensor(piece), device) for piece in pieces])
            encoded = [rows.clone() for rows in run_to_end(stages)]
        if len(encoded) != len(pieces):
            raise Failure(ENCODER, f"gave {len(encoded)} results for {len(pieces)} pieces", case)
        return encoded

    def merge(self, plan: ImagePlan, pieces: Sequence[Tensor], case: str) -> Tensor:
        model = self.built.model
        with self.track("mmcore_merge", case):
            return self.family.merge(model, plan, pieces)
