"""Rank 0 announces each plan, and the other ranks only execute it.

A step that raises can be rolled back only if it stopped at the same collective on every rank. A
roll call finds that out; otherwise the process ends, and the front restarts the group.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from mmcore.log import logger
from mmcore.sampling_params import SamplingParams
from mmcore.step import NotFiniteError, Piece, PlacedImage, RunningStep, SamplingInput, StepPlan
from mmcore.worker.collectives import RankGroup
from mmcore.worker.faults import DeviceLost
from mmcore.worker.model_runner import ModelRunner
from mmcore.worker.rank_info import OUT_OF_STEP, Heartbeat
from mmcore.worker.sampler import TokenSampler

_ROLL_CALL = "roll call"
_ROLL_CALL_SECONDS = 5.0
_GREEDY = SamplingInput(0, SamplingParams(temperature=0), 0, 0, (), 0)
_NO_PIXELS = np.empty(0, np.uint8)


class SharedSampler:
    """Every rank takes rank 0's tokens, which the next step may read before any host has."""

    def __init__(self, sampler: TokenSampler, group: RankGroup) -> None:
        self._sampler, self._group = sampler, group

    def choose(
        self, logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        tokens, top_logits = self._sampler.choose(logits, inputs, in_flight)
        self._group.broadcast(tokens)
        return tokens, top_logits


class Leader:
    def __init__(self, runner: ModelRunner, group: RankGroup) -> None:
        self._runner, self._group = runner, group

    def launch(self, plan: StepPlan) -> RunningStep:
        with _or_leave("could not reach the other ranks"):
            self._group.announce(self._for_followers(plan))
        try:
            return self._runner.launch(plan)
        except DeviceLost:  # this rank ends, so there is nothing to agree on
            raise
        except (Exception, SystemExit) as error:
            with _or_leave(f"failed ({error!r}), and the others did not", _ROLL_CALL_SECONDS):
                self._group.announce(_ROLL_CALL)
                _answer_roll_call(self._group)
            raise

    def _for_followers(self, plan: StepPlan) -> StepPlan:
        """Without what only sampling needs, and without pixels, which are scattered."""
        job = plan.job
        job = job and replace(job, pieces=_without_pixels(job.pieces))
        chunks = [
            replace(c, sampling=c.sampling and _GREEDY, images=[*map(_bare, c.images)])
            for c in plan.chunks
        ]
        ops = [replace(op, image=op.image and _bare(op.image)) for op in plan.cache_ops]
        return replace(plan, chunks=chunks, job=job, cache_ops=ops)


@torch.inference_mode()
def follow(runner: ModelRunner, group: RankGroup, heartbeat: Heartbeat) -> NoReturn:
    previous: RunningStep | None = None
    while True:
        heartbeat.idle = True
        with _or_leave("lost rank 0"):
            plan = group.announce()
        heartbeat.idle = False
        if plan == _ROLL_CALL:
            with _or_leave("is out of step", _ROLL_CALL_SECONDS):
                _answer_roll_call(group)
            continue
        try:
            launched = runner.launch(plan)
        except DeviceLost:  # this rank ends, so there is nothing to agree on
            raise
        except (Exception, SystemExit) as error:
            with _or_leave(f"failed ({error!r}), and rank 0 did not", _ROLL_CALL_SECONDS):
                if group.announce() != _ROLL_CALL:
                    raise
                _answer_roll_call(group)
            continue
        # Reading the step before keeps the host at most one ahead of its device. New pieces are
        # checked at once, since a retry may encode them again.
        for step in filter(None, [previous, launched if launched.job_done else None]):
            with suppress(NotFiniteError):  # rank 0 sees it too, and deals with it
                step.result()
        previous = None if launched.job_done else launched


def _answer_roll_call(group: RankGroup) -> None:
    if len(set(counts := group.exchange(group.collectives))) > 1:
        raise RuntimeError(f"the ranks have run {counts} collectives")


@contextmanager
def _or_leave(why: str, seconds: float | None = None) -> Iterator[None]:
    def leave() -> None:
        logger.error("Rank %d %s, so the group must restart.", torch.distributed.get_rank(), why)
        os._exit(OUT_OF_STEP)

    timer = threading.Timer(seconds, leave) if seconds else None
    if timer:
        timer.start()
    try:
        yield
    except BaseException:
        leave()
    if timer:
        timer.cancel()


def _without_pixels(pieces: Sequence[Piece]) -> list[Piece]:
    return [replace(piece, pixels=_NO_PIXELS) for piece in pieces]


def _bare(image: PlacedImage) -> PlacedImage:
    return replace(image, pieces=_without_pixels(image.pieces))
