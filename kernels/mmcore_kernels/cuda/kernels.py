"""The GPU operations: cuBLAS for products, the fastest attention that works, and else Triton."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.cuda import (
    attention,
    experts,
    flash,
    fp8,
    low_rank,
    probes,
    quantised,
    recurrent,
    rowwise,
    stacking,
    tuned,
)
from mmcore_kernels.cuda.attention_paths import NAMES, TMA_PAGE_SIZE, find_paths
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.torch_attention import TorchAttention
from mmcore_kernels.interface import (
    Activation,
    ExpertMatrices,
    Graph,
    LowRank,
    Matrix,
    Packing,
    QuantScheme,
    Routing,
    SplitMatrix,
    Visibility,
    check_experts,
    check_gate,
    check_low_rank,
    check_top_k,
)
from mmcore_kernels.packed import QuantisedMatrix
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.reference import ReferenceKernels, in_packed_layout
from mmcore_kernels.splitting import split_linear
from mmcore_kernels.state import StateArray
from mmcore_kernels.stored import StoredMatrix


def _accumulate(total: Tensor, x: Tensor, weight: Tensor, beta: int) -> Tensor:
    """total = beta * total + x @ weight.T in float32, as one cuBLAS call."""
    if x.dtype == torch.float32:
        return torch.addmm(total, x, weight.T, beta=beta, out=total)
    return torch.addmm(total, x, weight.T, torch.float32, beta=beta, out=total)


def _can_accumulate(device: torch.device, dtype: torch.dtype) -> bool:
    """torch 2.9 refuses to add a 16-bit product to float32, and so does any torch on a CPU."""
    x = torch.ones(16, 16, dtype=dtype, device=device)
    total = torch.full((16, 16), 4097.0, dtype=torch.float32, device=device)  # not a 16-bit number
    try:
        return probes.agrees(_accumulate(total, x, x, beta=1), torch.full((16, 16), 4113.0), 0)
    except RuntimeError:
        return False


class CudaKernels(ReferenceKernels):
    """Weights and caches are laid out as the reference's. A CPU device needs the interpreter."""

    name = "cuda"
    can_capture = True

    def __init__(
        self,
        device: torch.device,
        flash_varlen: flash.Varlen | None = None,
        card: Card | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        card = card or Card.of(device)
        if count := tuned.load(card):
            logging.getLogger("mmcore").info(
                "%d launch settings are from %s.", count, tuned.path_of(card)
            )
        self.attention_paths = find_paths(card, device, dtype)
        working = [path for path, state in self.attention_paths.items() if state == probes.ON]
        self._torch = TorchAttention(flash="flash" in working, cudnn="cudnn" in working)
        self._card = replace(card, tma=True) if "tma" in working else card
        self.device, self._flash = device, flash_varlen
        if self._card.tma:
            self.page_size = TMA_PAGE_SIZE
        self.can_capture = device.type == "cuda"
        self.description = f"cuda (Triton{', interpreted' if self._card.interpreted else ''})"
        if flash_varlen:
            self.page_size = flash.PAGE_SIZE
            self.description = "cuda (flash-attn for prefill and vision, Triton for the rest)"
        if working:
            self.description += f", with {', '.join(NAMES[path] for path in working)}"
        dtypes = torch.float16, torch.bfloat16, torch.float32
        self._accumulating = {dtype for dtype in dtypes if _can_accumulate(device, dtype)}
        self._fp8 = fp8.TensorCores(self._card, device)
        self._capture: Callable[[Callable[[], Tensor], int], Graph] | None = None

    def capture(self, function: Callable[[], Tensor], rows: int) -> Graph:
        if not self.can_capture:
            return super().capture(function, rows)
        if self._capture is None:
            from mmcore_kernels.cuda.graphs import CudaGraphs

            self._capture = CudaGraphs(self.device).capture
        with self._torch.planning():
            return self._capture(function, rows)

    def _pack_dense(
        self, weight: Tensor, bias: Tensor | None, gated: bool, *, scheme: QuantScheme | None
    ) -> Matrix:
        return in_packed_layout(super()._pack_dense(weight, bias, gated, scheme=scheme))

    def _pack_quantised(
        self, data: QuantisedData, bias: Tensor | None, gated: bool, *, dtype: torch.dtype
    ) -> Matrix:
        matrix = super()._pack_quantised(data, bias, gated, dtype=dtype)
        return self._fp8.prepare(matrix, dtype) if isinstance(matrix, QuantisedMatrix) else matrix

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        as_float: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        self.on_progress()
        if isinstance(matrix, SplitMatrix):
            return split_linear(self, x, matrix, activation, as_float, add_to)
        if self._substitute:
            matrix = self._substitute(matrix, x)
        if isinstance(matrix, QuantisedMatrix):
            x = quantised.in_stored_order(self._card, x, matrix)
            dtype = torch.float32 if as_float else x.dtype
            if isinstance(matrix, fp8.Fp8Matrix) and fp8.is_faster(x):
                y = fp8.product(self._card, x, matrix.data, matrix.product_scales)
                return quantised.finish(self._card, y[None], matrix, activation, dtype, add_to)
            if quantised.is_fused(self._card, len(x), matrix):
                parts = quantised.partial_products(self._card, x, matrix)
                return quantised.finish(self._card, parts, matrix, activation, dtype, add_to)
            matrix = quantised.restored(self._card, x, matrix)
        if activation is None and self._accumulates(matrix):
            if add_to is not None:
                return _accumulate(add_to, x, matrix.data, beta=1)
            if as_float:
                out = x.new_empty((len(x), matrix.outputs), dtype=torch.float32)
                return _accumulate(out, x, matrix.data, beta=0)
        y = functional.linear(x, matrix.data, matrix.bias)
        if activation is not None or matrix.gated:
            y = rowwise.activate(self._card, y, activation, matrix.gated, None)
        if add_to is not None:
            return add_to.add_(y)
        return y.float() if as_float else y

    def _accumulates(self, matrix: Matrix) -> bool:
        """Through torch, cuBLAS adds either a bias or a residual, but not both."""
        return matrix.bias is None and not matrix.gated and matrix.data.dtype in self._accumulating

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        *,
        centred: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        return rowwise.norm(self._card, x, None, weight, bias, epsilon, centred, dtype)

    def add_and_norm(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: Matrix,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        *,
        centred: bool,
    ) -> Tensor:
        if self._accumulates(matrix):
            return super().add_and_norm(residual, x, matrix, weight, bias, epsilon, centred=centred)
        product = self.linear(x, matrix)
        if product.shape != residual.shape:
            raise ValueError(f"Cannot add {tuple(product.shape)} to {tuple(residual.shape)}.")
        return rowwise.norm(self._card, residual, product, weight, bias, epsilon, centred, x.dtype)

    def add_normalised(
        self, total: Tensor, x: Tensor, weight: Tensor, epsilon: float, then_scale: float = 1.0
    ) -> Tensor:
        return rowwise.add_normalised(self._card, total, x, weight, epsilon, then_scale)

    def gate(self, x: Tensor, by: Tensor, activation: Activation | None) -> Tensor:
        check_gate(x, by)
        return rowwise.gate(self._card, x, by, activation)

    def activate(
        self, y: Tensor, activation: Activation | None, *, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        if activation is None and not gated:
            return y.to(dtype)
        return rowwise.activate(self._card, y, activation, gated, dtype)

    def add_low_rank(self, total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> None:
        check_low_rank(total, x, weights, slots)
        low_rank.add(self._card, total, x, weights, slots)

    def pack_experts(
        self,
        weights: Sequence[StoredMatrix],
        *,
        gated: bool = False,
        scheme: QuantScheme | None = None,
    ) -> ExpertMatrices:
        check_experts(weights)
        packed = (self.pack(one, gated=gated, scheme=scheme) for one in weights)
        return stacking.stack(map(fp8.weight_only, packed), len(weights))

    def route(
        self, logits: Tensor, top_k: int, *, renormalise: bool, scales: Tensor | None = None
    ) -> Routing:
        check_top_k(logits, top_k)
        return experts.route(self._card, logits, top_k, renormalise, scales)

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: Activation | None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        self.on_progress()
        if all(isinstance(layer, stacking.StackedExperts) for layer in (gate_up, down)):
            return experts.mix(self._card, x, routing, gate_up, down, activation, add_to)
        # One after another, with a read on the host.
        gate_up, down = stacking.apart(gate_up), stacking.apart(down)
        return super().experts(x, routing, gate_up, down, activation, add_to)

    def convolve(
        self, x: Tensor, weight: Tensor, activation: Activation | None, state: StateArray
    ) -> Tensor:
        return recurrent.convolve(x, weight, activation, state)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        strengths: Tensor,
        steps: Tensor,
        rates: Tensor,
        step_bias: Tensor,
        state: StateArray,
    ) -> Tensor:
        self.on_progress()
        inputs = queries, keys, values, strengths, steps, rates, step_bias
        return recurrent.delta_rule(self._card, *inputs, state)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        rowwise.rotate(self._card, x, cos, sin)

    def write_kv(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        rowwise.write_kv(self._card, cache, keys, values, slots)

    def attention(
        self, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int = 0
    ) -> Tensor:
        self.on_progress()
        if not len(queries) or not seen.page_table.numel():
            return torch.zeros_like(queries).flatten(1)
        prefill = seen.causal and seen.runs and seen.longest_run > 1
        if self._flash and prefill and flash.supports(queries, cache):
            return flash.causal_attention(self._flash, queries, cache, seen, scale, window)
        long_runs = None
        if prefill and seen.host_runs:
            wanted = attention.launch_of(self._card, "flash_prefill", queries).flash
            long_runs = self._torch.prefill(queries, cache, seen, scale, window, flash=wanted)
        return attention.paged_attention(self._card, queries, cache, seen, scale, window, long_runs)

    def packed_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float
    ) -> Tensor:
        self.on_progress()
        if not len(queries):
            return queries.flatten(1)
        inputs = queries, keys, values, packing.seen, scale
        if packing.unmasked:
            wanted = (
                not self._flash and attention.launch_of(self._card, "flash_vision", queries).flash
            )
            if (out := self._torch.two_way(*inputs, flash=wanted)) is not None:
                return out
            if self._flash and flash.supports(queries, keys, values):
                return flash.two_way_attention(self._flash, *inputs)
        return attention.packed_attention(self._card, *inputs)
