"""The int4 scheme in torch: 4.5 bits a weight, from the weights alone.

Each 16 weights share an 8-bit float scale, and each row has a float32 factor. That leaves less
error than twice as many weights under a 16-bit scale.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.grouping import Regrouped
from mmcore_kernels.packed import row_blocks
from mmcore_kernels.quantised import QuantisedData

_GROUP, _ZERO = 16, 8
# Where a group's largest weight is tried. Codes reach -8 but only +7, so a scale has a sign.
_LEVELS = (-8.0, -8.6, -7.5, -7.0, -6.5, 7.5, 7.0, 6.5)
_LARGEST = 2048  # a row's largest weight over its factor, which keeps each scale under e4m3's 448


def quantise(weight: Tensor, device: torch.device) -> Regrouped:
    """Works on `device`, a block of rows at a time."""
    rows, groups = len(weight), -(-weight.shape[1] // _GROUP)
    width = groups * _GROUP
    codes = torch.empty(rows, width, dtype=torch.uint8, device=device)
    scales = torch.empty(rows, groups, dtype=torch.float8_e4m3fn, device=device)
    factors = torch.empty(rows, dtype=torch.float32, device=device)
    for own in row_blocks(rows, width):
        values = functional.pad(weight[own].to(device).float(), (0, width - weight.shape[1]))
        factors[own] = (values.abs().amax(1) / _LARGEST).clamp_(min=2**-120)
        values = (values / factors[own, None]).unflatten(1, (groups, _GROUP))
        best = _best_scales(values)
        scales[own], codes[own] = best[..., 0], _nearest(values, best).add_(_ZERO).flatten(1)
    data = QuantisedData("uint4", codes, scales, torch.arange(width) // _GROUP, _ZERO, (), factors)
    return Regrouped(data, _GROUP, None)


def _nearest(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).nan_to_num_(0).round_().clamp_(-_ZERO, _ZERO - 1)


def _best_scales(values: Tensor) -> Tensor:
    """Of the scales that e4m3 has near each level, the one with the least squared error."""
    largest = values.gather(-1, values.abs().argmax(-1, keepdim=True))
    best, least = torch.zeros_like(largest), torch.full_like(largest, torch.inf)
    for level in _LEVELS:
        scales = (largest / level).to(torch.float8_e4m3fn).float()
        error = _nearest(values, scales).mul_(scales).sub_(values).norm(dim=-1, keepdim=True)
        best, least = scales.where(error < least, best), torch.minimum(error, least)
    return best
