"""Declared stages must be captured. The engine would fall back to eager, but here that fails."""

from __future__ import annotations

from mmcore.layers import Encoder
from mmcore.plugin import Graphs, Pixels
from mmcore.testing.bench import SLOW, Bench
from mmcore.testing.engines import fresh_engine
from mmcore.testing.invariance import compare, compare_batch, expected
from mmcore.testing.probes import sample_pictures
from mmcore.testing.purity import difference
from mmcore.testing.verdicts import Failure, Skipped
from mmcore.worker.encoder_graphs import EncoderGraphs
from mmcore.worker.graphs import DecodeGraphs, batch_sizes

_DECODE, _ENCODE = "mmcore_graphs (the decode step)", "mmcore_graphs (the encoder)"
_CPU_ENCODER_VALUES = 1 << 20  # in a batch of pieces; a CPU takes too long over larger ones


def graphs(bench: Bench) -> str:
    with bench.witness("mmcore_graphs", "the checkpoint's config"):
        declared = bench.family.graphs()
    pieces = declared.encoder_pieces if bench.family.takes_images else ()
    if not (declared.decode or len(pieces)):
        raise Skipped("the plugin declares no stage that may be captured")
    if bench.asked.enforce_eager:
        raise Skipped("--enforce-eager was given")
    if not (kernels := bench.built.kernels).can_capture:
        raise Skipped(f"the {kernels.name} back end captures no graphs")
    shown = [_decode(bench, declared)] if declared.decode else []
    if len(pieces):
        shown.append(_encoder(bench, declared))
    return f"replay equals eager for {' and '.join(shown)}"


def _decode(bench: Bench, declared: Graphs) -> str:
    built, probes = bench.built, list(expected(bench))
    capacity = bench.worker.info.capacity
    sizes = batch_sizes(declared.decode_batch_sizes, capacity.sequences)
    if not sizes:
        raise Skipped("every declared batch size is above --max-num-seqs; raise that")
    for count in range(1, len(sizes) + 1):
        with bench.witness(_DECODE, f"a decode step for {sizes[count - 1]} request(s)", SLOW):
            decode = DecodeGraphs(
                built.kernels, built.model.decoder, bench.buffers, sizes[:count], capacity
            )
    # Start-up's proof uses made-up rows at early positions, so real requests may show more.
    how = "with the decode step replayed"
    for probe in probes[:3]:
        compare(bench, fresh_engine(bench, decode=decode), [probe], how, _DECODE)
    compare_batch(bench, probes, how, _DECODE, decode)
    return f"the decode step (batches of {', '.join(map(str, sizes))})"


def _encoder(bench: Bench, declared: Graphs) -> str:
    examples = sorted(declared.encoder_pieces, key=lambda example: example.size)
    sizes, encoder = sorted(set(declared.encoder_batch_sizes)), bench.built.model.encoder
    if encoder is None or min(sizes, default=0) < 1:
        raise Failure(_ENCODE, "declares pieces, but no encoder or batch size", "any image")
    captured, on_cpu = 0, bench.built.kernels.device.type == "cpu"
    for example in examples:
        outermost = example is examples[0] or example is examples[-1]
        own = [
            size
            for size in sizes
            if not on_cpu
            or size * example.size <= _CPU_ENCODER_VALUES
            or (outermost and size == sizes[0])
        ]
        _capture_encoder(bench, encoder, example, own)
        captured += len(own)
    wanted = len(examples) * len(sizes)
    aside = f" of {wanted}; the others take a CPU too long" if captured < wanted else ""
    return f"the encoder ({captured} graph(s){aside})"


def _capture_encoder(bench: Bench, encoder: Encoder, example: Pixels, sizes: list[int]) -> None:
    kernels = bench.built.kernels
    real = [
        (picture, piece)
        for picture in sample_pictures(bench)
        for piece in bench.cut(picture)
        if (piece.shape, piece.dtype) == (example.shape, example.dtype)
    ]
    for size in sizes:
        case = f"{size} piece(s) of shape {example.shape} and dtype {example.dtype}"
        with bench.witness(_ENCODE, case, SLOW):
            replaying = EncoderGraphs(kernels, encoder, [example], [size])
        if real and size == sizes[0]:  # noise, as in the proof, always has the same statistics
            picture, piece = real[0]
            [eager] = bench.encode([piece], case)
            [replayed, *_] = bench.encode([piece] * size, case, replaying)
            if gap := difference(replayed, eager):
                raise Failure(_ENCODE, f"replayed rows {gap} from eager", f"{case}, from {picture}")
