"""Chooses among the launch settings of one of the kernels' tuning cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from gpu_timing import rival_seconds

Trying = Callable[[Any], AbstractContextManager[None]]

_LEAST_GAIN = 1.03
_TOLERANCE = 2**-6  # of a row's length: a few steps of bfloat16, for sums in another order
_POISONED_BYTES = 256 << 20


def _under(trying: Trying, launch: Any, run: Callable[[], Tensor]) -> Tensor:
    with trying(launch):
        return run()


def is_right(trying: Trying, launch: Any, built_in: Any, run: Callable[[], Tensor]) -> bool:
    """Whether every row is as under the built-in setting, which the kernels' tests hold."""
    expected = _under(trying, built_in, run).clone()
    # An output that is left unwritten would otherwise still hold the last run's.
    torch.cuda.empty_cache()
    torch.full_like(expected, torch.nan)
    if expected.is_cuda:
        torch.full((_POISONED_BYTES // 2,), torch.nan, dtype=torch.bfloat16, device=expected.device)
    found, expected = _under(trying, launch, run).flatten(1).float(), expected.flatten(1).float()
    lengths = expected.norm(dim=1)
    limits = _TOLERANCE * torch.maximum(lengths, lengths.median())
    return bool(((found - expected).norm(dim=1) <= limits).all())


def fastest(
    trying: Trying, launches: Sequence[Any], run: Callable[[], Tensor], device: torch.device
) -> tuple[Any, float, float]:
    """The winner, its seconds, and those of the first, which is the built-in setting.

    Another wins only if it is right, and faster in every round.
    """
    built_in, *others = launches
    right = [built_in, *(launch for launch in others if is_right(trying, launch, built_in, run))]
    rivals = {str(n): partial(_under, trying, launch, run) for n, launch in enumerate(right)}
    usual, *times = rival_seconds(rivals, device).values()
    best = built_in, median(usual)
    for launch, own in zip(right[1:], times, strict=True):
        wins = all(a * _LEAST_GAIN < b for a, b in zip(own, usual, strict=True))
        if wins and median(own) < best[1]:
            best = launch, median(own)
    return *best, median(usual)
