"""Declared stages must be captured. The engine would fall back to eager, but here that fails."""

from __future__ import annotations

from mmcore.layers import Encoder
from mmcore.plugin import Graphs, Pixels
from mmcore.testing.engines import fresh_engine
from mmcore.testing.harness import SLOW, Harness
from mmcore.testing.invariance import compare, compare_batch, expected
from mmcore.testing.probes import sample_pictures
from mmcore.testing.purity import difference
from mmcore.testing.verdicts import Failure, Skipped
from mmcore.worker.encoder_graphs import EncoderGraphs
from mmcore.worker.graphs import DecodeGraphs, batch_sizes

_DECODE, _ENCODE = "mmcore_graphs (the decode step)", "mmcore_graphs (the encoder)"
_CPU_ENCODER_VALUES = 1 << 20  # in a batch of pieces; a CPU takes too long over larger ones


def graphs(harness: Harness) -> str:
    with harness.track("mmcore_graphs", "the checkpoint's config"):
        declared = harness.family.graphs()
    pieces = declared.encoder_pieces if harness.family.takes_images else ()
    if not (declared.decode or len(pieces)):
        raise Skipped("the plugin declares no stage that may be captured")
    if harness.asked.enforce_eager:
        raise Skipped("--enforce-eager was given")
    if not (kernels := harness.built.kernels).can_capture:
        raise Skipped(f"the {kernels.name} back end captures no graphs")
    shown = [_decode(harness, declared)] if declared.decode else []
    if len(pieces):
        shown.append(_encoder(harness, declared))
    return f"replay equals eager for {' and '.join(shown)}"


def _decode(harness: Harness, declared: Graphs) -> str:
    built, probes = harness.built, list(expected(harness))
    capacity = harness.worker.info.capacity
    sizes = batch_sizes(declared.decode_batch_sizes, capacity.sequences)
    if not sizes:
        raise Skipped("every declared batch size is above --max-num-seqs; raise that")
    for count in range(1, len(sizes) + 1):
        with harness.track(_DECODE, f"a decode step for {sizes[count - 1]} request(s)", SLOW):
            decode = DecodeGraphs(
                built.kernels, built.model.decoder, harness.buffers, sizes[:count], capacity
            )
    # Start-up's check uses dummy rows at early positions, so real requests may show more.
    how = "with the decode step replayed"
    for probe in probes[:3]:
        compare(harness, fresh_engine(harness, decode=decode), [probe], how, _DECODE)
    compare_batch(harness, probes, how, _DECODE, decode)
    return f"the decode step (batches of {', '.join(map(str, sizes))})"


def _encoder(harness: Harness, declared: Graphs) -> str:
    examples = sorted(declared.encoder_pieces, key=lambda example: example.size)
    sizes, encoder = sorted(set(declared.encoder_batch_sizes)), harness.built.model.encoder
    if encoder is None or min(sizes, default=0) < 1:
        raise Failure(_ENCODE, "declares pieces, but no encoder or batch size", "any image")
    captured, on_cpu = 0, harness.built.kernels.device.type == "cpu"
    for example in examples:
        outermost = example is examples[0] or example is examples[-1]
        own = [
            size
            for size in sizes
            if not on_cpu
            or size * example.size <= _CPU_ENCODER_VALUES
            or (outermost and size == sizes[0])
        ]
        _capture_encoder(harness, encoder, example, own)
        captured += len(own)
    wanted = len(examples) * len(sizes)
    aside = f" of {wanted}; the others take a CPU too long" if captured < wanted else ""
    return f"the encoder ({captured} graph(s){aside})"


def _capture_encoder(harness: Harness, encoder: Encoder, example: Pixels, sizes: list[int]) -> None:
    kernels = harness.built.kernels
    real = [
        (picture, piece)
        for picture in sample_pictures(harness)
        for piece in harness.cut(picture)
        if (piece.shape, piece.dtype) == (example.shape, example.dtype)
    ]
    for size in sizes:
        case = f"{size} piece(s) of shape {example.shape} and dtype {example.dtype}"
        with harness.track(_ENCODE, case, SLOW):
            replaying = EncoderGraphs(kernels, encoder, [example], [size])
        if real and size == sizes[0]:  # noise, as at start-up, always has the same statistics
            picture, piece = real[0]
            [eager] = harness.encode([piece], case)
            [replayed, *_] = harness.encode([piece] * size, case, replaying)
            if gap := difference(replayed, eager):
                raise Failure(_ENCODE, f"replayed rows {gap} from eager", f"{case}, from {picture}")
