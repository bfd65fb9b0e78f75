"""Times rivals in turns, because the machine's speed drifts."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median

Figures = dict[str, list[float]]  # one for each round


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    """After one round that only warms up."""
    figures: Figures = {name: [] for name in measures}
    for _ in range(1 + rounds):
        for name, measure in measures.items():
            figures[name].append(measure())
    return {name: own[1:] for name, own in figures.items()}


def ratio(above: list[float], below: list[float]) -> float:
    """Within each round, so that drift cancels."""
    return median(a / b for a, b in zip(above, below, strict=True))
