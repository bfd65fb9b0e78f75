"""Which formats a model's matrices are read from, and which they are quantised to as they load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.formats import MatrixFormat
from mmcore_kernels import QuantScheme

# "head" is the decoder's output layer. Projectors and patch embeddings are among the "other".
Component = Literal["decoder", "head", "tower", "other"]


@dataclass(frozen=True)
class QuantizationConfig:
    # What each component's matrices are quantised to. One that is not listed stays as it is stored.
    schemes: Mapping[Component, QuantScheme] = field(default_factory=dict)
    # A layer is read in the first of these that stores it, or else as a dense tensor.
    stored_formats: Sequence[MatrixFormat] = ()
    # An average over the model, for the check that it fits. None means the size of its dtype.
    bytes_per_weight: float | None = None
    name: str | None = None  # as the log and /version give it


# By the value of --quantization.
QUANTIZATIONS: Mapping[str | None, QuantizationConfig] = {
    None: QuantizationConfig(),
    "int8": QuantizationConfig(
        schemes={"decoder": "int8_fine", "head": "int8_fine", "tower": "int8_coarse"},
        bytes_per_weight=1.15,  # scales, and the layers that stay in 16 bits, add some
        name="int8",
    ),
    "int4": QuantizationConfig(
        schemes={"decoder": "int4", "head": "int8_fine", "tower": "int8_coarse"},
        bytes_per_weight=0.7,
        name="int4",
    ),
}


def choose_quantization(checkpoint: Checkpoint, flag: str | None) -> QuantizationConfig:
    return QUANTIZATIONS[flag]
