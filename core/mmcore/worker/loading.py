"""Builds the model from a checkpoint's weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mmcore.args import EngineArgs
from mmcore.checkpoint.adaptable import AdaptableLayers
from mmcore.checkpoint.quantization import choose_quantization
from mmcore.checkpoint.shards import Ranks
from mmcore.checkpoint.sources import TensorSource, open_tensors
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.layers import Model, Weights
from mmcore.log import logger
from mmcore.worker.device import Device
from mmcore.worker.finite_weights import CheckedTensors
from mmcore.worker.memory import more_memory, readable


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    quantization: str | None  # its name
    weight_bytes: int  # about one rank's share
    faults: dict[str, str]  # as in `CheckedTensors`


def load_model(
    args: EngineArgs, family: Family, device: Device, adaptable: AdaptableLayers | None = None
) -> LoadedModel:
    kernels, dtype = device.kernels, device.dtype
    quantization = choose_quantization(family.checkpoint, args.quantization)
    precision = str(dtype).removeprefix("torch.")
    precision += f" with {quantization.name} weights" if quantization.name else ""
    logger.info(
        "Loading %s (%s) in %s; back end: %s.",
        *(family.checkpoint.name, family.claim.family, precision, kernels.description),
    )
    tensors = CheckedTensors(open_tensors(family.checkpoint, family.claim.weights_file), dtype)
    weight_bytes = _check_weights_fit(
        tensors, quantization.bytes_per_weight or dtype.itemsize, device
    )
    ranks = device.group or Ranks()
    weights = Weights(tensors, kernels, dtype, ranks, quantization, _adaptable=adaptable)
    model = family.build_model(weights)
    return LoadedModel(model, quantization.name, weight_bytes, tensors.faults)


def _check_weights_fit(tensors: TensorSource, itemsize: float, device: Device) -> int:
    """Returns about one rank's share. A CPU's system would kill the process without a word."""
    size = int(
        sum(map(math.prod, (tensors.shapes or {}).values())) * itemsize / device.rank_info.size
    )
    if size > (free := device.usable_memory(1.0)):
        smaller = "a smaller model" if device.kind == "cpu" else "a larger --tensor-parallel-size"
        remedy = {4: "--dtype bfloat16", 2: f"--quantization int8 or {smaller}"}
        raise StartupError(
            f"The weights need {readable(size)} on each device, but only {readable(free)} "
            f"is free. {more_memory()}, or use {remedy.get(int(itemsize), smaller)}."
        )
    return size
