# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The torch back end, with Triton for quantised weights, on cards older than Ampere.

Triton compiles for these cards but does not use their tensor cores. So a few rows are multiplied as
vectors, which reads each code once, and for more the matrix is restored in one pass for cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.cuda import dequantise, probes, quantised
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.dequantise import columns_of, load_bytes, load_constants, weights_of
from mmcore_kernels.cuda.fallback import TorchKernels
from mmcore_kernels.interface import Matrix, QuantScheme
from mmcore_kernels.packed import QuantisedMatrix
from mmcore_kernels.reference import ReferenceKernels, in_packed_layout

# Each row decodes the weights again, from the L2 cache. On a T4, ten or so rows should take as long
# as the four more bytes that restoring moves for each weight.
MOST_VECTOR_ROWS = 8


@triton.jit(do_not_specialize=["count"])
def _multiply_vectors(
    source,
    out,
    count,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    HALVES: tl.constexpr,
    codes,
    scales,
    zeros,
    table,
    factors,
    ENCODING: tl.constexpr,
    ZERO: tl.constexpr,
    HEIGHT: tl.constexpr,
    BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_B: tl.constexpr,
):
    # The programs that read the same weights are adjacent, so they find them in the L2 cache.
    row = (tl.program_id(0) % count).to(tl.int64)
    outputs = tl.program_id(0) // count * BLOCK_N + tl.arange(0, BLOCK_N)
    values, factor = load_constants(table, factors, outputs, HEIGHT)
    sums = tl.zeros((BLOCK_N, BLOCK_B), tl.float32)  # threads exchange theirs only at the end
    for step in range((BYTES + BLOCK_B - 1) // BLOCK_B):
        stored = load_bytes(codes, outputs, step, HEIGHT, BYTES, BLOCK_B)
        for half in tl.static_range(HALVES):
            columns = columns_of(step, half, HALVES, BLOCK_B)[None, :]
            x = tl.load(source + row * STRIDE + columns, columns < INPUTS, other=0.0)
            sums += x.to(tl.float32) * weights_of(
                stored,
                scales,
                zeros,
                values,
                factor,
                outputs,
                step,
                tl.float32,
                half,
                HALVES,
                ENCODING,
                ZERO,
                HEIGHT,
                GROUP,
                GROUPS,
            )
    tl.store(out + row * HEIGHT + outputs, tl.sum(sums, 1), outputs < HEIGHT)


def _vector_products(card: Card, x: Tensor, matrix: QuantisedMatrix) -> Tensor:
    """Float32 x @ weight.T, for x `in_stored_order`."""
    (rows, inputs), height = x.shape, len(matrix.data)
    block_n, out = 256 if card.interpreted else 16, x.new_empty((rows, height), dtype=torch.float32)
    if rows:
        _multiply_vectors[(rows * -(-height // block_n),)](
            *(x, out, rows, x.stride(0), inputs, matrix.codes_per_byte),
            **dequantise.arguments(card, matrix),
            BLOCK_N=block_n,
            BLOCK_B=128,
            enable_fp_fusion=True,
        )
    return out


class TuringKernels(TorchKernels):
    quantised_speed = f"quantised weights are slower above {MOST_VECTOR_ROWS} tokens a step"

    def __init__(self, device: torch.device, reason: str, card: Card | None = None) -> None:
        super().__init__(device, reason)
        self.description += ", with Triton for quantised weights"
        self._card = card or Card.of(device)

    def works(self) -> bool:
        """Whether both products equal the reference. Triton does not promise these cards."""
        draw, reference = torch.Generator().manual_seed(0), ReferenceKernels(torch.device("cpu"))
        weight, x = torch.randn(2, 2 * MOST_VECTOR_ROWS, 256, generator=draw).half()
        expected = reference.linear(x.float(), reference.pack(weight, scheme="int8_fine"))
        matrix, x = self.pack(weight, scheme="int8_fine"), x.to(self.device)
        return all(
            probes.agrees(self.linear(x[:rows], matrix), expected[:rows], 0.01)
            for rows in (2, len(x))
        )

    def _pack_dense(
        self, weight: Tensor, bias: Tensor | None, gated: bool, *, scheme: QuantScheme | None
    ) -> Matrix:
        return in_packed_layout(super()._pack_dense(weight, bias, gated, scheme=scheme))

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, QuantisedMatrix):
            return super()._product(x, matrix)
        x = quantised.in_stored_order(self._card, x, matrix)
        if len(x) > MOST_VECTOR_ROWS and quantised.can_restore(matrix):
            return functional.linear(x, quantised.restored(self._card, x, matrix).data, matrix.bias)
        y = _vector_products(self._card, x, matrix)
        return (y if matrix.bias is None else y.add_(matrix.bias)).to(x.dtype)
