"""Merges a request's image settings with the server's, and checks them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.family.image_budget import MAX_IMAGE_TOKENS
from mmcore.plugin import Claim, ImageOptions


def default_image_settings(args: EngineArgs) -> dict[str, Any]:
    settings = dict(args.mm_processor_kwargs or {})
    if args.max_image_tokens:
        settings[MAX_IMAGE_TOKENS] = args.max_image_tokens
    return settings


def merge_image_options(
    claim: Claim, defaults: Mapping[str, Any], requested: Mapping[str, Any], low_detail: bool
) -> ImageOptions:
    merged = {**defaults, **requested}
    limit = merged.pop(MAX_IMAGE_TOKENS, None)
    limit = defaults.get(MAX_IMAGE_TOKENS) if limit is None else limit
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidRequest(
            f"{MAX_IMAGE_TOKENS} must be a positive whole number, not {limit!r:.60}.",
            MAX_IMAGE_TOKENS,
        )
    if unknown := [key for key in merged if key not in claim.image_settings]:
        known = ", ".join(claim.image_settings) or "none"
        raise InvalidRequest(
            f"mm_processor_kwargs has {unknown[0]!r:.60}, which {claim.family} does not "
            f"know. Its settings are: {known}.",
            "mm_processor_kwargs",
        )
    if limit:
        merged[MAX_IMAGE_TOKENS] = limit
    return ImageOptions(low_detail=low_detail, settings=merged)
