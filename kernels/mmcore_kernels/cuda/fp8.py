# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""FP8 weights on FP8 tensor cores, through torch. Each call quantises its activations."""

import os
from dataclasses import dataclass, fields

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcore_kernels.cuda import probes
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.rowwise import block, power_of_two
from mmcore_kernels.interface import Matrix
from mmcore_kernels.packed import QuantisedMatrix

# Up to here a product is bound by memory, so rounding the activations would gain nothing.
_MOST_WEIGHT_ONLY_ROWS = 64
_BLOCK = 128
# A layout says what shares a scale: a "row", a "strip" of 128 of its columns, or a "block" of those
# columns in 128 rows.
_ALIGNMENT = 16  # of a weight's sides, for torch
_SCALE_ALIGNMENT = 4  # cuBLAS reads the scales of strips and blocks 16 bytes at a time
_WIDEST_ROW = 1 << 15  # that one program can hold


@dataclass(frozen=True)
class Fp8Matrix(QuantisedMatrix):
    product_scales: Tensor  # float32, as `torch._scaled_mm` takes them


def weight_only(matrix: Matrix) -> Matrix:
    if not isinstance(matrix, Fp8Matrix):
        return matrix
    return QuantisedMatrix(**{f.name: getattr(matrix, f.name) for f in fields(QuantisedMatrix)})


def is_faster(x: Tensor) -> bool:
    return len(x) > _MOST_WEIGHT_ONLY_ROWS and x.dtype != torch.float32


@triton.jit
def _to_e4m3(x):
    """The bits of the nearest e4m3 value, or of the even one on a tie, for |x| up to 448."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2**14, a float32's last place is worth e4m3's smallest step.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    code = tl.where(size < 2.0**-6, subnormal, tl.minimum(normal, 0x7F))  # which is NaN
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit(do_not_specialize=["count", "padded"])
def _quantise_fp8(
    source,
    codes,
    scales,
    count,
    padded,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A row's COLUMNS share a scale. The padding gets zeros."""
    rows, columns = block(ROWS, COLUMNS)
    x = tl.load(source + rows * STRIDE + columns, (rows < count) & (columns < INPUTS), other=0.0)
    x = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1)[:, None] / 448.0, 1e-20)
    x *= 1.0 / scale
    code = tl.where(x == x, _to_e4m3(x), 0x7F)
    tl.store(codes + rows * WIDTH + columns, code, (rows < padded) & (columns < WIDTH))
    tl.store(scales + tl.program_id(1) * padded + rows, scale, rows < padded)


def quantise(card: Card, x: Tensor, width: int, groups: int) -> tuple[Tensor, Tensor]:
    """Codes [rows, width] and column-major scales [rows, groups], with the rows padded."""
    rows = -(-len(x) // _SCALE_ALIGNMENT) * _SCALE_ALIGNMENT
    codes = x.new_empty((rows, width), dtype=torch.uint8)
    scales = x.new_empty((groups, rows), dtype=torch.float32)
    columns = power_of_two(width // groups)
    block_rows = max((1 << 16 if card.interpreted else 2048) // columns, 1)
    _quantise_fp8[-(-rows // block_rows), groups](
        *(x, codes, scales, len(x), rows, x.stride(0), x.shape[1], width, block_rows, columns),
        num_warps=min(max(columns // 1024, 4), 32),
        enable_fp_fusion=False,  # a fused product would be rounded once less
    )
    return codes.view(torch.float8_e4m3fn), scales.view(rows, 1) if groups == 1 else scales.T


def product(card: Card, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """x @ weight.T, for a matrix's `data` and `product_scales`."""
    x_codes, x_scales = quantise(card, x, codes.shape[1], len(scales))
    weight = codes.view(torch.float8_e4m3fn).T
    return torch._scaled_mm(x_codes, weight, x_scales, scales, out_dtype=x.dtype)[: len(x)]


def _laid_out(scales: Tensor, layout: str) -> Tensor:
    """From float32 [groups, rows]."""
    return scales[:, ::_BLOCK].T.contiguous().T if layout == "block" else scales.contiguous()


def _works(card: Card, device: torch.device, dtype: torch.dtype, layout: str) -> bool:
    """Support depends on the card, on torch and on cuBLAS, so only a known answer can tell.

    Every value is exact in e4m3, and every scale differs from its neighbours'.
    """
    groups, draw = 1 if layout == "row" else 8, torch.Generator().manual_seed(0)
    rows, outputs, inputs = _MOST_WEIGHT_ONLY_ROWS + 3, 3 * _BLOCK, 8 * _BLOCK

    def drawn(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=draw).float()

    x, weight = drawn(-7, 8, rows, inputs), drawn(-4, 5, outputs, inputs)
    x[:, ::_BLOCK] = 7  # 448 over a power of two
    x *= 2 ** drawn(-3, 1, rows, groups).repeat_interleave(inputs // groups, dim=1)
    shared = _BLOCK if layout == "block" else 1
    scales = drawn(1, 16, groups, outputs // shared).repeat_interleave(shared, dim=1) / 64
    expected = x @ (weight.T * scales.repeat_interleave(inputs // groups, dim=0))
    codes = weight.to(torch.float8_e4m3fn).view(torch.uint8).to(device)
    try:
        actual = product(card, x.to(device, dtype), codes, _laid_out(scales.to(device), layout))
        return probes.agrees(actual, expected, 0.01)
    except (RuntimeError, ValueError):
        return False


class TensorCores:
    """Finds which scales a card's FP8 product takes, as the first matrix to need each is packed."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self._card, self._device = card, device
        self._wanted = card.capability >= (8, 9) and os.environ.get("MMCORE_FP8_MATMUL") != "0"
        self._working: dict[tuple[torch.dtype, str], bool] = {}

    def takes(self, dtype: torch.dtype, layout: str) -> bool:
        if not self._wanted or dtype == torch.float32:
            return False
        if layout != "row" and self._card.capability[0] != 9:  # cuBLAS has them only on Hopper
            return False
        if (dtype, layout) not in self._working:
            self._working[dtype, layout] = _works(self._card, self._device, dtype, layout)
        return self._working[dtype, layout]

    def prepare(self, matrix: QuantisedMatrix, dtype: torch.dtype) -> QuantisedMatrix:
        """An `Fp8Matrix` if the tensor cores can multiply this one, or else the same."""
        (rows, width), groups = matrix.data.shape, len(matrix.scales)
        if matrix.encoding != "e4m3" or rows % _ALIGNMENT:
            return matrix
        scales = matrix.scales.float()
        if matrix.factors is not None:
            scales = scales * matrix.factors
        layouts = []
        if groups == 1 and width <= _WIDEST_ROW:
            layouts = ["row"]
        elif matrix.group == _BLOCK:
            # A shard or a permutation may have cut the checkpoint's blocks. Strips always fit.
            whole = scales[:, ::_BLOCK].repeat_interleave(_BLOCK, dim=1)
            blocks = groups % _SCALE_ALIGNMENT == 0 and torch.equal(scales, whole)
            layouts = ["block", "strip"] if blocks else ["strip"]
        for layout in layouts:
            if self.takes(dtype, layout):
                return Fp8Matrix(**vars(matrix), product_scales=_laid_out(scales, layout))
        return matrix
