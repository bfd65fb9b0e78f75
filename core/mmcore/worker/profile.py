"""Measures the worst step on the real path, with the plugin's costliest images and scratch KV."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import count

import torch

from mmcore.family import Family
from mmcore.layers import Model
from mmcore.machine import resident_memory, room_under_ulimits
from mmcore.sampling_params import SamplingParams
from mmcore.step import (
    Chunk,
    EncoderJob,
    NotFiniteError,
    Phase,
    Piece,
    PlacedImage,
    SamplingInput,
    StepPlan,
    image_blocks,
    unbroken_runs,
)
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.capture import encoder_batch_sizes
from mmcore.worker.device import Device
from mmcore.worker.dummies import cheap_piece, dummy_images
from mmcore.worker.graphs import decode_sizes
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.mixed_graphs import mixed_sizes
from mmcore.worker.model_runner import ModelRunner
from mmcore.worker.sampler import Sampler
from mmcore.worker.scratch import scratch_runner
from mmcore.worker.weight_cache.trials import Trials
from mmcore_kernels import Kernels

# A CPU is saturated by one piece; a GPU wants many at once.
_GPU_PIECE_BUDGET = 16384
# A CPU would take minutes over a large piece, and its first layers need as much memory as the rest.
_CPU_ENCODER_SECONDS = 3.0
_CPU_ENCODER_SLICES = 4
_DRIVER_BYTES_PER_GRAPH = 8 << 20  # an allowance: torch does not see what the driver holds
_FRAGMENTATION = 1.125  # in service, torch's cache also holds blocks of other steps' sizes
_WARM_UP_TOKENS = 64
_GREEDY = SamplingInput(0, SamplingParams(temperature=0), 0, 0, [0], 1)
_COSTLIEST = replace(
    _GREEDY, params=SamplingParams(top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=5)
)


@dataclass(frozen=True)
class Profile:
    activation_bytes: int  # on a GPU, with the graphs' memory and the penalties' counts
    block_bytes: int
    piece_budget: int = 0
    image_rows: int = 0  # the most encoded rows that one image has
    row_bytes: int = 0
    image_blocks: int = 0  # the most blocks that one image takes in the cache
    pixel_bytes_per_patch: float = 0
    finite: bool = True  # whether the step's values were
    longest_span: int = 0  # of two-way attention


def recall_or_measure(
    trials: Trials, device: Device, tokens: int, measure: Callable[[], Profile]
) -> Profile:
    """An earlier start's profile of a step of `tokens`, if every rank has one."""
    # Under a ulimit, the plan also depends on what the step leaves mapped.
    known = None if room_under_ulimits() else trials.recall("profile", tokens)
    if all(device.all_gather(known is not None)) and known:
        return Profile(**known)
    measured = measure()
    if measured.finite:
        trials.keep(asdict(measured), "profile", tokens)
    return measured


def rehearse(kernels: Kernels, measure: Callable[[], Profile]) -> Profile:
    """Measures with each shape of product computed once, and zeros for the layers that repeat it.

    On a CPU that takes a fraction of the time, and touches the same memory.
    """
    kernels._rehearsed = set()
    try:
        measured = measure()
    finally:
        kernels._rehearsed = None
    # The zeros may be to blame. A second run finds the memory touched, so its figures are too low.
    return measured if measured.finite else replace(measured, finite=measure().finite)


