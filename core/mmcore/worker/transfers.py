"""Moves a step's index lists and results between host and device, without waiting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mmcore_kernels.capture_safety import upload


class InputBuffer:
    """An int32 table at a fixed address on the device. On a CPU, `host` is the same memory."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self.host = np.zeros(shape, np.int32)
        self.device = torch.from_numpy(self.host).to(device)
        self._written, self._corner = self.host[:0, :0], self.device[:0, :0]

    def write(self, rows: int, columns: int) -> NDArray[np.int32]:
        """The corner that this step uses, for the caller to fill in."""
        self._written = self.host[:rows, :columns]
        return self._written

    def outgoing(self) -> NDArray[np.int32]:
        """What the device lacks, as a table that `receive` understands."""
        return self._written

    def receive(self, values: Tensor) -> None:
        if self._corner.shape != (shape := values.shape):
            self._corner = self.device[: shape[0], : shape[1]]
        self._corner.copy_(values)


def upload_written(buffers: Sequence[InputBuffer], device: torch.device) -> None:
    """One copy, of only what has been written for this step."""
    parts = [(buffer, values) for buffer in buffers if (values := buffer.outgoing()).size]
    packed, start = upload(np.concatenate([v for _, v in parts], axis=None), device), 0
    for buffer, values in parts:
        buffer.receive(packed.as_strided(values.shape, (values.shape[1], 1), start))
        start += values.size


def indices(values: ArrayLike, device: torch.device) -> Tensor:
    return upload(np.array(values, np.int64), device)


def take(tensor: Tensor, rows: list[int]) -> Tensor:
    """Those rows; a view if they are consecutive."""
    if run := _as_slice(rows):
        return tensor[run]
    return tensor.index_select(0, indices(rows, tensor.device))


def put(tensor: Tensor, rows: list[int], values: Tensor) -> None:
    if run := _as_slice(rows):
        tensor[run] = values
    else:
        tensor.index_copy_(0, indices(rows, tensor.device), values.to(tensor.dtype))


def _as_slice(rows: list[int]) -> slice | None:
    first = rows[0] if rows else 0
    stop = first + len(rows)
    return slice(first, stop) if rows == list(range(first, stop)) else None


def read(tensor: Tensor) -> list[Any]:
    """The one way here that does wait, for a step whose next part depends on the values."""
    return tensor.cpu().tolist()


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Queue one copy of them all to pinned memory. It may be read once the device has got there."""
    widest_first = sorted(tensors, key=lambda x: -x.itemsize)  # so that each is aligned
    packed = torch.cat([_as_bytes(x) for x in widest_first])
    parts = packed.to("cpu", non_blocking=True).split([x.nbytes for x in widest_first])
    copies = {
        id(x): part.view(x.dtype).view(x.shape) for x, part in zip(widest_first, parts, strict=True)
    }
    return [copies[id(x)] for x in tensors]


def _as_bytes(tensor: Tensor) -> Tensor:
    # A lone element counts as contiguous whatever its stride, which a view as bytes refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
