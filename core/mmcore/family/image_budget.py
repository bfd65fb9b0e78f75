"""`max_image_tokens`: searches a family's layouts for the largest within a number of tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from mmcore.plugin import ImageOptions, ImagePlan

MAX_IMAGE_TOKENS = "max_image_tokens"  # reserved among the image settings
_SCALES = 1 << 16


def tokens_of(plan: ImagePlan) -> int:
    return plan.cross_rows or len(plan.token_ids)


def largest_within(
    limit: int, plan_with: Callable[[ImageOptions], ImagePlan], options: ImageOptions
) -> ImagePlan:
    """If none is within `limit`, the cheapest."""
    default = plan_with(options)
    if tokens_of(default) <= limit:
        return default
    fitting, too_large = 1, _SCALES
    best = plan_with(replace(options, scale=fitting / _SCALES))
    if tokens_of(best) > limit:
        if options.low_detail:
            return best
        # All that a plugin which ignores the scale has to offer.
        low = largest_within(limit, plan_with, replace(options, low_detail=True))
        return min(best, low, key=tokens_of)
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        plan = plan_with(replace(options, scale=middle / _SCALES))
        if tokens_of(plan) <= limit:
            fitting, best = middle, plan
        else:
            too_large = middle
    return best
