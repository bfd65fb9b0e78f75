"""Captures the stages that a plugin declares. A stage that fails runs eagerly, on every rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from mmcore.family import Family
from mmcore.layers import Encoder, Model
from mmcore.log import logger
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.graphs import DecodeGraphs, batch_sizes
from mmcore.worker.step import Capacity
from mmcore_kernels import CaptureError, Kernels

T = TypeVar("T")


@dataclass
class CapturedGraphs:
    decode: DecodeGraphs | None = None
    encoder: Encoder | None = None  # stands in for the model's

    @property
    def statuses(self) -> dict[str, str]:
        stages = {"decode": self.decode, "encoder": self.encoder}
        return {name: "captured" if graphs else "eager" for name, graphs in stages.items()}


def capture_graphs(
    family: Family,
    model: Model,
    kernels: Kernels,
    buffers: BatchBuffers,
    capacity: Capacity,
    *,
    eager: bool = False,
    agree: Callable[[bool], bool] = lambda succeeded: succeeded,
) -> CapturedGraphs:
    """`agree` is given each attempted stage's success, and says whether to use its graphs."""
    captured = CapturedGraphs()
    if eager or not kernels.can_capture:
        return captured
    declared = family.graphs()
    sizes = batch_sizes(declared.decode_batch_sizes, capacity.sequences)
    if declared.decode and sizes:
        captured.decode = _attempt(
            "decode step",
            lambda: DecodeGraphs(kernels, model.decoder, buffers, sizes, capacity),
            agree,
        )
    return captured


def _attempt(stage: str, capture: Callable[[], T], agree: Callable[[bool], bool]) -> T | None:
    graphs, cause = None, "it failed on another rank"
    try:
        graphs = capture()
    except Exception as error:
        cause = str(error) if isinstance(error, CaptureError) else repr(error)
    if agree(graphs is not None) and graphs is not None:
        return graphs
    logger.warning("The %s runs eagerly, because its capture failed: %s", stage, cause)
    return None
