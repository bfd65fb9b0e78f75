"""The int4 scheme in torch: 4.5 bits a weight, from the weights alone."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.grouping import Regrouped
from mmcore_kernels.packed import row_blocks
from mmcore_kernels.quantised import QuantisedData

_GROUP, _ZERO = 32, 8
# Where a group's largest weight is tried. Codes reach -8 but only +7, so a scale has a sign.
_LEVELS = (-8.0, -8.8, -8.4, -7.6, -7.2, -6.8, 7.0, 7.4, 6.6)


def quantise(weight: Tensor, device: torch.device) -> Regrouped:
    """Works on `device`, a block of rows at a time."""
    rows, groups = len(weight), -(-weight.shape[1] // _GROUP)
    width = groups * _GROUP
    codes = torch.empty(rows, width, dtype=torch.uint8, device=device)
    scales = torch.empty(rows, groups, dtype=torch.bfloat16, device=device)
    for own in row_blocks(rows, width):
        values = functional.pad(weight[own].to(device).float(), (0, width - weight.shape[1]))
        values = values.unflatten(1, (groups, _GROUP))
        scales[own] = _best_scales(values)[..., 0]
        codes[own] = _nearest(values, scales[own, :, None].float()).add_(_ZERO).flatten(1)
    data = QuantisedData("uint4", codes, scales, torch.arange(width) // _GROUP, _ZERO)
    return Regrouped(data, _GROUP, None)


def _nearest(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).nan_to_num_(0).round_().clamp_(-_ZERO, _ZERO - 1)


def _best_scales(values: Tensor) -> Tensor:
    """Each level gives codes, and least squares their scale. The least squared error wins."""
    largest = values.gather(-1, values.abs().argmax(-1, keepdim=True))
    values = values / largest.where(largest != 0, 1)  # so that no square overflows or vanishes
    best, most_explained = torch.zeros_like(largest), torch.zeros_like(largest)
    for level in _LEVELS:
        codes = (values * level).round_().clamp_(-_ZERO, _ZERO - 1)
        overlap = (codes * values).sum(-1, keepdim=True)
        scales = overlap / codes.square_().sum(-1, keepdim=True)
        better = overlap * scales > most_explained
        best = scales.where(better, best)
        most_explained = (overlap * scales).where(better, most_explained)
    return best * largest
