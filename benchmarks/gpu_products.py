"""Times one matrix product in each layout that published formats are read into."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from mmcore_kernels import Kernels, Matrix, StoredMatrix, select_kernels
from mmcore_kernels.quantised import FP4, Encoding, QuantisedData
from mmcore_kernels.stored import DenseData, MatrixData, MatrixPart, Shard

_COPIES = 4  # which take turns, so that none stays in the L2 cache
_REPLAYS = 10


def _layouts(shape: tuple[int, int], dtype: torch.dtype) -> Iterator[tuple[str, MatrixData]]:
    rows, inputs = shape

    def data(
        encoding: Encoding,
        group: int,
        scales: torch.dtype,
        table: tuple[float, ...] = (),
        shuffled: bool = False,
    ) -> QuantisedData:
        codes = torch.randint(16, shape, dtype=torch.uint8)
        columns = torch.randperm(inputs) if shuffled else torch.arange(inputs)
        grid = torch.full((rows, inputs // group), 2**-6).to(scales)
        zeros = codes[:, : grid.shape[1]] if encoding == "uint4" else 0
        return QuantisedData(encoding, codes, grid, columns // group, zeros, table)

    yield "unquantised", DenseData(torch.rand(shape, dtype=dtype))
    yield "AWQ, GPTQ", data("uint4", 128, torch.float16)
    yield "GPTQ, desc_act", data("uint4", 128, torch.float16, shuffled=True)
    yield "NVFP4", data("table", 16, torch.float8_e4m3fn, FP4)
    yield "NF4", data("table", 64, torch.float32, tuple(code / 16 for code in range(16)))
    yield "W8A8", data("uint8", inputs, dtype)
    yield "FP8 by channel", data("e4m3", inputs, torch.float32)
    yield "FP8 by block", data("e4m3", 128, torch.float32)


def _stored(data: MatrixData, shape: tuple[int, int], dtype: torch.dtype) -> StoredMatrix:
    shard = Shard(None, shape, range(shape[0]), range(shape[1]))
    return StoredMatrix((MatrixPart(shard, lambda rows, columns: data),), dtype)


def _seconds(kernels: Kernels, x: Tensor, matrices: Sequence[Matrix]) -> float:
    """In a graph where the back end has them, since a launch takes longer than a small product."""

    def products() -> Tensor:
        return [kernels.linear(x, matrix) for matrix in matrices][-1]

    run = (
        partial(kernels.capture(products, len(x)).replay, len(x))
        if kernels.can_capture
        else products
    )
    run()[0, 0].item()
    began = time.perf_counter()
    [run() for _ in range(_REPLAYS)][-1][0, 0].item()
    return (time.perf_counter() - began) / _REPLAYS / len(matrices)


def product_times(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, int], batches: Sequence[int]
) -> Iterator[tuple[str, list[float]]]:
    """Each layout's name, and its seconds for each number of rows."""
    kernels = select_kernels(device, dtype=dtype)
    inputs = [torch.randn(rows, shape[1], dtype=dtype, device=device) for rows in batches]
    for name, data in _layouts(shape, dtype):
        weight = _stored(data, shape, dtype)
        matrices = [kernels.pack(weight) for _ in range(_COPIES)]
        yield name, [_seconds(kernels, x, matrices) for x in inputs]
