"""Finds NaN and infinity in the weights as they load, before they fail every request."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from mmcore.checkpoint.sources import Part, Shape, TensorSource
from mmcore.errors import StartupError
from mmcore.log import logger
from mmcore.step import NotFiniteError

_DAMAGED = "The checkpoint is damaged, or its training diverged; fetch or export it again."
_TOO_LARGE = "Use --dtype bfloat16 or float32."
_SCALE = re.compile(r"(weight|proj)_(global_)?scale(_inv|_2)?$|qscale_weight$")


class CheckedTensors:
    """A source that notes which of its tensors are not finite in `dtype`."""

    def __init__(self, source: TensorSource, dtype: torch.dtype) -> None:
        self.shapes = source.shapes
        self.dtypes: Mapping[str, torch.dtype] = getattr(source, "dtypes", {})
        self.faults: dict[str, str] = {}  # the remedy, by tensor
        self._source, self._largest = source, torch.finfo(dtype).max

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        tensor = self._source.read(name, shape, part)
        is_scale = _SCALE.search(name) is not None  # and so kept in its own dtype
        is_float = tensor.is_floating_point() or (is_scale and tensor.dtype == torch.uint8)
        # bitsandbytes may give its packed codes the dtype of a float.
        if not is_float or not tensor.numel() or f"{name}.absmax" in self.dtypes:
            return tensor
        if tensor.itemsize == 1:
            if _has_nan_code(tensor):
                self.faults[name] = _DAMAGED
        else:
            low, high = map(float, tensor.aminmax())  # both are NaN if any value is
            if not (tensor.dim() or is_scale) and math.isinf(low):  # a bound that clips nothing
                return tensor
            if not (math.isfinite(low) and math.isfinite(high)):
                self.faults[name] = _DAMAGED
            elif max(-low, high) > self._largest and not is_scale:
                self.faults[name] = _TOO_LARGE
        return tensor


def _has_nan_code(tensor: Tensor) -> bool:
    """In an 8-bit float or exponent, with no copy. A NaN has all bits set, but perhaps the sign."""
    if int(tensor.view(torch.uint8).amax()) == 255:
        return True
    return tensor.dtype == torch.float8_e4m3fn and int(tensor.view(torch.int8).amax()) == 127


def report_faults(faults: dict[str, str], *, trial_was_finite: bool, quantised: bool) -> None:
    """Refuse weights that spoil the trial step. Others, such as unused rows, may do no harm.

    Quantising can turn NaN into an ordinary number, which no step would notice.
    """
    if not faults:
        if not trial_was_finite:
            logger.warning("Requests may fail, as a trial step did: %s", NotFiniteError())
        return
    name, remedy = next(iter(faults.items()))
    others = f", as do {len(faults) - 1} more" if len(faults) > 1 else ""
    values = "NaN or infinite values" if remedy is _DAMAGED else "values too large for the dtype"
    problem = f"The tensor {name} holds {values}{others}."
    if quantised or not trial_was_finite:
        raise StartupError(f"{problem} {remedy}")
    logger.warning("%s Any request that uses them will fail. %s", problem, remedy)
