"""Estimates the weights' memory before any is read, and says which quantisation would fit."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mmcore.checkpoint.quantization import QUANTIZATIONS, Component, QuantizationConfig
from mmcore.checkpoint.sources import Shape
from mmcore.checkpoint.text_config import TextConfig
from mmcore.errors import StartupError
from mmcore.worker.memory import more_memory, readable

# With their scales. A GPU leaves int8_coarse as it is.
_CPU_BITS = {"int8_fine": 8.3, "int8_coarse": 8.1, "int4": 4.2, "int4_if_calibrated": 4.2}
_GPU_BITS = {"int8_fine": 8.5, "int4": 4.5, "int4_if_calibrated": 8.5}
# The plugin decides which part a tensor belongs to only as it loads it, so this goes by names.
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")
_NOT_TEXT = re.compile("vision|visual|image|img|audio|projector|connector")
_HEAD = re.compile(r"(^|\.)(lm_head|output)\.weight$")
# A quantisation is advised only if the weights leave this share for a step and the KV cache.
_WORKING_SHARE = 0.15


@dataclass(frozen=True)
class WeightSizes:
    """Counts of weights, from which their size in any quantisation follows."""

    counts: Mapping[Component, int]
    tied: int  # in an embedding that is the output layer too
    packed_bytes: int  # that the checkpoint stores quantised, and that stay so
    ranks: int
    on_cpu: bool
    half: str = "bfloat16"  # the 16-bit dtype that the device has
    quantised_speed: str = ""  # as in `Kernels`

    @staticmethod
    def of(
        shapes: Mapping[str, Shape],
        packed: Mapping[str, int],
        text: TextConfig,
        ranks: int,
        on_cpu: bool,
    ) -> WeightSizes:
        """`shapes` are those of the plain tensors, and `packed` the bytes of the quantised ones."""
        counts: Counter[Component] = Counter()
        for name, shape in shapes.items():
            counts[_component(name, shape)] += math.prod(shape)
        tied = text.vocab_size * text.width if text.tied_embeddings and shapes else 0
        if tied:
            del counts["head"]  # it may be stored all the same
        return WeightSizes(counts, tied, sum(packed.values()), ranks, on_cpu)

    def bytes_in(self, dtype: torch.dtype, quantization: QuantizationConfig) -> int:
        """About one rank's share. Every rank has the whole tower."""
        schemes, bits = quantization.schemes, _CPU_BITS if self.on_cpu else _GPU_BITS
        total = self.packed_bytes / self.ranks
        for component, count in self.counts.items():
            size = count * bits.get(schemes.get(component, ""), 8 * dtype.itemsize) / 8
            total += size if component == "tower" else size / self.ranks
        if head := schemes.get("head"):  # a quantised copy of the embedding
            total += self.tied * bits[head] / 8 / self.ranks
        return int(total)

    def check_fit(self, dtype: torch.dtype, quantization: QuantizationConfig, free: int) -> None:
        """A CPU's system would kill the process without a word."""
        if (size := self.bytes_in(dtype, quantization)) > free:
            raise StartupError(
                f"The weights need {readable(size)} on each device, but only {readable(free)} "
                f"is free. {more_memory()}, or {self.advice(dtype, quantization, free)}."
            )

    def advice(self, dtype: torch.dtype, quantization: QuantizationConfig, free: int) -> str:
        """The most exact setting that fits in `free` bytes, as the end of a sentence."""
        smaller = "a smaller model" if self.on_cpu else "a larger --tensor-parallel-size"
        now, half = self.bytes_in(dtype, quantization), torch.bfloat16
        options = [("", dtype, quantization)]
        if dtype.itemsize > half.itemsize:
            options = [(f"--dtype {self.half} ", half, quantization)]
        if not self.packed_bytes:
            first, dtype, _ = options[0]
            options += [
                (f"{first}--quantization {name} ", dtype, QUANTIZATIONS[name])
                for name in ("int8", "int4")
            ]
        sizes = {flags: self.bytes_in(kind, config) for flags, kind, config in options}
        sizes = {flags: size for flags, size in sizes.items() if size < now}
        for room in (free * (1 - _WORKING_SHARE), free):
            for flags, size in sizes.items():
                if size <= room:
                    slower = self.quantised_speed if "--quantization" in flags else ""
                    cost = slower and f"; on this back end {slower}"
                    return f"use {flags}(about {readable(size)} of weights{cost})"
        if not sizes:
            return f"use {smaller}"
        flags, size = min(sizes.items(), key=lambda option: option[1])
        return f"use {smaller}: even with {flags}the weights need about {readable(size)}"


def _component(name: str, shape: Shape) -> Component:
    if len(shape) not in (2, 3):  # experts may be stacked
        return "other"
    if _IN_A_LAYER.search(name):
        return "tower" if _NOT_TEXT.search(name) else "decoder"
    return "head" if _HEAD.search(name) else "other"
