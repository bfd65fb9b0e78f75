"""Cuts, encoded pieces and merges are cached and shared, so each must follow from its input."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from mmcore.errors import InvalidRequest
from mmcore.plugin import ImagePlan, Pixels
from mmcore.testing import video_hooks
from mmcore.testing.harness import SLOW, Harness
from mmcore.testing.pictures import Picture, landmarks, shrink, smallest_first
from mmcore.testing.probes import sample_pictures
from mmcore.testing.verdicts import ENCODER, Failure, failure_of

_TOLERANCE = 2e-4  # of the largest value: float32 sums depend a little on their order
_BATCH = 6


def difference(got: Tensor, expected: Tensor) -> str | None:
    if got.shape != expected.shape:
        return f"have shape {tuple(got.shape)}, not {tuple(expected.shape)}"
    gap, scale = float((got - expected).abs().max()), float(expected.abs().max())
    return None if gap <= _TOLERANCE * scale else f"differ by {gap:.3g}"


def _same(first: Sequence[Pixels], second: Sequence[Pixels]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def cut(harness: Harness) -> str:
    """In a server, one process plans, another cuts, and a third encodes."""
    pictures = sample_pictures(harness)
    first = {picture: [piece.copy() for piece in harness.cut(picture)] for picture in pictures}
    plans = {picture: harness.plan(picture) for picture in pictures}

    def cut_again(picture: Picture) -> Sequence[Pixels]:
        plan = pickle.loads(pickle.dumps(plans[picture]))
        return harness.family.cut_image(picture.draw(), plan)

    for picture, other in _with_another(pictures):
        case = f"{picture}, then {other}"
        if repr(harness.plan(picture)) != repr(plans[picture]):
            raise Failure("mmcore_plan_image", "planned the same size in two ways", case)
        harness.plan(other)
        with harness.track("mmcore_cut_image", case):
            kept = cut_again(picture)
        if not _same(kept, first[picture]):
            raise Failure("mmcore_cut_image", "its pieces depend on an earlier call", case)
        for later in (replace(picture, seed=picture.seed + 100), other):
            if _same(harness.cut(later), first[picture]):
                what = "gave the same pieces, and so the same cache keys, for different images"
                raise Failure("mmcore_cut_image", what, f"{picture}, in two colourings")
            if not _same(kept, first[picture]):
                raise Failure(
                    "mmcore_cut_image", "a later call changed the pieces that it gave", case
                )
    _check_pieces_are_enough(harness, *pictures)

    case = "these at once, in threads: " + ", ".join(map(str, pictures))
    with harness.track("mmcore_cut_image", case, SLOW), ThreadPoolExecutor(4) as pool:
        together = list(pool.map(cut_again, pictures * 3))
    if not all(map(_same, together, [*first.values()] * 3)):
        raise Failure("mmcore_cut_image", "its pieces depend on calls in other threads", case)
    videos = video_hooks.cut(harness)
    return f"the pieces of {len(pictures)} images follow from the image and its plan alone{videos}"


def _check_pieces_are_enough(harness: Harness, picture: Picture, *others: Picture) -> None:
    def encoded_after(last_cut: Picture) -> Tensor:
        harness.cut(last_cut)
        return harness.encode([piece], str(picture))[0]

    harness.built  # noqa: B018  # start-up cuts the dummies, which must not come in between
    piece = harness.cut(picture)[0].copy()
    expected = encoded_after(picture)
    for other in others:
        gap = difference(encoded_after(other), expected)
        if gap and not difference(encoded_after(picture), expected):  # else the encoder is at fault
            what = (
                f"a piece's encoded rows {gap} once another image has been planned and cut. "
                f"Its shape and bytes must hold all that the encoder needs"
            )
            raise Failure("mmcore_cut_image", what, f"{picture}, then {other}")


def _with_another(pictures: list[Picture]) -> Iterator[tuple[Picture, Picture]]:
    return zip(pictures, [*pictures[1:], pictures[0]], strict=True)


def encoder(harness: Harness) -> str:
    pictures = sample_pictures(harness)
    twin = replace(pictures[0], seed=len(pictures))
    cuts = [(picture, harness.cut(picture)) for picture in (pictures[0], twin, *pictures[1:])]
    named = [
        (f"piece {index % len(pieces)} of {picture}", pieces[index])
        for index in (0, -1)
        for picture, pieces in cuts
        if index == 0 or len(pieces) > 1
    ][:_BATCH]
    alone = [harness.encode([pixels], name)[0] for name, pixels in named]

    def check(batch: Sequence[int]) -> None:
        case = " with ".join(named[index][0] for index in batch)
        encoded = harness.encode([named[index][1] for index in batch], case)
        for index, rows in zip(batch, encoded, strict=True):
            if not torch.isfinite(rows).all():
                raise Failure(ENCODER, "its rows are not finite", case)
            if gap := difference(rows, alone[index]):
                when = "from those that it gets alone" if len(batch) > 1 else "the second time"
                raise Failure(ENCODER, f"the rows of {named[index][0]} {gap} {when}", case)

    everything = range(len(named))
    check([0])
    for batch in (everything, [1, 0]):
        if failure := failure_of(lambda: check(batch)):  # noqa: B023
            for size in range(1, len(batch)):
                for smaller in combinations(batch, size):
                    check(smaller)
            raise failure
    return f"{len(named)} pieces are encoded alike alone and together"


def merge(harness: Harness) -> str:
    [sample, *_] = sample_pictures(harness)
    row = harness.encode(harness.cut(sample)[:1], str(sample))[0][0]
    plans = harness.plans([*sample_pictures(harness), *landmarks()])
    pictures = sorted(plans, key=smallest_first)

    def made_up(plan: ImagePlan, seed: int) -> list[Tensor]:
        noise = torch.Generator().manual_seed(seed)
        return [torch.randn(p.rows, *row.shape, generator=noise).to(row) for p in plan.pieces]

    def check(picture: Picture) -> None:
        plan, case = harness.plan(picture), str(picture)
        pieces = made_up(plan, 0)
        expected = harness.merge(plan, pieces, case).clone()
        if not all(map(torch.equal, pieces, made_up(plan, 0))):
            raise Failure("mmcore_merge", "changed the pieces, which are cached and shared", case)
        other_pieces = harness.merge(plan, made_up(plan, 1), case)
        if torch.equal(other_pieces, expected):
            raise Failure("mmcore_merge", "gave the same rows for different pieces", case)
        other = next(p for p in pictures if repr(plans[p]) != repr(plan) or p == pictures[-1])
        with suppress(InvalidRequest):
            harness.cut(other)
        harness.merge(plans[other], made_up(plans[other], 1), str(other))
        again = harness.merge(pickle.loads(pickle.dumps(plan)), pieces, case)
        if gap := difference(again, expected):
            what = f"its rows {gap} the second time, so they depend on more than its arguments"
            raise Failure("mmcore_merge", what, f"{case}, then {other}, then the first again")

    by_key: dict[str, Picture] = {}
    for picture in pictures:
        plan = plans[picture]
        alike = by_key.setdefault(repr(plan), picture)
        if alike == picture and (failure := failure_of(lambda: check(picture))):  # noqa: B023
            raise shrink(picture, failure, lambda smaller: failure_of(lambda: check(smaller)))
        if pickle.dumps(plan) != pickle.dumps(plans[alike]):
            case = f"{alike} and {picture}"
            merged = [
                harness.merge(one, made_up(one, 0), case).clone() for one in (plan, plans[alike])
            ]
            if difference(*merged):
                what = "two layouts merge differently but have one repr, which is their cache key"
                raise Failure("mmcore_plan_image", what, case)
    return f"{len(by_key)} plans merge repeatably, and leave their pieces unchanged"
