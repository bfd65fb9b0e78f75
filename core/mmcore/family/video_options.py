"""Merges a request's video settings with the server's, and checks them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.family.image_budget import MAX_IMAGE_TOKENS
from mmcore.family.image_options import checked_settings, without_idle_settings
from mmcore.plugin import Claim, VideoOptions

DO_SAMPLE_FRAMES = "do_sample_frames"  # reserved among the video settings
_RESERVED = (MAX_IMAGE_TOKENS, DO_SAMPLE_FRAMES)
_RATES = ("fps", "num_frames")
_FIELD = "mm_processor_kwargs"


def default_video_settings(args: EngineArgs, for_images: Mapping[str, Any]) -> dict[str, Any]:
    return {**rates_in((args.media_io_kwargs or {}).get("video")), **for_images}


def rates_in(decoding: Any) -> dict[str, Any]:
    """From the `video` of vLLM's `media_io_kwargs`, where -1 leaves the choice to the model."""
    if not isinstance(decoding, Mapping | None):
        raise InvalidRequest(
            f'media_io_kwargs has {decoding!r:.60} for video. Write it as {{"num_frames": 32}}.',
            "media_io_kwargs",
        )
    return {key: value for key, value in (decoding or {}).items() if key in _RATES and value != -1}


def for_one_video(settings: Mapping[str, Any], index: int, videos: int) -> dict[str, Any]:
    """Some clients give `fps` as a list, with a rate for each video."""
    flat = _flattened(settings)
    if isinstance(rates := flat.get("fps"), list | tuple):
        if len(rates) not in (0, 1, videos):
            raise InvalidRequest(
                f"fps has {len(rates)} rates for {videos} video(s). Give one, or one for each.",
                _FIELD,
            )
        flat["fps"] = rates[index % len(rates)] if rates else None
    return flat


def with_settings(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`fps` and `num_frames` are one choice, so either replaces both."""
    merged, later = _flattened(earlier), _flattened(later)
    if any(later.get(key) is not None for key in _RATES):
        merged = {key: value for key, value in merged.items() if key not in _RATES}
    return merged | {key: value for key, value in later.items() if value is not None}


def merge_video_options(
    claim: Claim, defaults: Mapping[str, Any], requested: Mapping[str, Any], low_detail: bool
) -> VideoOptions:
    merged = with_settings(defaults, requested)
    fps, num_frames = (merged.pop(key, None) for key in _RATES)
    sample = merged.pop(DO_SAMPLE_FRAMES, None)
    if not (fps is None or (_is_a(Real, fps) and 0 < fps < math.inf)):
        raise InvalidRequest(f"fps must be a positive number, not {fps!r:.60}.", _FIELD)
    if not (num_frames is None or (_is_a(Integral, num_frames) and num_frames > 0)):
        raise InvalidRequest(
            f"num_frames must be a positive whole number, not {num_frames!r:.60}.", _FIELD
        )
    if not isinstance(sample, bool | None):
        raise InvalidRequest(
            f"{DO_SAMPLE_FRAMES} must be true or false, not {sample!r:.60}.", _FIELD
        )
    own = claim.video_settings
    kept = without_idle_settings(merged, own, others=(*claim.image_settings, "images_kwargs"))
    settings = checked_settings(kept, claim.family, (*_RATES, *own))
    if sample is not None:
        settings[DO_SAMPLE_FRAMES] = sample
    return VideoOptions(
        low_detail=low_detail,
        settings=settings,
        fps=fps and float(fps),
        num_frames=num_frames and int(num_frames),
    )


def plugins_own(options: VideoOptions) -> VideoOptions:
    own = {key: value for key, value in options.settings.items() if key not in _RESERVED}
    return replace(options, settings=own)


def _flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(settings)
    if isinstance(flat.get("videos_kwargs"), Mapping):
        flat |= flat.pop("videos_kwargs")
    if (count := flat.pop("nframes", None)) is not None:  # as some clients call it
        flat.setdefault("num_frames", count)
    return flat


def _is_a(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
