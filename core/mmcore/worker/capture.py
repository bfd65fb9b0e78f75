"""Captures the stages that a plugin declares. A stage that fails runs eagerly, on every rank."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from mmcore.family import Family
from mmcore.layers import Decoder, Encoder, Model
from mmcore.log import logger
from mmcore.plugin import Graphs
from mmcore.step import Capacity
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.drafting.coarse_copy import CoarseCopy
from mmcore.worker.drafting.head import HeadDrafter
from mmcore.worker.encoder_graphs import EncoderGraphs
from mmcore.worker.faults import raise_if_device_is_lost
from mmcore.worker.graphs import DecodeGraphs, batch_sizes, decode_sizes
from mmcore.worker.mixed_graphs import MixedGraphs, mixed_sizes
from mmcore.worker.mixed_proof import capture_mixed
from mmcore.worker.weight_cache.trials import Trials
from mmcore_kernels import CaptureError, Kernels

T = TypeVar("T")

_MOST_DRAFTING_ROWS = 32


@dataclass
class CapturedGraphs:
    decode: DecodeGraphs | None = None
    encoder: Encoder | None = None  # stands in for the model's
    verify: DecodeGraphs | None = None  # for decode steps with drafts; often the same as `decode`
    draft: DecodeGraphs | None = None  # of the model in fewer bits, or of its multi-token head
    mixed: MixedGraphs | None = None  # for the steps that `decode` does not serve
    wants_mixed: bool = False  # on this kind of device

    @property
    def statuses(self) -> dict[str, str]:
        stages: dict[str, object] = {"decode": self.decode, "encoder": self.encoder}
        stages |= {"mixed": self.mixed} if self.wants_mixed else {}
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
    trials: Trials | None = None,
    coarse: CoarseCopy | None = None,
    head: HeadDrafter | None = None,
) -> CapturedGraphs:
    """`agree` is given each attempted stage's success, and says whether to use its graphs."""
    captured = CapturedGraphs(wants_mixed=_is_wanted("MMCORE_CPU_MIXED_GRAPHS", kernels))
    if eager or not kernels.can_capture:
        return captured

    def attempt(stage: str, capture: Callable[[], T], level: int = logging.WARNING) -> T | None:
        graphs, cause = None, "it failed on another rank"
        try:
            graphs = capture()
        except Exception as error:
            raise_if_device_is_lost(kernels.device)
            cause = str(error) if isinstance(error, CaptureError) else repr(error)
        if agree(graphs is not None) and graphs is not None:
            return graphs
        logger.log(level, "The %s runs eagerly, because its capture failed: %s", stage, cause)
        return None

    declared, encoder = family.graphs(), model.encoder
    longest_run = 1 + capacity.most_drafts
    most_rows = max(capacity.sequences, longest_run)
    sizes_up_to = partial(decode_sizes, declared.decode_batch_sizes, device=kernels.device)
    if declared.decode and (sizes := sizes_up_to(most_rows)):
        # The ranks run the check together, so all must shorten it or none.
        passed = trials is not None and agree(bool(trials.recall("graphs", sizes)))

        whole = head.decoder if head else model.decoder

        def decode(
            stage: str, sizes: list[int], longest_run: int, decoder: Decoder = whole
        ) -> DecodeGraphs | None:
            common = kernels, decoder, buffers, sizes, capacity
            capture = partial(DecodeGraphs, *common, passed_before=passed, longest_run=longest_run)
            return attempt(stage, capture)

        if buffers.is_sequential:  # then a graph for lone rows does not serve longer runs
            lone = sizes_up_to(capacity.sequences)
            captured.decode = decode("decode step", lone, 1) if lone else None
        else:
            captured.decode = captured.verify = decode("decode step", sizes, longest_run)
        few = [size for size in sizes if size <= max(_MOST_DRAFTING_ROWS, longest_run)]
        # A CPU's replay computes only the rows in use, so one size will do.
        few = few[-1:] if kernels.device.type == "cpu" else few
        if captured.decode and few and capacity.most_drafts and buffers.is_sequential:
            captured.verify = decode("check of drafts", few, longest_run)
        if captured.decode and few and coarse:
            with coarse.in_use():
                captured.draft = decode("draft step", few, longest_run)
        if captured.decode and few and head:
            captured.draft = decode("multi-token head", few, 1, head.step)
        if trials and passed != bool(captured.decode):
            trials.keep(bool(captured.decode), "graphs", sizes)
    if encoder and (
        counts := encoder_batch_sizes(family, declared, kernels, capacity.piece_budget)
    ):
        captured.encoder = attempt(
            "encoder", lambda: EncoderGraphs(kernels, encoder, declared.encoder_pieces, counts)
        )
    if captured.decode and captured.wants_mixed and allows_mixed():
        buckets = mixed_sizes(model.decoder.width, capacity.step_rows)
        parts = kernels, model.decoder, family.claim.decoder, buffers, buckets, capacity
        # The plugin has promised nothing about prefills, so a failure is no cause for a warning.
        captured.mixed = attempt("mixed step", partial(capture_mixed, *parts), logging.INFO)
    if kernels.device.type == "cuda":
        kernels.release_scratch()
    return captured


def allows_mixed() -> bool:
    """--enforce-eager would take the decode graphs as well."""
    return os.environ.get("MMCORE_MIXED_GRAPHS") != "0"


def _is_wanted(variable: str, kernels: Kernels) -> bool:
    """A graph cannot give way, and on a CPU one tile or prefill lasts for many decode steps."""
    return kernels.device.type != "cpu" or os.environ.get(variable) == "1"


def encoder_batch_sizes(
    family: Family, declared: Graphs, kernels: Kernels, budget: int
) -> list[int]:
    """Those to capture: none beyond the job that was profiled."""
    wanted = _is_wanted("MMCORE_CPU_ENCODER_GRAPHS", kernels)
    if not (wanted and family.takes_images and len(declared.encoder_pieces)):
        return []
    options = family.dummy_options
    plans = [family.plan_image(*image.size, options) for image in family.dummy_images()]
    costs = [piece.cost for plan in plans for piece in plan.pieces]
    return batch_sizes(declared.encoder_batch_sizes, budget // max(costs) if costs else 0)
