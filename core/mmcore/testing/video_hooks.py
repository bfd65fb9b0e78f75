"""The video hooks' share of the rows, profile and cut checks. Each returns words to add."""

from __future__ import annotations

import pickle
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
from torch import Tensor

from mmcore.errors import InvalidRequest
from mmcore.plugin import FrameGroup, VideoPlan
from mmcore.testing.clips import Clip
from mmcore.testing.harness import Harness
from mmcore.testing.verdicts import ENCODER, Failure

_SAMPLE, _PLAN, _CUT = "mmcore_sample_frames", "mmcore_plan_video", "mmcore_cut_frames"
_LENGTHS = (1, 2, 3, 7, 50, 301, 36_000)
_SIZES = ((1, 1), (17, 3), (31, 200), (2000, 1), (640, 360), (1080, 1920), (3840, 2160))
_RATES = ((None, None), (None, 1), (None, 3), (0.01, None), (60.0, None))
_LEAST_SCALE = 2**-12
_ENCODED_PATCHES = 6_000
_CUT_AREA = 640 * 360


def _clips() -> list[Clip]:
    """Short ones first, and then each size at each detail."""
    timed = [
        Clip(frames=frames, fps=fps, num_frames=count)
        for frames, (fps, count) in product(_LENGTHS, _RATES)
        if frames < 1000 or not fps
    ]
    details = ((False, 1.0), (True, 1.0), (False, 0.3), (False, _LEAST_SCALE))
    return timed + [
        Clip(*size, num_frames=3, low_detail=low, scale=scale)
        for size, (low, scale) in product(_SIZES, details)
    ]


def rows(harness: Harness) -> str:
    if not harness.family.takes_videos:
        return ""
    production, planned = _Production(harness), 0
    for clip in _clips():
        with suppress(InvalidRequest):  # a plugin may refuse any video
            production.run(clip)
            planned += 1
    if not planned:
        raise Failure(_PLAN, "refuses every video", str(Clip()))
    long = Clip(frames=300)
    for fewer, more in (
        (replace(long, num_frames=2), replace(long, num_frames=8)),
        (replace(long, fps=0.05), replace(long, fps=1.0)),
    ):
        if len(harness.sample(fewer)) >= len(harness.sample(more)):
            what = f"takes no fewer frames than from {more}"
            raise Failure(_SAMPLE, what, str(fewer))
    return f"; {planned} videos planned"


class _Production:
    """Runs a video's first and last group through the stages. Each shape is encoded once."""

    def __init__(self, harness: Harness) -> None:
        self._harness, self._patches_left = harness, _ENCODED_PATCHES
        self._encoded: dict[Hashable, Tensor] = {}

    def run(self, clip: Clip) -> None:
        plan = self._harness.plan_video(clip)
        self._check_plan(clip, plan)
        if clip.width * clip.height <= _CUT_AREA:
            for group in (plan.groups[0], *plan.groups[1:][-1:]):
                self._check_rows(clip, group)

    def _check_plan(self, clip: Clip, plan: VideoPlan) -> None:
        harness, case = self._harness, str(clip)
        grouped = {frame for group in plan.groups for frame in group.frames}
        if left_out := set(harness.sample(clip)) - grouped:
            raise Failure(_PLAN, f"puts frame {min(left_out)} in no group", case)
        vocabulary = harness.built.model.decoder.input_vocab_size
        if (largest := max(max(group.plan.token_ids) for group in plan.groups)) >= vocabulary:
            what = f"planned the token id {largest}, but the ids end at {vocabulary - 1}"
            raise Failure(_PLAN, what, case)
        with harness.track(_PLAN, case):
            pickle.dumps(plan)  # it crosses processes
        if re.search(r" at 0x\w+>", repr([group.plan.layout for group in plan.groups])):
            raise Failure(_PLAN, "a layout's repr is a cache key, but has an address in it", case)

    def _check_rows(self, clip: Clip, group: FrameGroup) -> None:
        harness, case, encoded = self._harness, str(clip), []
        pieces = harness.cut_frames(clip, group.frames, group.plan)
        for pixels, planned in zip(pieces, group.plan.pieces, strict=True):
            if (kind := (pixels.shape, pixels.dtype)) not in self._encoded:
                if self._patches_left <= 0:
                    return
                [self._encoded[kind]] = harness.encode([pixels], f"a piece of {clip}")
                self._patches_left -= planned.cost
            encoded.append(self._encoded[kind].clone())
            if len(encoded[-1]) != planned.rows:
                what = (
                    f"a piece was planned with {planned.rows} rows, but its pixels, of shape "
                    f"{pixels.shape}, were encoded as {len(encoded[-1])}"
                )
                raise Failure(f"{_PLAN}, {_CUT} or {ENCODER}", what, case)
        try:
            harness.merge(group.plan, encoded, case)
        except Failure as failure:
            raise Failure(f"{_PLAN} or mmcore_merge", failure.what, case) from None


def profile(harness: Harness, most_patches: int) -> str:
    """The core lowers a video's scale until it fits what was profiled, so the lowest must."""
    if not harness.family.takes_videos:
        return ""
    for clip in (Clip(*size, num_frames=3, scale=_LEAST_SCALE) for size in _SIZES):
        with suppress(InvalidRequest):
            groups = harness.plan_video(clip).groups
            cost = max(piece.cost for group in groups for piece in group.plan.pieces)
            if cost > most_patches:
                what = f"a piece has {cost} patches, but no dummy's has over {most_patches}"
                raise Failure(f"{_PLAN} or mmcore_dummy_images", what, str(clip))
    return "; videos can be scaled to that"


def cut(harness: Harness) -> str:
    if not harness.family.takes_videos:
        return ""
    clip, other = Clip(num_frames=4), Clip(50, 130, frames=9)
    plan = harness.plan_video(clip)
    group = pickle.loads(pickle.dumps(plan.groups[0]))

    def pixels(*frames: int) -> list[bytes]:
        return [piece.tobytes() for piece in harness.cut_frames(clip, frames, group.plan)]

    kept, case = harness.cut_frames(clip, group.frames, group.plan), f"{clip}, then {other}"
    first, between = [piece.tobytes() for piece in kept], harness.plan_video(other).groups[0]
    harness.cut_frames(other, between.frames, between.plan)
    if repr(harness.plan_video(clip)) != repr(plan):
        raise Failure(f"{_SAMPLE} or {_PLAN}", "planned the same video in two ways", case)
    if pixels(*group.frames) != first:
        raise Failure(_CUT, "its pieces depend on an earlier call", case)
    for index in range(len(group.frames)):
        changed = np.array(group.frames)
        changed[index] += clip.frames
        if pixels(*changed) == first:
            what = f"its pieces do not depend on frame {index} of their group"
            raise Failure(_CUT, what, str(clip))
        if [piece.tobytes() for piece in kept] != first:
            raise Failure(_CUT, "a later call changed the pieces that it gave", case)
    return ", as do a video's"
