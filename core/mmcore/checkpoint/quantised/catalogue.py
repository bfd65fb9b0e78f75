"""Tells a checkpoint's quantised weights by their tensors, so layers may differ in format."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import cast

import torch

from mmcore.checkpoint.names import WORKING_FORMATS
from mmcore.checkpoint.quantised.bitsandbytes import EightBitWeight, FourBitWeight
from mmcore.checkpoint.quantised.config import PublishedFormat
from mmcore.checkpoint.quantised.qweight import QWeight
from mmcore.checkpoint.quantised.scaled import ScaledWeight, scale_names
from mmcore.checkpoint.quantised.weight import QuantisedWeight
from mmcore.checkpoint.sources import Shape, TensorSource, TypedSource
from mmcore.errors import StartupError

# Activations and the KV cache are not quantised with a checkpoint's scales. A weight's own may be
# left beside it when it is stored as floats.
_SPARE = re.compile(
    r"[._](input|output|activation|weight|q|k|v|kv|prob)_(global_)?(scale(_inv|_ub)?|zero_point)$"
    r"|\.(qscale_act|[kv]_bias|_amax|weight_g_idx)$"
)
# These change a layer's inputs, so leaving them out would change its answers.
_SMOOTHING = re.compile(r"pre_quant_scale$|\.(act|act_fn|activation_fn|gelu_impl)\.scales$")


class Catalogue:
    """A checkpoint's tensors under the names and shapes that they had before it was quantised."""

    def __init__(self, source: TensorSource, published: PublishedFormat) -> None:
        self._source = typed = cast(TypedSource, source)
        self.weights: dict[str, QuantisedWeight] = {}
        self.spare: set[str] = set()  # which no layer need read
        for name in typed.dtypes:
            if _SMOOTHING.search(name):
                raise StartupError(
                    f"The checkpoint scales a layer's activations with {name}, which is not "
                    f"supported. {WORKING_FORMATS}"
                )
            if _SPARE.search(name):
                self.spare.add(name)
            if found := _weight_with_codes(name, typed.dtypes):
                original, kind = found
                self.weights[original] = kind(original, typed, published)
                if kind.has_spare_bias:
                    self.spare.add(original.removesuffix("weight") + "bias")

    @staticmethod
    def of(source: TensorSource, published: PublishedFormat | None) -> Catalogue | None:
        """None if no tensor can be quantised."""
        return Catalogue(source, published) if published and source.shapes is not None else None

    @cached_property
    def floats(self) -> dict[str, Shape]:
        """The tensors that are no part of a quantised layer's weight or scales."""
        taken = {name for weight in self.weights.values() for name in weight.tensors}
        layers = {name.rpartition(".")[0] for name in self.weights}
        taken |= {n for n in self.spare if n.rpartition(".")[0] in layers and _SPARE.search(n)}
        return {n: shape for n, shape in (self._source.shapes or {}).items() if n not in taken}


def _weight_with_codes(
    name: str, dtypes: Mapping[str, torch.dtype]
) -> tuple[str, type[QuantisedWeight]] | None:
    """If this tensor holds a weight's codes: that weight's name, and its format."""
    if name.rpartition(".")[2] == "qweight":
        return name.removesuffix("qweight") + "weight", QWeight
    if f"{name}.absmax" in dtypes:
        return name, FourBitWeight
    dtype = dtypes[name]
    if dtype.is_floating_point and dtype.itemsize > 1:
        return None
    if name.endswith("_packed"):
        return name.removesuffix("_packed"), ScaledWeight
    if name.endswith("weight") and name.removesuffix("weight") + "SCB" in dtypes:
        return name, EightBitWeight
    if dtype.itemsize == 1 and any(scales in dtypes for scales in scale_names(name)):
        return name, ScaledWeight
    return None
