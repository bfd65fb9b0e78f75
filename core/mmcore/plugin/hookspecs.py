"""The hooks of a model family. A plugin is a module in the `mmcore` entry-point group.

`mmcore_families`, `mmcore_is_fallback` and `mmcore_claim` are asked of every plugin; the others
only of the one that claimed the checkpoint. An implementation takes just the arguments that it
needs. Import torch and `mmcore.layers` inside the hooks that use them, not at the module's top.

The module states the API that it was written for, as a plain number: `MMCORE_API_VERSION = 1`. The
line is read without importing the module, so an older mmcore can refuse it and say why.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mmcore.checkpoint.files import Checkpoint
    from mmcore.layers import Model, Weights
    from mmcore.plugin.thinking import ThinkingFormat
    from mmcore.plugin.tools import ToolFormat
    from mmcore.plugin.types import Claim, Graphs, ImageOptions, ImagePlan, Pixels, Probe
    from mmcore.plugin.video import VideoInfo, VideoOptions, VideoPlan
    from mmcore.tokenizing.base import Tokenizer

hookspec = pluggy.HookspecMarker("mmcore")
hookimpl = pluggy.HookimplMarker("mmcore")


@hookspec(firstresult=True)
def mmcore_families() -> Sequence[str]:
    """Optional: the families that this plugin serves. By default, its entry point's name."""


@hookspec(firstresult=True)
def mmcore_is_fallback() -> bool:
    """Optional: True for a plugin that serves what no other does.

    It is shown a checkpoint only if no other plugin claims or refuses it, or if the user names it.
    """


@hookspec(firstresult=True)
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    """Claim a checkpoint and parse its config, or return None if it is not yours.

    Runs at start-up, in each process, before any weights are downloaded. Raise `StartupError` for
    a checkpoint that is yours but cannot be served.
    """


@hookspec(firstresult=True)
def mmcore_load_tokenizer(config: Any, checkpoint: Checkpoint) -> Tokenizer | None:
    """Optional: the family's own tokenizer and chat encoding, often a `HubTokenizer` subclass.

    `checkpoint` is the one that --tokenizer names, if any. Without this hook, or if it returns
    None, the checkpoint's tokenizer.json and chat template are used.
    """


@hookspec(firstresult=True)
def mmcore_build_model(config: Any, weights: Weights) -> Model:
    """Build the decoder and the encoder, taking each tensor from `weights` by name.

    Runs once per device. A tensor that is neither read nor skipped is an error.
    """


@hookspec(firstresult=True)
def mmcore_plan_image(
    config: Any, tokenizer: Tokenizer, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    """Input processing, first half: an image's tokens and pieces, by arithmetic alone.

    Runs for each image of each request, outside the engine loop, before the image is decoded, and
    several times if `max_image_tokens` is set: see `ImageOptions.scaled`.
    Raise `InvalidRequest` to refuse this request alone.
    """


@hookspec(firstresult=True)
def mmcore_cut_image(config: Any, image: Image, plan: ImagePlan) -> Sequence[Pixels]:
    """Input processing, second half: one array for each of the plan's pieces.

    `image` is upright RGB, of the size that was planned. Runs outside the engine loop, perhaps in
    several threads at once. Raise `InvalidRequest` to refuse this request alone.
    """


@hookspec(firstresult=True)
def mmcore_sample_frames(config: Any, video: VideoInfo, options: VideoOptions) -> Sequence[int]:
    """Video, with a `video_marker`: the numbers of the frames to take, in order.

    It is not asked about frames that the user has already chosen.
    """


@hookspec(firstresult=True)
def mmcore_plan_video(
    config: Any,
    tokenizer: Tokenizer,
    video: VideoInfo,
    frames: Sequence[int],
    options: VideoOptions,
) -> VideoPlan:
    """Video: the groups, tokens and pieces for those frames, by arithmetic alone.

    It may run several times, with fewer frames or a lower scale, until the video fits the context
    and no piece costs more than the dummy images' do.
    """


@hookspec(firstresult=True)
def mmcore_cut_frames(config: Any, frames: Sequence[Image], plan: ImagePlan) -> Sequence[Pixels]:
    """Video: as `mmcore_cut_image`, for the frames of one group.

    The pieces go to the same encoder and the same `mmcore_merge` as an image's.
    """


@hookspec(firstresult=True)
def mmcore_dummy_images(config: Any, options: ImageOptions) -> Sequence[Image]:
    """Dummy-profile data: raw images that give the costliest piece and the most rows.

    Start-up runs them through the real path and plans memory from what it measures. A request
    whose image costs more than these allow is refused.
    """


@hookspec(firstresult=True)
def mmcore_merge(
    config: Any, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]
) -> Tensor | None:
    """Embedding merge: turn an image's encoded pieces into the rows that were planned.

    Optional: without it, or if it returns None, the pieces are joined end to end. This is the place
    to unpad and to add newlines or separators. It runs for each prefill chunk that overlaps the
    image, or once for cross-attention. The pieces are cached: do not change them.

    The rows are `TextConfig.feature_width` wide, which is the decoder's width unless features are
    also added at inner layers.
    """


@hookspec(firstresult=True)
def mmcore_graphs(config: Any) -> Graphs:
    """Graph-capture compatibility. Without this hook everything runs eagerly.

    Start-up replays each declared stage on other inputs and compares it with an eager run. A stage
    that fails runs eagerly, with one log line that names the cause. On a CPU the encoder stays
    eager, so that it can yield to decoding between its stages.
    """


@hookspec(firstresult=True)
def mmcore_probes(config: Any, model: Model, options: ImageOptions | None) -> Sequence[Probe]:
    """Optional: short prompts, and the logits that a reference gives for them.

    Runs once on each device at start-up. The worker computes the prompts side by side, in chunks
    and then a token at a time, and refuses the model if it gets other tokens or logits. `options`
    are those that the probes' images will be planned with, or None if the server takes no images.
    It is for decoders with no recurrent or cross-attention layer.
    """


@hookspec(firstresult=True)
def mmcore_tool_format(config: Any, tokenizer: Tokenizer) -> ToolFormat | None:
    """Optional: how the model was trained to write tool calls.

    Without it, calls are constrained JSON. Under `tool_choice="auto"`, the model is then offered
    tools only if its chat template has a place for them.
    """


@hookspec(firstresult=True)
def mmcore_thinking_format(config: Any, tokenizer: Tokenizer) -> ThinkingFormat | None:
    """Optional: how the model marks its thoughts.

    A chat answer's thoughts are then reported apart from it, and no schema binds them.
    """
