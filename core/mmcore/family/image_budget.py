"""`max_image_tokens`: searches a family's layouts for the largest within a number of tokens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mmcore.errors import InvalidRequest, StartupError
from mmcore.plugin import ImageOptions, ImagePlan

MAX_IMAGE_TOKENS = "max_image_tokens"  # reserved among the image settings
SMALL_IMAGE = (32, 32)
_SCALES = 1 << 16

# The plugin's plan for an image of a width and a height.
Planner = Callable[[int, int, ImageOptions], ImagePlan]


def tokens_of(plan: ImagePlan) -> int:
    return plan.cross_rows or len(plan.token_ids)


def without_limit(options: ImageOptions) -> ImageOptions:
    own = {key: value for key, value in options.settings.items() if key != MAX_IMAGE_TOKENS}
    return replace(options, settings=own)


def plan_within_limit(
    planner: Planner, width: int, height: int, options: ImageOptions
) -> ImagePlan:
    """Refuses the request if even the cheapest layout is over the limit in `options`."""
    limit = options.settings.get(MAX_IMAGE_TOKENS)
    plan_with, own = partial(planner, width, height), without_limit(options)
    if not limit:
        return plan_with(own)
    plan = _largest_within(limit, plan_with, own)
    if tokens_of(plan) > limit:
        raise InvalidRequest(
            f"{MAX_IMAGE_TOKENS} is {limit}, but this model needs at least {tokens_of(plan)} "
            f"tokens for an image of {width} x {height}. Raise it to that or more.",
            MAX_IMAGE_TOKENS,
        )
    return plan


def check_default_limit(planner: Planner, options: ImageOptions) -> None:
    """Refuses a --max-image-tokens under which even a small image would be refused."""
    if not (limit := options.settings.get(MAX_IMAGE_TOKENS)):
        return
    with suppress(InvalidRequest):  # the plugin's own refusal says nothing about the limit
        plan = _largest_within(limit, partial(planner, *SMALL_IMAGE), without_limit(options))
        if tokens_of(plan) > limit:
            raise StartupError(
                f"--max-image-tokens is {limit}, but this model needs at least "
                f"{tokens_of(plan)} tokens for an image. Raise it, or leave it out."
            )


def _largest_within(
    limit: int, plan_with: Callable[[ImageOptions], ImagePlan], options: ImageOptions
) -> ImagePlan:
    """Bisects the image's scale. If no layout is within `limit`, returns the cheapest."""
    default = plan_with(options)
    if tokens_of(default) <= limit:
        return default
    fitting, too_large = 1, _SCALES
    best = plan_with(replace(options, scale=fitting / _SCALES))
    if tokens_of(best) > limit:
        if options.low_detail:
            return best
        # A plugin may ignore the scale, and then low detail is its only smaller layout.
        low = _largest_within(limit, plan_with, replace(options, low_detail=True))
        return min(best, low, key=tokens_of)
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        plan = plan_with(replace(options, scale=middle / _SCALES))
        if tokens_of(plan) <= limit:
            fitting, best = middle, plan
        else:
            too_large = middle
    return best