def profile(
    family: Family,
    model: Model,
    layout: CacheLayout,
    tokens: int,
    sequences: int,
    *,
    eager: bool = False,
) -> Profile:
    kernels, groups = layout.kernels, layout.groups
    images = dummy_images(family) if family.takes_images else []
    two_way = images if any(group.two_way for group in groups) else []
    span = max((len(run) for image in two_way for run in unbroken_runs(image.plan)), default=0)
    tokens += span
    blocks = -(-tokens // kernels.page_size)
    for_image = max((image_blocks(groups, [image.plan]) for image in images), default=0)
    entries = blocks + 1 + for_image  # the prefill's, one for all the decodes, and the image's
    sampler = Sampler(kernels, family)
    kept = sampler.prepare(sequences, model.decoder.output_vocab_size)
    runner, buffers = scratch_runner(
        family,
        model,
        layout,
        sampler,
        entries=entries,
        context=tokens,
        step_tokens=tokens,
        sequences=sequences,
        image_blocks=for_image,
    )
    length = tokens - sequences + 1
    views, _ = buffers.dummy_views(range(blocks))
    prefill = Chunk(0, Phase.PREFILL, 0, [0] * length, views, sampling=_COSTLIEST)
    prefill.targets = [0] * min(length, 64)
    # A CPU samples row by row, so there one costly row is the worst case.
    on_cpu = kernels.device.type == "cpu"
    sampling, (views, _) = _GREEDY if on_cpu else _COSTLIEST, buffers.dummy_views([blocks])
    decodes = [Chunk(i, Phase.DECODE, 0, [0], views, sampling=sampling) for i in range(sequences)]
    plan = StepPlan([prefill, *decodes[1:]])
    # Graphs have a pool of their own, which eager steps cannot borrow from.
    pooled = kernels.can_capture and not (eager or on_cpu)
    if pooled and family.graphs().decode:
        kept += _decode_graph_bytes(family, model, kernels, runner, decodes)
        kept += _mixed_graph_bytes(family, model, kernels, runner, plan)
    steps: list[LaunchedStep] = []
    plans = [plan, *([] if on_cpu else _with_other_kernels(prefill, decodes))]
    if not images:
        activations = _peak_growth(kernels.device, lambda: steps.extend(map(runner.launch, plans)))
        return Profile(activations + kept, layout.block_bytes, finite=_are_finite(steps))

    costliest = max((piece for image in images for piece in image.pieces), key=lambda p: p.cost)
    budget = max(costliest.cost, 0 if on_cpu else min(_GPU_PIECE_BUDGET, 2 * tokens))
    largest = max(images, key=_rows)
    encoded, cheap = runner.encoder.encoded, cheap_piece(family, costliest) if on_cpu else None
    sample = cheap or costliest

    def worst_step() -> None:
        job = EncoderJob(0, [costliest] * (budget // costliest.cost))
        if cheap:
            _encode_for_a_while(runner, job)
            job = EncoderJob(1, [cheap])
        steps.append(runner.launch(StepPlan(job=job, finish_job=True)))
        like = encoded[sample.key]
        for piece in largest.pieces:  # only their shapes matter to the merge
            encoded.setdefault(piece.key, like.new_zeros(piece.rows, *like.shape[1:]))
        own = range(blocks + 1, entries)
        prefill.cache, ops = buffers.dummy_views(range(blocks), own, largest.plan.cross_rows)
        plan.cache_ops = [replace(op, image=largest) for op in ops]
        first = replace(largest, start=-largest.span.start)
        prefill.images = [first] if first.has_features_in(0, length) else []
        steps.extend(map(runner.launch, plans))

    if pooled:
        kept += _encoder_graph_bytes(family, kernels, runner, costliest, budget)
    activations = _peak_growth(kernels.device, worst_step) + kept
    row_bytes = encoded[sample.key][0].nbytes
    if cheap:
        activations += 2 * costliest.rows * row_bytes  # a result and its copy, perhaps not reached
    per_patch = max(piece.pixels.nbytes / piece.cost for piece in largest.pieces)
    image = (budget, _rows(largest), row_bytes, for_image, per_patch)
    return Profile(activations, layout.block_bytes, *image, _are_finite(steps), span)


def _with_other_kernels(prefill: Chunk, decodes: list[Chunk]) -> list[StepPlan]:
    """Small steps that compile what the largest does not use, so that no request waits for that."""
    sampled = replace(prefill, token_ids=prefill.token_ids[:_WARM_UP_TOKENS], targets=())
    return [StepPlan([sampled]), StepPlan(decodes[:1])]


def _are_finite(steps: list[LaunchedStep]) -> bool:
    try:
        for step in steps:
            step.result()
    except NotFiniteError:
        return False
    return True


def _encode_for_a_while(runner: ModelRunner, job: EncoderJob) -> None:
    deadline = time.monotonic() + _CPU_ENCODER_SECONDS
    for slices in count(1):
        done = runner.launch(StepPlan(job=job)).job_done
        if done or (slices >= _CPU_ENCODER_SLICES and time.monotonic() > deadline):
            return


def _decode_graph_bytes(
    family: Family, model: Model, kernels: Kernels, runner: ModelRunner, decodes: list[Chunk]
) -> int:
    """The largest graph's activations, and the logits that all share."""
    declared = family.graphs().decode_batch_sizes
    if not (sizes := decode_sizes(declared, len(decodes), kernels.device)):
        return 0
    plan = StepPlan([replace(chunk, sampling=_GREEDY) for chunk in decodes[: sizes[-1]]])
    kept = sizes[-1] * model.decoder.output_vocab_size * 4 + _driver_bytes(model, sizes)
    return _peak_growth(kernels.device, lambda: runner.launch(plan)) + kept


def _mixed_graph_bytes(
    family: Family, model: Model, kernels: Kernels, runner: ModelRunner, largest: StepPlan
) -> int:
    """The largest graph's activations, and the inputs and the result that all share."""
    (prefill, *decodes), width = largest.chunks, model.decoder.width
    sizes = mixed_sizes(width, len(prefill.token_ids) + len(decodes))
    decodes = decodes[: sizes[-1] - 1]
    prefill = replace(prefill, token_ids=prefill.token_ids[: sizes[-1] - len(decodes)], targets=())
    plan = StepPlan([replace(chunk, sampling=None) for chunk in (prefill, *decodes)])
    tables = 2 + len(family.claim.decoder.inner_feature_layers)
    kept = tables * sizes[-1] * width * 4 + _driver_bytes(model, sizes)
    return _peak_growth(kernels.device, lambda: runner.launch(plan)) + kept


def _driver_bytes(model: Model, sizes: list[int]) -> int:
    variants = 2 if any(state.holds_images for state in model.decoder.layer_states) else 1
    return variants * len(sizes) * _DRIVER_BYTES_PER_GRAPH


def _encoder_graph_bytes(
    family: Family, kernels: Kernels, runner: ModelRunner, piece: Piece, budget: int
) -> int:
    """The largest graph's activations, and the pixels and rows that are kept for each shape."""
    declared = family.graphs()
    if not (sizes := encoder_batch_sizes(family, declared, kernels, budget)):
        return 0
    plan = StepPlan(job=EncoderJob(1, [piece] * sizes[-1]), finish_job=True)
    activations = _peak_growth(kernels.device, lambda: runner.launch(plan))
    rows = runner.encoder.encoded[piece.key].nbytes
    kept = sizes[-1] * rows + len(sizes) * _DRIVER_BYTES_PER_GRAPH
    return activations + sum(kept + sizes[-1] * one.nbytes for one in declared.encoder_pieces)


def _rows(image: PlacedImage) -> int:
    return sum(piece.rows for piece in image.pieces)


def _peak_growth(device: torch.device, work: Callable[[], object]) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        work()
        return int((torch.cuda.max_memory_reserved(device) - before) * _FRAGMENTATION)

    # The system's own high-water mark may date from loading, or from the caller's program.
    readings, finished = [resident_memory()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.005):
            readings.append(resident_memory())

    watcher = threading.Thread(target=watch, name="mmcore-profile")
    watcher.start()
    try:
        work()
    finally:
        finished.set()
        watcher.join()
    return max(*readings, resident_memory()) - readings[0]
