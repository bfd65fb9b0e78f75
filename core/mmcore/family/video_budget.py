"""Chooses a video's frames and their size, within the context and the memory that was profiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mmcore.errors import InvalidRequest
from mmcore.family.family import Family
from mmcore.family.image_budget import MAX_IMAGE_TOKENS
from mmcore.plugin import ImagePlan, VideoInfo, VideoOptions, VideoPlan

MOST_FRAMES = 4096  # bounds the work of planning, whatever the context
_SCALES = 1 << 12


@dataclass(frozen=True)
class VideoRoom:
    tokens: int  # for the whole video
    piece_cost: int
    group_rows: int


@dataclass(frozen=True)
class VideoLayout:
    video: VideoInfo
    frames: Sequence[int]  # their numbers in the video
    wanted: int  # how many there would be with room for all
    plan: VideoPlan
    tokens: int  # with the text before and after


def fit_video(
    family: Family,
    video: VideoInfo,
    chosen: Sequence[int] | None,
    options: VideoOptions,
    room: VideoRoom,
) -> VideoLayout:
    """`chosen` has any frames that the user has sampled. If nothing fits, gives the cheapest."""
    if chosen is None:
        frames = family.sample_frames(video, options)
    else:
        frames = evenly(chosen, options.num_frames or len(chosen))
    wanted = len(frames)
    limit = options.settings.get(MAX_IMAGE_TOKENS)
    room = replace(room, group_rows=min(room.group_rows, limit or room.group_rows))

    def fewer(count: int) -> Sequence[int]:
        if chosen is not None:
            return evenly(chosen, count)
        # A family may round the number up.
        return evenly(
            family.sample_frames(video, replace(options, fps=None, num_frames=count)), count
        )

    def lay_out(scale: float) -> VideoLayout:
        plan = family.plan_video(video, frames, replace(options, scale=scale))
        around = family.tokenizer.encode(plan.before) + family.tokenizer.encode(plan.after)
        tokens = len(around) + sum(len(group.plan.token_ids) for group in plan.groups)
        return VideoLayout(video, frames, wanted, plan, tokens)

    def fits(layout: VideoLayout) -> bool:
        is_last_resort = len(layout.frames) == 1 and layout.tokens > room.tokens
        cost, rows = _largest_group(layout)
        return cost <= room.piece_cost and rows <= room.group_rows and not is_last_resort

    frames = fewer(MOST_FRAMES) if wanted > MOST_FRAMES else frames
    layout = _largest(lay_out, fits)
    if limit and (rows := _largest_group(layout)[1]) > limit:
        raise InvalidRequest(
            f"{MAX_IMAGE_TOKENS} is {limit}, but this model needs at least {rows} tokens for a "
            f"video's frame. Raise it to that or more.",
            MAX_IMAGE_TOKENS,
        )
    # Some families share their pixels among the frames, and would enlarge the ones that are left.
    room = replace(room, piece_cost=min(room.piece_cost, _largest_group(layout)[0]))
    while layout.tokens > room.tokens and len(frames) > 1:
        frames = fewer(max(1, len(frames) * room.tokens // layout.tokens))
        layout = _largest(lay_out, fits)
    return layout


def evenly(frames: Sequence[int], count: int) -> Sequence[int]:
    """At most `count` of them, from the first to the last."""
    if count >= len(frames):
        return frames
    step = (len(frames) - 1) / max(count - 1, 1)
    return [frames[round(index * step)] for index in range(count)]


def _largest_group(layout: VideoLayout) -> tuple[int, int]:
    """The highest cost of a piece, and the most rows of a group."""
    plans: list[ImagePlan] = [group.plan for group in layout.plan.groups]
    cost = max(piece.cost for plan in plans for piece in plan.pieces)
    return cost, max(plan.cross_rows or len(plan.feature_positions) for plan in plans)


def _largest(
    lay_out: Callable[[float], VideoLayout], fits: Callable[[VideoLayout], bool]
) -> VideoLayout:
    """Bisects the frames' scale. If none fits, returns the smallest."""
    if fits(best := lay_out(1.0)) or not fits(best := lay_out(1 / _SCALES)):
        return best
    fitting, too_large = 1, _SCALES
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        if fits(layout := lay_out(middle / _SCALES)):
            fitting, best = middle, layout
        else:
            too_large = middle
    return best
