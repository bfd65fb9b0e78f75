"""Times one matrix product in each layout that weights are kept in on a GPU."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

from gpu_timing import device_for, rival_seconds
from mmcore_kernels import Kernels, Matrix, QuantScheme, StoredMatrix, select_kernels
from mmcore_kernels.quantised import FP4, Encoding, QuantisedData
from mmcore_kernels.stored import DenseData, MatrixData, MatrixPart, Shard

_COPIES = 4  # which take turns, so that none stays in the L2 cache
_SHAPE, _BATCHES = (28672, 4096), (1, 16, 64, 256, 2048)
_SCHEMES: dict[str, QuantScheme | None] = {"unquantised": None, "int8": "int8_fine", "int4": "int4"}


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


def _products(kernels: Kernels, x: Tensor, matrices: Sequence[Matrix]) -> None:
    for matrix in matrices:
        kernels.linear(x, matrix)


def _packed(
    kernels: Kernels, shape: tuple[int, int], dtype: torch.dtype
) -> Iterator[tuple[str, list[Matrix]]]:
    dense = _stored(DenseData(torch.rand(shape, dtype=dtype)), shape, dtype)
    for name, scheme in _SCHEMES.items():
        yield name, [kernels.pack(dense, scheme=scheme) for _ in range(_COPIES)]
    for name, data in _layouts(shape, dtype):
        yield name, [kernels.pack(_stored(data, shape, dtype)) for _ in range(_COPIES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="a small matrix on the CPU")
    dry_run = parser.parse_args().dry_run
    device, dtype = device_for(parser, dry_run)
    shape, batches = ((256, 256), (1, 16)) if dry_run else (_SHAPE, _BATCHES)
    kernels = select_kernels(device, dtype=dtype)
    inputs = {str(n): torch.randn(n, shape[1], dtype=dtype, device=device) for n in batches}
    print(f"Microseconds for one product with weights of {shape}, by rows")
    print(f"{'':<16}" + "".join(f"{rows:>8}" for rows in inputs))
    for name, matrices in _packed(kernels, shape, dtype):
        products = {rows: partial(_products, kernels, x, matrices) for rows, x in inputs.items()}
        times = (median(own) / _COPIES for own in rival_seconds(products, device).values())
        print(f"{name:<16}" + "".join(f"{one * 1e6:>8.0f}" for one in times), flush=True)


if __name__ == "__main__":
    main()
