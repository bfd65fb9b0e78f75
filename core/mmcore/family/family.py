"""What the rest of the core knows about a model's family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmcore.args import EngineArgs
from mmcore.checkpoint.quantization import choose_quantization
from mmcore.errors import InvalidRequest, StartupError
from mmcore.family import discovery
from mmcore.family.chat_template import adapters_template, read_chat_template
from mmcore.family.formats import asked_to_think
from mmcore.family.hooks import PluginHooks
from mmcore.family.image_budget import check_default_limit, plan_within_limit, without_limit
from mmcore.family.image_options import default_image_settings, merge_image_options
from mmcore.family.sampling_defaults import SamplingDefaults
from mmcore.family.source import Source
from mmcore.family.stop_tokens import collect_stop_token_ids
from mmcore.family.video_options import default_video_settings, merge_video_options, plugins_own
from mmcore.log import logger
from mmcore.plugin import Graphs, ImageOptions, ImagePlan, Pixels, Probe
from mmcore.plugin.thinking import ThinkingFormat
from mmcore.plugin.tools import ToolFormat
from mmcore.plugin.video import VideoInfo, VideoOptions, VideoPlan
from mmcore.tokenizing.base import Tokenizer
from mmcore.tokenizing.hub import HubTokenizer

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mmcore.layers import Model, Weights


class Family:
    """A checkpoint, the plugin that claims it, and the flags that concern them."""

    def __init__(self, args: EngineArgs, source: Source, *, quiet: bool = False) -> None:
        self._args, self.source = args, source
        self.checkpoint = source.checkpoint
        choose_quantization(self.checkpoint, args.quantization, quiet=quiet)  # may refuse it
        hooks, self.claim = discovery.find_claim(
            source.checkpoint, args.plugin, args.model_impl, quiet=quiet
        )
        self._hooks = PluginHooks(hooks, self.claim)
        self.claim.decoder.check_shardable(args.tensor_parallel_size)
        self.takes_videos = self.claim.video_marker is not None and args.video_limit > 0
        # Whether it runs the encoder at all. A group of frames is an image to the engine.
        self.takes_images = self.takes_videos or (
            self.claim.image_marker is not None and args.image_limit > 0
        )
        self._image_settings = default_image_settings(args)
        self._reasoning_parser = args.reasoning_parser
        self.chat_template = read_chat_template(args.chat_template)
        if not (self.chat_template or args.tokenizer):
            self.chat_template = adapters_template(source, self.claim.image_marker is not None)
        try:
            self.image_options()
        except InvalidRequest as error:
            raise StartupError(str(error)) from None
        if self.takes_videos and not quiet:
            try:
                self.video_options()
            except InvalidRequest as error:  # images and text do not depend on these
                logger.warning("Videos will be refused under the engine's settings. %s", error)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        files = self.source.tokenizer
        markers = self.claim.image_marker, self.claim.video_marker
        return self._hooks.load_tokenizer(files) or HubTokenizer(files, *markers)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        return self._hooks.tool_format(self.tokenizer)

    @cached_property
    def thinking_format(self) -> ThinkingFormat | None:
        own = self._hooks.thinking_format(self.tokenizer)
        return asked_to_think(own, self.tokenizer) if self._reasoning_parser else own

    @property
    def reference(self) -> str | Path | None:
        """What the outputs must match: a transformers class by name, or a golden file."""
        declared = self.claim.reference
        if declared is None or not declared.endswith(".json"):
            return declared
        golden = self.checkpoint.folder / declared
        return golden if golden.is_file() or Path(declared).is_absolute() else None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.checkpoint.read_json("generation_config.json")

    @cached_property
    def sampling_defaults(self) -> SamplingDefaults:
        return SamplingDefaults.read(self._args, self.checkpoint)

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        return collect_stop_token_ids(
            self.generation_config, self.checkpoint.config, self.tokenizer, self.claim.stop_tokens
        )

    def image_options(
        self, low_detail: bool = False, settings: Mapping[str, Any] | None = None
    ) -> ImageOptions:
        return merge_image_options(self.claim, self._image_settings, settings or {}, low_detail)

    @property
    def dummy_options(self) -> ImageOptions:
        """What memory is profiled with. A request may ask for more than --max-image-tokens."""
        return without_limit(self.image_options())

    def check_image_token_limit(self) -> None:
        check_default_limit(self._plan_without_limit, self.image_options())

    def plan_image(self, width: int, height: int, options: ImageOptions) -> ImagePlan:
        plan = plan_within_limit(self._plan_without_limit, width, height, options)
        self._hooks.check_plan(plan)
        return plan

    def _plan_without_limit(self, width: int, height: int, options: ImageOptions) -> ImagePlan:
        return self._hooks.plan_image(self.tokenizer, width, height, options)

    def cut_image(self, image: Image, plan: ImagePlan) -> Sequence[Pixels]:
        return self._hooks.cut_image(image, plan)

    def video_options(
        self, low_detail: bool = False, settings: Mapping[str, Any] | None = None
    ) -> VideoOptions:
        defaults = default_video_settings(self._args, self._image_settings)
        return merge_video_options(self.claim, defaults, settings or {}, low_detail)

    def sample_frames(self, video: VideoInfo, options: VideoOptions) -> Sequence[int]:
        """Beside `fps`, `num_frames` is an upper bound, as in vLLM."""
        own = plugins_own(options)
        most = own.num_frames and min(own.num_frames, video.frames)
        if own.fps or not most:
            frames = self._hooks.sample_frames(video, replace(own, num_frames=None))
            if not most or len(frames) <= most:
                return frames
        return self._hooks.sample_frames(video, replace(own, fps=None, num_frames=most))

    def plan_video(
        self, video: VideoInfo, frames: Sequence[int], options: VideoOptions
    ) -> VideoPlan:
        return self._hooks.plan_video(self.tokenizer, video, frames, plugins_own(options))

    def cut_frames(self, frames: Sequence[Image], plan: ImagePlan) -> Sequence[Pixels]:
        return self._hooks.cut_frames(frames, plan)

    def dummy_images(self) -> Sequence[Image]:
        return self._hooks.dummy_images(self.dummy_options)

    @property
    def plugin_modules(self) -> list[str]:
        return self._hooks.modules

    def build_model(self, weights: Weights) -> Model:
        return self._hooks.build_model(weights)

    def merge(self, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]) -> Tensor:
        return self._hooks.merge(model, plan, pieces)

    def graphs(self) -> Graphs:
        return self._hooks.graphs()

    def probes(self, model: Model) -> Sequence[Probe]:
        return self._hooks.probes(model, self.dummy_options if self.takes_images else None)
