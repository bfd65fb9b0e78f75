"""Runs transformers' video processors, with torch in place of torchvision if that is missing."""

from __future__ import annotations

import builtins
import copy
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.utils import is_torchvision_available
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from mmcore.plugin import VideoInfo

RATES = ("fps", "num_frames")


def load_video_processor(folder: Path, processor: Any) -> Any:
    """Without torchvision, transformers' table of these is empty, so related names stand in."""
    stored, _ = BaseVideoProcessor.get_video_processor_dict(folder)
    related = (type(one).__name__ for one in (processor, processor.image_processor))
    names = [re.sub("(Image)?Processor.*", "VideoProcessor", name) for name in related]
    names.insert(0, str(stored.get("video_processor_type")))
    if not (name := next((name for name in names if hasattr(transformers, name)), None)):
        raise LookupError(f"transformers has no {names[1]}")
    kind = getattr(transformers, name)
    if not is_torchvision_available():
        kind = type(name, (_imported(kind.__module__, name), _TorchOnly), {})
    return kind.from_dict(stored)


def as_asked(processor: Any, asked: Mapping[str, Any]) -> Any:
    """A copy that samples as it does in a chat, with `fps` or `num_frames` in place of its own."""
    own = copy.copy(processor)
    rates = {rate: getattr(own, rate, None) for rate in RATES}
    if given := {rate: asked[rate] for rate in RATES if asked.get(rate)}:
        # Most take one or the other. One that has both takes `num_frames` as a limit.
        rates = (rates if all(rates.values()) else dict.fromkeys(RATES)) | given
    limits = {key: asked[key] for key in asked.keys() & {"min_frames", "max_frames"}}
    vars(own).update(rates, **limits, do_sample_frames=any([*rates.values(), own.do_sample_frames]))
    return own


def sampled_frames(processor: Any, video: VideoInfo, asked: Mapping[str, Any]) -> list[int] | None:
    """None if it does not sample."""
    own = as_asked(processor, asked)
    if not own.do_sample_frames:
        return None
    metadata = VideoMetadata(video.frames, video.fps, duration=video.duration)
    frames = own.sample_frames(metadata, fps=own.fps, num_frames=own.num_frames)
    return [int(frame) for frame in frames if frame < video.frames]  # rounding may add one


def _imported(module_name: str, name: str) -> Any:
    """The class from a private copy of its module, which alone sees a stand-in for torchvision."""
    functions = SimpleNamespace(resize=_resize, InterpolationMode=Image.Resampling)
    package = SimpleNamespace(transforms=SimpleNamespace(v2=SimpleNamespace(functional=functions)))

    def load(name: str, *arguments: Any) -> Any:
        return package if name.startswith("torchvision") else __import__(name, *arguments)

    spec = find_spec(module_name)
    assert spec and spec.loader
    module = module_from_spec(spec)
    vars(module).update(tvF=functions, __builtins__={**vars(builtins), "__import__": load})
    earlier, sys.modules[module_name] = sys.modules.get(module_name), module  # it reads its source
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules[module_name]
        sys.modules.update({module_name: earlier} if earlier else {})
    return getattr(module, name)


def _resize(video: Tensor, size: Sequence[int], interpolation: int, antialias: bool) -> Tensor:
    """torchvision hands uint8 frames to this same operation."""
    mode, frames = Image.Resampling(interpolation).name.lower(), video.flatten(0, -4)
    resized: Tensor = torch.nn.functional.interpolate(frames, size, mode=mode, antialias=antialias)
    return resized.reshape(*video.shape[:-2], *size)


class _TorchOnly(BaseVideoProcessor):  # type: ignore[misc]
    def convert_to_rgb(self, video: Any) -> Any:
        return video

    def resize(self, image: Any, size: Any, resample: Any = None, *_: Any, **__: Any) -> Any:
        return _resize(image, (size.height, size.width), resample, antialias=True)

    def normalize(self, image: Any, mean: Any, std: Any, *_: Any, **__: Any) -> Any:
        mean, std = (torch.as_tensor(values).view(-1, 1, 1) for values in (mean, std))
        return (image - mean) / std
