"""Calls a plugin's hooks, and checks what they return."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pluggy

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import StartupError
from mmcore.family.plan_checks import fault_in
from mmcore.log import logger
from mmcore.plugin import Claim, Graphs, ImageOptions, ImagePlan, Pixels, Probe
from mmcore.plugin.thinking import ThinkingFormat
from mmcore.plugin.tools import ToolFormat
from mmcore.plugin.video import VideoInfo, VideoOptions, VideoPlan
from mmcore.tokenizing.base import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mmcore.layers import Model, Weights


class PluginHooks:
    """One method for each hook. An error names the plugin and the hook."""

    def __init__(self, hooks: pluggy.HookRelay, claim: Claim) -> None:
        self._hooks, self._claim = hooks, claim

    @property
    def modules(self) -> list[str]:
        """The names of those that hold the plugin's `mmcore_build_model`."""
        return [hook.function.__module__ for hook in self._hooks.mmcore_build_model.get_hookimpls()]

    def load_tokenizer(self, files: Checkpoint) -> Tokenizer | None:
        own: Tokenizer | None = self._at_start_up("mmcore_load_tokenizer", checkpoint=files)
        if own is not None and not hasattr(own, "encode_chat"):
            raise self._unusable("mmcore_load_tokenizer", own)
        return own

    def tool_format(self, tokenizer: Tokenizer) -> ToolFormat | None:
        own = self._at_start_up("mmcore_tool_format", tokenizer=tokenizer)
        if own is not None and not isinstance(own, ToolFormat):
            raise self._unusable("mmcore_tool_format", own)
        return own

    def thinking_format(self, tokenizer: Tokenizer) -> ThinkingFormat | None:
        own = self._at_start_up("mmcore_thinking_format", tokenizer=tokenizer)
        if own is not None and not isinstance(own, ThinkingFormat):
            raise self._unusable("mmcore_thinking_format", own)
        return own

    def build_model(self, weights: Weights) -> Model:
        model: Model = self._at_start_up("mmcore_build_model", weights=weights)
        if not hasattr(model, "decoder"):
            raise self._unusable("mmcore_build_model", model)
        weights.check_all_used()
        return model

    def plan_image(
        self, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
    ) -> ImagePlan:
        plan = self._hooks.mmcore_plan_image(
            config=self._claim.config,
            tokenizer=tokenizer,
            width=width,
            height=height,
            options=options,
        )
        if not isinstance(plan, ImagePlan):
            raise self._bad_result("mmcore_plan_image", f"{plan!r:.60}, not an ImagePlan")
        return plan

    def check_plan(self, plan: ImagePlan) -> None:
        """Apart from `plan_image`, because a search for a layout discards most of its plans."""
        if fault := fault_in(plan, self._claim.decoder):
            raise self._bad_result("mmcore_plan_image", fault)

    def cut_image(self, image: Image, plan: ImagePlan) -> Sequence[Pixels]:
        return self._cut("mmcore_cut_image", plan, image=image)

    def sample_frames(self, video: VideoInfo, options: VideoOptions) -> Sequence[int]:
        given = self._hooks.mmcore_sample_frames(
            config=self._claim.config, video=video, options=options
        )
        frames = [] if given is None else list(given)
        inside = all(isinstance(n, Integral) and 0 <= int(n) < video.frames for n in frames)
        if not (frames and inside and frames == sorted(frames)):
            raise self._bad_result(
                "mmcore_sample_frames", f"{given!r:.60}, not frames of the video in their order"
            )
        return [*map(int, frames)]

    def plan_video(
        self, tokenizer: Tokenizer, video: VideoInfo, frames: Sequence[int], options: VideoOptions
    ) -> VideoPlan:
        hook = "mmcore_plan_video"
        plan = self._hooks.mmcore_plan_video(
            config=self._claim.config,
            tokenizer=tokenizer,
            video=video,
            frames=frames,
            options=options,
        )
        if not (isinstance(plan, VideoPlan) and plan.groups):
            raise self._bad_result(hook, f"{plan!r:.60}, not a VideoPlan with groups")
        given = set(frames)
        for group in plan.groups:
            if not (len(group.frames) and given.issuperset(group.frames)):
                raise self._bad_result(hook, "a group without frames, or with others than it got")
            if fault := fault_in(group.plan, self._claim.decoder):
                raise self._bad_result(hook, fault)
        return plan

    def cut_frames(self, frames: Sequence[Image], plan: ImagePlan) -> Sequence[Pixels]:
        return self._cut("mmcore_cut_frames", plan, frames=frames)

    def _cut(self, hook: str, plan: ImagePlan, **pictures: Any) -> Sequence[Pixels]:
        cut = getattr(self._hooks, hook)(config=self._claim.config, plan=plan, **pictures)
        pieces = [] if cut is None else list(cut)
        if len(pieces) != len(plan.pieces):
            raise self._bad_result(hook, f"{len(pieces)} of {len(plan.pieces)} pieces")
        return pieces

    def dummy_images(self, options: ImageOptions) -> Sequence[Image]:
        images = list(self._at_start_up("mmcore_dummy_images", options=options) or ())
        if not images or not all(hasattr(image, "convert") for image in images):
            raise self._unusable("mmcore_dummy_images", images)
        return images

    def merge(self, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]) -> Tensor:
        rows: Tensor | None = self._hooks.mmcore_merge(
            config=self._claim.config, model=model, plan=plan, pieces=pieces
        )
        if rows is None:
            rows = _concatenate(pieces)
        width = self._claim.decoder.feature_width
        planned = (plan.cross_rows or len(plan.feature_positions), width)
        if rows.shape != planned:
            raise self._bad_result("mmcore_merge", f"shape {tuple(rows.shape)}, not {planned}")
        return rows

    def graphs(self) -> Graphs:
        graphs = self._at_start_up("mmcore_graphs") or Graphs()
        if not isinstance(graphs, Graphs):
            raise self._unusable("mmcore_graphs", graphs)
        return graphs

    def probes(self, model: Model, options: ImageOptions | None) -> Sequence[Probe]:
        probes = list(self._at_start_up("mmcore_probes", model=model, options=options) or ())
        if not all(isinstance(p, Probe) and 0 < len(p.logits) < len(p.token_ids) for p in probes):
            raise self._unusable("mmcore_probes", probes)
        return probes

    def _at_start_up(self, hook: str, **arguments: Any) -> Any:
        try:
            return getattr(self._hooks, hook)(config=self._claim.config, **arguments)
        except StartupError:
            raise
        except (Exception, SystemExit) as error:
            what = f"The {self._claim.family} plugin's {hook} failed"
            logger.error("%s.", what, exc_info=error)  # a traceback does not cross processes
            raise StartupError(f"{what}: {type(error).__name__}: {error}") from error

    def _unusable(self, hook: str, value: Any) -> StartupError:
        return StartupError(str(self._bad_result(hook, f"{value!r:.60}, which cannot be used")))

    def _bad_result(self, hook: str, what: str) -> RuntimeError:
        return RuntimeError(f"The {self._claim.family} plugin's {hook} returned {what}.")


def _concatenate(pieces: Sequence[Tensor]) -> Tensor:
    import torch  # not at the top, because the frontend's process must not load it

    return torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]
