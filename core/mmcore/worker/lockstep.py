"""Rank 0 announces each plan, and the other ranks only execute it.

A step that raises can be rolled back only if it stopped at the same collective on every rank. The
ranks compare their counts in a roll call. If those differ, the process ends and the frontend
restarts the group.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from mmcore.log import logger
from mmcore.sampling_params import SamplingParams
from mmcore.step import (
    Chunk,
    NotFiniteError,
    Piece,
    PlacedImage,
    RunningStep,
    SamplingInput,
    StepPlan,
)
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
        with _exit_on_failure("could not reach the other ranks"):
            self._group.broadcast_object(self._for_followers(plan))
        try:
            return self._runner.launch(plan)
        except DeviceLost:  # this rank ends, so there is nothing to agree on
            raise
        except (Exception, SystemExit) as error:
            with _after_failing(error):
                self._group.broadcast_object(_ROLL_CALL)
                _answer_roll_call(self._runner, self._group)
            raise

    def _for_followers(self, plan: StepPlan) -> StepPlan:
        """Without what only sampling needs, and without pixels, which are scattered."""
        job = plan.job
        job = job and replace(job, pieces=_without_pixels(job.pieces))
        chunks = [*map(_chunk_for_followers, plan.chunks)]
        ops = [
            replace(op, image=op.image and _image_without_pixels(op.image)) for op in plan.cache_ops
        ]
        return replace(plan, chunks=chunks, job=job, cache_ops=ops)


@torch.inference_mode()
def follow(runner: ModelRunner, group: RankGroup, heartbeat: Heartbeat) -> NoReturn:
    previous: RunningStep | None = None
    while True:
        heartbeat.idle = True
        with _exit_on_failure("lost rank 0"):
            plan = group.broadcast_object()
        heartbeat.idle = False
        if plan == _ROLL_CALL:
            with _exit_on_failure("is out of step", _ROLL_CALL_SECONDS):
                _answer_roll_call(runner, group)
            continue
        try:
            launched = runner.launch(plan)
        except DeviceLost:  # this rank ends, so there is nothing to agree on
            raise
        except (Exception, SystemExit) as error:
            with _after_failing(error):
                if group.broadcast_object() != _ROLL_CALL:
                    raise
                _answer_roll_call(runner, group)
            continue
        # Reading the step before keeps the host at most one ahead of its device. New pieces are
        # checked at once, since a retry may encode them again.
        for step in filter(None, [previous, launched if launched.job_done else None]):
            with suppress(NotFiniteError):  # rank 0 sees it too, and deals with it
                step.result()
        previous = None if launched.job_done else launched


def _answer_roll_call(runner: ModelRunner, group: RankGroup) -> None:
    """A GPU's replay queues collectives that the group never sees, so replays count too."""
    if len(set(counts := group.all_gather_object((group.collectives, runner.replays)))) > 1:
        raise RuntimeError(f"the ranks have run {counts} collectives and graphs")


def _after_failing(error: BaseException) -> AbstractContextManager[None]:
    """The cause is logged first, since a short --step-timeout may end the roll call."""
    logger.warning("Rank %d failed (%r).", torch.distributed.get_rank(), error)
    return _exit_on_failure("failed where another did not", _ROLL_CALL_SECONDS)


@contextmanager
def _exit_on_failure(why: str, seconds: float | None = None) -> Iterator[None]:
    def exit_now() -> None:
        logger.error("Rank %d %s, so the group must restart.", torch.distributed.get_rank(), why)
        os._exit(OUT_OF_STEP)

    timer = threading.Timer(seconds, exit_now) if seconds else None
    if timer:
        timer.start()
    try:
        yield
    except BaseException:
        exit_now()
    if timer:
        timer.cancel()


def _chunk_for_followers(chunk: Chunk) -> Chunk:
    own = copy(chunk)
    own.sampling = chunk.sampling and _GREEDY
    own.images = chunk.images and [*map(_image_without_pixels, chunk.images)]
    return own


def _without_pixels(pieces: Sequence[Piece]) -> list[Piece]:
    return [replace(piece, pixels=_NO_PIXELS) for piece in pieces]


def _image_without_pixels(image: PlacedImage) -> PlacedImage:
    return replace(image, pieces=_without_pixels(image.pieces))
