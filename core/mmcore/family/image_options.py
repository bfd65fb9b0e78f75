"""Merges a request's image settings with the server's, and checks them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.family.image_budget import MAX_IMAGE_TOKENS
from mmcore.log import note_no_effect
from mmcore.plugin import Claim, ImageOptions

_FOR_VIDEO = ("do_sample_frames", "fps", "num_frames", "nframes", "videos_kwargs")
# Arguments of transformers' processors that leave an image's pixels and tokens as they are.
_WHY_IDLE = {
    **dict.fromkeys(
        [
            *_FOR_VIDEO, "min_frames", "max_frames", "total_pixels", "return_metadata",
            "video_metadata", "video_fps", "video_size", "video_sampling", "video_min_pixels",
            "video_max_pixels", "use_audio_in_video", "load_audio_from_video", "sampling_rate",
            "audio_kwargs",
        ],
        "it does not apply to this input",
    ),
    **dict.fromkeys(
        [
            "device", "use_fast", "backend", "disable_grouping", "return_tensors", "data_format",
            "input_data_format", "padding", "padding_side", "return_attention_mask",
            "return_token_type_ids", "return_mm_token_type_ids",
        ],
        "the engine lays out its own tensors",
    ),
}  # fmt: skip
_ALWAYS = {
    **dict.fromkeys(["do_resize", "do_rescale", "do_normalize", "do_convert_rgb"], True),
    "truncation": False,
}


def default_image_settings(args: EngineArgs) -> dict[str, Any]:
    settings = dict(args.mm_processor_kwargs or {})
    if args.max_image_tokens:
        settings[MAX_IMAGE_TOKENS] = args.max_image_tokens
    return settings


def merge_image_options(
    claim: Claim, defaults: Mapping[str, Any], requested: Mapping[str, Any], low_detail: bool
) -> ImageOptions:
    merged = {**_about_images(defaults, claim), **_about_images(requested, claim)}
    if merged.get(MAX_IMAGE_TOKENS) is None:
        merged[MAX_IMAGE_TOKENS] = defaults.get(MAX_IMAGE_TOKENS)
    settings = checked_settings(merged, claim.family, claim.image_settings)
    return ImageOptions(low_detail=low_detail, settings=settings)


def checked_settings(
    settings: Mapping[str, Any], family: str, known: Sequence[str]
) -> dict[str, Any]:
    checked = dict(settings)
    limit = checked.pop(MAX_IMAGE_TOKENS, None)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidRequest(
            f"{MAX_IMAGE_TOKENS} must be a positive whole number, not {limit!r:.60}.",
            MAX_IMAGE_TOKENS,
        )
    if unknown := [key for key in checked if key not in known]:
        raise InvalidRequest(
            f"mm_processor_kwargs has {unknown[0]!r:.60}, which {family} does not "
            f"know. Its settings are: {', '.join(known) or 'none'}.",
            "mm_processor_kwargs",
        )
    if limit:
        checked[MAX_IMAGE_TOKENS] = limit
    return checked


def without_idle_settings(
    settings: Mapping[str, Any], own: Collection[str], others: Collection[str]
) -> dict[str, Any]:
    """A plugin's `own` key is always kept, and so is an unknown one that may matter.

    Images and videos share one set of settings, so `others` are those of the other kind.
    """
    kept = dict(settings)
    for key in kept.keys() - {MAX_IMAGE_TOKENS, *own}:
        is_default = kept[key] is None or kept[key] is _ALWAYS.get(key)
        if key in others:
            del kept[key]
        elif why := _WHY_IDLE.get(key, "that is the default" if is_default else None):
            note_no_effect(f"mm_processor_kwargs.{key}", why)
            del kept[key]
    return kept


def _about_images(settings: Mapping[str, Any], claim: Claim) -> dict[str, Any]:
    flat = dict(settings)
    if isinstance(flat.get("images_kwargs"), Mapping):
        flat |= flat.pop("images_kwargs")
    for_video = (*_FOR_VIDEO, *claim.video_settings) if claim.video_marker else ()
    return without_idle_settings(flat, claim.image_settings, others=for_video)
