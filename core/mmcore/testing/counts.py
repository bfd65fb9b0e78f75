"""Over thousands of image sizes: is each plan what gets produced, and within the dummy profile?"""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from mmcore.errors import InvalidRequest
from mmcore.plugin import ImagePlan
from mmcore.testing import video_hooks
from mmcore.testing.harness import Harness
from mmcore.testing.pictures import Picture, landmarks, shrink, smallest_first, sweep
from mmcore.testing.verdicts import ENCODER, Failure, failure_of

# Every size is planned. The later stages take as many as these allow, so a large model is checked
# on fewer sizes, and every run on the same ones.
_MERGED_VALUES = 2_000_000_000
_CUT_VALUES = 400_000_000
_LEAST_CUT_VALUES = 100_000  # what a call costs, however small its image
_ENCODED_PATCHES = 30_000
_BOUNDARIES = 150

_MEASURES: dict[str, Callable[[ImagePlan], int]] = {
    "patches in its costliest piece": lambda plan: max(piece.cost for piece in plan.pieces),
    "encoded rows": lambda plan: sum(piece.rows for piece in plan.pieces),
    "cross-attention rows": lambda plan: plan.cross_rows,
}


def _outline(plan: ImagePlan) -> Hashable:
    return tuple(plan.pieces), len(plan.token_ids), plan.cross_rows


class _Survey:
    """The sizes to try, with both sides of the places where the plan changes."""

    def __init__(self, harness: Harness) -> None:
        self._harness, checkpoint = harness, harness.family.checkpoint
        self.outlines: dict[Picture, Hashable] = {}  # None where it is refused or fails
        self.measures: dict[Picture, list[int]] = {}
        self.dummies = harness.dummies()
        configs = [checkpoint.config, checkpoint.image_config, checkpoint.read_json("params.json")]
        for picture in (*self.dummies, *sweep({"": configs})):
            self._look_at(picture)
        self.boundaries = [side for pair in self._changes() for side in self._bisect(*pair)]
        self.pictures = sorted(self.outlines, key=smallest_first)

    def _look_at(self, picture: Picture) -> Hashable:
        if picture not in self.outlines:
            plan = self._harness.plans([picture]).get(picture)
            self.outlines[picture] = plan and hash(_outline(plan))
            if plan:
                self.measures[picture] = [measure(plan) for measure in _MEASURES.values()]
        return self.outlines[picture]

    def _changes(self) -> list[tuple[Picture, Picture]]:
        """One pair of sizes in a row or a column for each change from one outline to another."""
        pairs: dict[Hashable, tuple[Picture, Picture]] = {}
        for along, across in (("width", "height"), ("height", "width")):
            lines: dict[Hashable, list[Picture]] = {}
            for picture in sorted(self.outlines, key=lambda p: getattr(p, along)):
                line = getattr(picture, across), picture.low_detail, picture.scale
                lines.setdefault(line, []).append(picture)
            for before, after in (pair for own in lines.values() for pair in pairwise(own)):
                if self.outlines[before] != self.outlines[after]:
                    pairs.setdefault((self.outlines[before], self.outlines[after]), (before, after))
        return sorted(pairs.values(), key=lambda pair: pair[1].area)[:_BOUNDARIES]

    def _bisect(self, low: Picture, high: Picture) -> tuple[Picture, Picture]:
        while high.width - low.width + high.height - low.height > 1:
            width, height = (low.width + high.width) // 2, (low.height + high.height) // 2
            middle = replace(low, width=width, height=height)
            same = self._look_at(middle) == self.outlines[low]
            low, high = (middle, high) if same else (low, middle)
        return low, high

    def by_interest(self) -> Iterable[Picture]:
        """Faults first, then what differs from all before it, then the rest."""
        unplanned = [picture for picture in self.pictures if picture not in self.measures]
        smallest = {self.outlines[picture]: picture for picture in reversed(self.pictures)}
        unlike = sorted(smallest.values(), key=smallest_first)
        usual = sorted(landmarks(), key=smallest_first)
        thin = [picture for picture in usual if picture.area < 1 << 20]
        return dict.fromkeys(
            [*unplanned, *thin, *self.boundaries, *unlike, *self.dummies, *usual, *self.pictures]
        )


_survey = cache(_Survey)


