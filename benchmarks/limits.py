"""A vision tile and a decode step, against what the hardware allows and against OpenVINO."""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

from mmcore import LLM, SamplingParams
from mmcore_kernels.cpu.memory import map_block
from timing import in_turns, ratio, seconds

_STEPS, _READS = 16, 7


class Hardware:
    def __init__(self, read_size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/limits.so"
            flags = "-std=gnu++17 -O2 -march=native -fopenmp -shared -fPIC"
            subprocess.run(["g++", *flags.split(), source, "-o", built], check=True)
            self._native = ctypes.CDLL(built)
        self._native.peak_flops.restype = self._native.read_bytes.restype = ctypes.c_double
        self._block = map_block(read_size, huge_pages=True)
        self._block[:] = 1

    def flops(self) -> float:
        return float(self._native.peak_flops(ctypes.c_int64(30_000_000)))

    def bandwidth(self) -> float:
        block = ctypes.c_void_p(self._block.ctypes.data), ctypes.c_int64(len(self._block) // 64)
        read = partial(self._native.read_bytes, *block)
        return max(float(median(read(way) for _ in range(_READS))) for way in range(3))


def tile_flops(model: Any) -> float:
    """Products only: the patches, the layers with their attention, and the connector."""
    vision, shuffled = model.config.vision_config, model.config.scale_factor**2
    patches = (vision.image_size // vision.patch_size) ** 2

    def weights(module: torch.nn.Module) -> int:
        return sum(
            p.numel() for n, p in module.named_parameters() if p.dim() > 1 and "pos" not in n
        )

    attention = 2 * patches * vision.hidden_size * vision.num_hidden_layers
    per_patch = weights(model.model.vision_model) + weights(model.model.connector) / shuffled
    return float(2 * patches * (per_patch + attention))


def decode_bytes(model: Any) -> int:
    """The 16-bit weights that a step reads; the KV cache is left out."""
    read = (*model.model.text_model.layers.parameters(), model.lm_head.weight)
    return 2 * sum(p.numel() for p in read)


class _Layers(torch.nn.Module):
    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, None)
        return hidden


def openvino_tile(model: Any) -> Callable[[], object]:
    """The tower's layers alone, which is less than mmcore is timed on."""
    import openvino

    vision = model.config.vision_config
    hidden = torch.randn(1, (vision.image_size // vision.patch_size) ** 2, vision.hidden_size)
    layers = _Layers(model.model.vision_model.encoder.layers).eval()
    converted = openvino.convert_model(layers, example_input=hidden, input=[list(hidden.shape)])
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(converted, "CPU", settings).create_infer_request()
    return partial(request.infer, [hidden.numpy()], share_inputs=True, share_outputs=True)


def our_tile(llm: LLM, size: int) -> Callable[[], object]:
    steps: Any = llm.llm_engine._steps
    encoder = steps.core._runner._model.encoder
    pixels = torch.randint(256, (size, size, 3), dtype=torch.uint8)
    return torch.inference_mode()(lambda: list(encoder([pixels])))


def steps_per_second(llm: LLM) -> float:
    """The whole step: scheduling, the model, sampling and detokenizing."""
    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=_STEPS + 1, ignore_eos=True)
    engine.add_request("stream", {"prompt_token_ids": list(range(100, 164))}, params)
    while not engine.step():  # a prefill may take several steps
        pass
    return 1 / median(seconds(engine.step) for _ in range(_STEPS))


def rate(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # until the threads of whoever ran before have stopped spinning
    return 1 / seconds(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    options = parser.parse_args()
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        options.model, dtype=torch.float32
    )
    flops, size = tile_flops(model), decode_bytes(model)
    llm = LLM(options.model, dtype="bfloat16", device="cpu", speculative_config="none")
    hardware = Hardware(size)
    measures: dict[str, Callable[[], float]] = {
        "tiles": partial(rate, our_tile(llm, model.config.vision_config.image_size)),
        "flops": hardware.flops,
        "steps": partial(steps_per_second, llm),
        "bytes": hardware.bandwidth,
    }
    if find_spec("openvino"):
        measures["openvino"] = partial(rate, openvino_tile(model))
    found = in_turns(measures, options.rounds)
    tile, step = (f"{1000 / median(found[name]):.3g} ms" for name in ("tiles", "steps"))
    print("| Against the limits | mmcore | limit | share | target |\n" + "| --- " * 5 + "|")
    print(
        f"| a tile of {flops / 1e9:.0f} GFLOP | {tile} | peak: {median(found['flops']) / 1e9:.0f} "
        f"GFLOP/s | {flops * ratio(found['tiles'], found['flops']):.0%} | 80% |"
    )
    if "openvino" in found:
        print(
            f"| a tile | {tile} | OpenVINO: {1000 / median(found['openvino']):.3g} ms | "
            f"{ratio(found['tiles'], found['openvino']):.0%} | 100% |"
        )
    print(
        f"| a decode step of {size / 1e6:.0f} MB | {step} | memory: "
        f"{median(found['bytes']) / 1e9:.1f} GB/s | "
        f"{size * ratio(found['steps'], found['bytes']):.0%} | 80% |"
    )


if __name__ == "__main__":
    main()
