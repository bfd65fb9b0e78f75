"""Runs a plugin's probes on the real path, and refuses a model that differs from its reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, zip_longest

import numpy as np
import torch
from torch import Tensor

from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.layer_state import PagedState
from mmcore.layers import Model
from mmcore.log import logger
from mmcore.plugin import Probe
from mmcore.sampling_params import SamplingParams
from mmcore.step import Chunk, EncoderJob, Phase, PlacedImage, SamplingInput, StepPlan
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.dummies import placed_image
from mmcore.worker.scratch import scratch_runner

# The logits' error, as a share of their spread. Unrelated logits give 1.4. In 16 bits or with int8,
# two right ways to compute a deep model differ by several hundredths.
_EXACT, _ROUNDED = 1e-3, 0.2
_GREEDY = SamplingParams(temperature=0)


class _Recorder:
    """Stands in for the sampler, and keeps the logits by request id."""

    def __init__(self) -> None:
        self.logits: dict[int, list[Tensor]] = {}

    def choose(
        self, logits: Tensor, inputs: Sequence[SamplingInput], in_flight: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        for row, sampling in zip(logits, inputs, strict=True):
            self.logits.setdefault(sampling.request_id, []).append(row.clone())
        top, tokens = logits.max(-1)
        return tokens.int(), top


def check_probes(
    family: Family, model: Model, layout: CacheLayout, step_tokens: int, *, quantised: bool
) -> None:
    if not (probes := family.probes(model)):
        return
    if not all(isinstance(group.layer_state, PagedState) for group in layout.groups):
        raise StartupError(
            f"The {family.claim.family} plugin has mmcore_probes, which runs only decoders whose "
            f"layers keep the keys and values of text. Remove the hook."
        )
    images = [_place_images(family, probe, number) for number, probe in enumerate(probes)]
    ours = _run(family, model, layout, step_tokens, probes, images)
    allowed = _EXACT if layout.dtype == torch.float32 and not quantised else _ROUNDED
    errors = [_error(own, probe.logits) for own, probe in zip(ours, probes, strict=True)]
    for probe, error in zip(probes, errors, strict=True):
        if math.isnan(error):
            raise StartupError(
                f"The logits for {probe.prompt!r} are not finite. In float16 that usually means "
                f"overflow: try --dtype bfloat16 or float32."
            )
        if error > allowed:
            raise _refusal(
                family,
                probe,
                f"the logits differ from the reference's by {error:.2g} of their spread, where "
                f"rounding explains {allowed}",
            )
    logger.info("The model agrees with its reference, to %.1g of the logits' spread.", max(errors))


def _place_images(family: Family, probe: Probe, number: int) -> list[PlacedImage]:
    ids: list[int] = []
    placed: list[PlacedImage] = []
    for token in family.tokenizer.encode_prompt(probe.prompt, add_special_tokens=False).token_ids:
        if token >= 0 or len(placed) == len(probe.images):
            ids.append(token)
            continue
        name = b"%d.%d" % (number, len(placed))
        placed.append(placed_image(family, probe.images[len(placed)], name, start=len(ids)))
        ids += placed[-1].plan.token_ids
    for index, (own, theirs) in enumerate(zip_longest(ids, probe.token_ids)):
        if own != theirs:
            raise _refusal(family, probe, f"token {index} is {own}, and the reference's {theirs}")
    return placed


def _run(
    family: Family,
    model: Model,
    layout: CacheLayout,
    step_tokens: int,
    probes: Sequence[Probe],
    images: Sequence[Sequence[PlacedImage]],
) -> list[Tensor]:
    """Each step has the next chunk of every probe, on a cache of their own."""
    kernels, lengths = layout.kernels, [len(probe.token_ids) for probe in probes]
    entries = -(-max(lengths) // kernels.page_size)
    recorder = _Recorder()
    runner, buffers = scratch_runner(
        family,
        model,
        layout,
        recorder,
        entries=entries * len(probes),
        context=max(lengths),
        step_tokens=sum(lengths),
        sequences=len(probes),
    )
    pieces = (piece for own in images for image in own for piece in image.pieces)
    for number, piece in enumerate(pieces):
        runner.launch(StepPlan(job=EncoderJob(number, [piece]), finish_job=True))
    two_way, runs = any(group.two_way for group in layout.groups), []
    for number, (probe, own) in enumerate(zip(probes, images, strict=True)):
        views, _ = buffers.dummy_views(range(number * entries, (number + 1) * entries))
        runs.append(_chunks(number, probe, own, views, step_tokens, two_way))
    for chunks in zip_longest(*runs):
        runner.launch(StepPlan([chunk for chunk in chunks if chunk]))
    return [torch.stack(recorder.logits[number]) for number in range(len(probes))]


def _chunks(
    number: int,
    probe: Probe,
    images: Sequence[PlacedImage],
    views: Sequence[object],
    step_tokens: int,
    two_way: bool,
) -> list[Chunk]:
    """At least two chunks of prefill, and then a token at a time."""
    ids, positions = list(probe.token_ids), _positions(len(probe.token_ids), images)
    prompt = len(ids) - len(probe.logits) + 1
    whole = [image.span for image in images] if two_way else []
    cuts = range(0, prompt, max(1, min(step_tokens, (prompt + 1) // 2)))
    starts = {next((span.start for span in whole if cut in span), cut) for cut in cuts}
    chunks = []
    for start, stop in pairwise(sorted({*starts, *range(prompt, len(ids) + 1)})):
        phase = Phase.PREFILL if start < prompt else Phase.DECODE
        chunk = Chunk(number, phase, start, ids[start:stop], views)
        chunk.images = [image for image in images if image.has_features_in(start, stop)]
        if len(positions) > 1 and phase is Phase.PREFILL:
            chunk.coordinates = positions[:, start:stop].tolist()
        else:
            chunk.shift = int(positions[0, start]) - start
        if stop >= prompt:
            chunk.sampling = SamplingInput(number, _GREEDY, 0, stop - prompt, ids[:stop], prompt)
        chunks.append(chunk)
    return chunks


def _positions(length: int, images: Sequence[PlacedImage]) -> np.typing.NDArray[np.int64]:
    """Rotary positions, as [axes, tokens]."""
    axes = max((len(image.plan.rope_offsets) for image in images), default=0)
    positions = np.tile(np.arange(length), (axes or 1, 1))
    for image in images if axes else ():
        run, offsets = image.run, np.array(image.plan.rope_offsets)
        positions[:, run.start : run.stop] = positions[0, run.start] + offsets
        positions[:, run.stop :] += offsets.max() + 1 - len(run)
    return positions


def _error(ours: Tensor, theirs: Tensor) -> float:
    """A constant added to a row's logits changes nothing. Nor does a token that both rule out."""
    theirs = theirs.to(ours)
    kept = ~((ours < -1e4) & (theirs < -1e4)).all(0)
    ours, theirs = (x[:, kept] - x[:, kept].mean(-1, keepdim=True) for x in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))


def _refusal(family: Family, probe: Probe, what: str) -> StartupError:
    return StartupError(
        f"The {family.claim.family} plugin would serve {family.checkpoint.name} wrongly. For the "
        f"prompt {probe.prompt!r}, {what}. The model needs a plugin of its own."
    )