class _Production:
    """Runs a size through the stages. Rows are encoded once for each shape of piece."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._vocabulary = harness.built.model.decoder.input_vocab_size
        self._encoded_rows: dict[Hashable, int] = {}
        self._proportions: set[float] = set()
        self._merged: set[int] = set()
        self._row: Tensor | None = None
        self.left = {"merge": _MERGED_VALUES, "cut": _CUT_VALUES, "encode": _ENCODED_PATCHES}
        self.counts = dict.fromkeys(("plan", *self.left), 0)

    def run(self, picture: Picture) -> None:
        plan = self._harness.plan(picture)
        self.counts["plan"] += 1
        self._check_plan(picture, plan)
        if self.left["cut"] > 0:
            self._cut_and_encode(picture, plan)
        if self.left["merge"] > 0 and self._row is not None:
            self._merge(picture, plan, self._row)

    def _spend(self, stage: str, amount: int) -> None:
        self.left[stage] -= amount
        self.counts[stage] += 1

    def _check_plan(self, picture: Picture, plan: ImagePlan) -> None:
        if (largest := max(plan.token_ids)) >= self._vocabulary:
            what = f"planned the token id {largest}, but the ids end at {self._vocabulary - 1}"
            raise Failure("mmcore_plan_image", what, str(picture))
        with self._harness.track("mmcore_plan_image", str(picture)):
            pickle.dumps(plan.layout)  # it crosses processes
        if address := re.search(r"<[^<]* at 0x\w+>", repr(plan.layout)):
            what = f"the layout's repr is a cache key, but has an address in it: {address[0]}"
            raise Failure("mmcore_plan_image", re.sub(r"0x\w+", "0x...", what), str(picture))

    def _cut_and_encode(self, picture: Picture, plan: ImagePlan) -> None:
        pieces = self._harness.cut(picture)
        self._spend("cut", max(picture.area + sum(p.size for p in pieces), _LEAST_CUT_VALUES))
        for index, (pixels, planned) in enumerate(zip(pieces, plan.pieces, strict=True)):
            kind = pixels.shape, pixels.dtype
            # Once the allowance is spent, as much again goes to plans that are out of proportion.
            proportion = pixels.size / planned.rows
            least = 0 if proportion in self._proportions else -_ENCODED_PATCHES
            if kind not in self._encoded_rows and self.left["encode"] > least:
                self._proportions.add(proportion)
                [rows] = self._harness.encode([pixels], f"piece {index} of {picture}")
                self._spend("encode", planned.cost)
                self._encoded_rows[kind], self._row = len(rows), rows[0]
            if self._encoded_rows.get(kind, planned.rows) != planned.rows:
                [rows] = self._harness.encode([pixels], f"piece {index} of {picture}")
                if len(rows) != planned.rows:  # else its rows depend on more than its shape
                    raise Failure(
                        f"mmcore_plan_image, mmcore_cut_image or {ENCODER}",
                        f"piece {index} was planned with {planned.rows} rows, but its pixels, of "
                        f"shape {pixels.shape}, were encoded as {len(rows)}",
                        str(picture),
                    )

    def _merge(self, picture: Picture, plan: ImagePlan, row: Tensor) -> None:
        if (
            key := hash((_outline(plan), len(plan.feature_positions), repr(plan.layout)))
        ) in self._merged:
            return self._spend("merge", 0)
        pieces = [torch.zeros_like(row).repeat(p.rows, *[1] * row.dim()) for p in plan.pieces]
        try:
            self._harness.merge(plan, pieces, str(picture))
        except Failure as failure:
            raise Failure("mmcore_plan_image or mmcore_merge", failure.what, failure.case) from None
        self._merged.add(key)
        return self._spend("merge", sum(piece.numel() for piece in pieces))

    def failure(self, picture: Picture) -> Failure | None:
        return failure_of(lambda: self.run(picture))


def rows(harness: Harness) -> str:
    harness.need_images()
    production, survey = _Production(harness), _survey(harness)
    for picture in survey.by_interest():
        if failure := production.failure(picture):
            raise shrink(picture, failure, _Production(harness).failure)
    planned, merged, cut, encoded = production.counts.values()
    if not cut:
        raise Failure("mmcore_plan_image", "refuses every image", str(landmarks()[0]))
    return (
        f"{planned} sizes planned, {merged} merged and {cut} cut; {encoded} "
        f"{'shape' if encoded == 1 else 'shapes'} of piece encoded{video_hooks.rows(harness)}"
    )


def profile(harness: Harness) -> str:
    harness.need_images()
    survey = _survey(harness)
    plans = [harness.plan(dummy) for dummy in survey.dummies]
    most = {name: max(map(measure, plans)) for name, measure in _MEASURES.items()}

    def excess(picture: Picture) -> Failure | None:
        for plan in harness.plans([picture]).values():
            for name, measure in _MEASURES.items():
                if measure(plan) > most[name]:
                    what = (
                        f"this image has {measure(plan)} {name}, but no dummy has over {most[name]}"
                    )
                    return Failure("mmcore_dummy_images", what, str(picture))
        return None

    suspects = (
        picture
        for picture in survey.pictures
        if any(map(int.__gt__, survey.measures.get(picture, ()), most.values()))
    )
    for picture in (*suspects, *_around(survey.dummies)):
        if failure := excess(picture):
            raise shrink(picture, failure, excess)
    _check_costs_are_honest(harness, survey.dummies)
    bounds = " or ".join(f"{size} {name}" for name, size in most.items() if size)
    videos = video_hooks.profile(harness, most["patches in its costliest piece"])
    return f"none of {len(survey.measures)} sizes has over {bounds}{videos}"


def _around(dummies: Iterable[Picture]) -> Iterator[Picture]:
    """Other shapes of the dummies' area and beyond, where rounding may leave room for more."""
    for dummy in dummies:
        for scale in (1, 2):
            for step in range(-96, 97):
                stretch = 2 ** (step / 24)
                width, height = dummy.width * scale * stretch, dummy.height * scale / stretch
                yield Picture(max(1, round(width)), max(1, round(height)))


def _check_costs_are_honest(harness: Harness, dummies: Iterable[Picture]) -> None:
    """A plan that understates a piece's cost would hide it from the comparison of costs."""
    largest = max(piece.size for dummy in dummies for piece in harness.cut(dummy))

    def check(picture: Picture) -> None:
        if (size := max(piece.size for piece in harness.cut(picture))) > largest:
            what = f"a piece of this image has {size} values, but no dummy's has over {largest}"
            raise Failure("mmcore_dummy_images", what, str(picture))

    for picture in sorted(harness.plans(landmarks()), key=smallest_first):
        with suppress(InvalidRequest):
            if not picture.low_detail and (failure := failure_of(lambda: check(picture))):  # noqa: B023
                raise shrink(picture, failure, lambda other: failure_of(lambda: check(other)))
