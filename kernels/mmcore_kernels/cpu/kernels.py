"""The CPU operations: check the arguments, then hand raw pointers to the native library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from mmcore_kernels.cpu import (
    calls,
    experts,
    int16,
    low_rank,
    panels,
    published,
    recurrent,
    rounding,
)
from mmcore_kernels.cpu.calls import ACTIVATIONS, DTYPES
from mmcore_kernels.cpu.checks import check, checked_contiguous, dense_rows, has_dense_rows
from mmcore_kernels.cpu.library import Library
from mmcore_kernels.cpu.memory import Arena, Pool, as_tensor, map_block, trim_heap
from mmcore_kernels.cpu.panels import PANEL, QuantisedPanels, padded
from mmcore_kernels.cpu.recording import Recording
from mmcore_kernels.interface import (
    Activation,
    ExpertMatrices,
    Graph,
    Kernels,
    LowRank,
    Matrix,
    Packing,
    QuantScheme,
    Routing,
    SplitMatrix,
    Visibility,
    check_gate,
    check_low_rank,
    check_top_k,
)
from mmcore_kernels.splitting import pack_by_format, split_linear
from mmcore_kernels.state import StateArray
from mmcore_kernels.stored import StoredMatrix

_LARGEST_HEAD = 512
_MOST_ROWS_WITHOUT_TILES = 4  # as in src/amx.h
# Packing's temporary copies leave holes in the heap, which add up. Trimming after every matrix
# would slow loading down, because the holes that are reused would be faulted in again each time.
_PACKS_PER_TRIM = 32


class CpuKernels(Kernels):
    name = "cpu"
    page_size = PANEL
    can_capture = True
    _calibrated_schemes = ("int4",)

    def __init__(self, library: Library) -> None:
        self.device = torch.device("cpu")
        self.description = f"cpu (native kernels, {library.instruction_set})"
        self._library = library
        self._weights = Arena()
        self._packed = 0
        self._pool = Pool()
        self._graph_pool = Pool()  # graphs never run at the same time, so they share it
        self._graph_memory: set[int] = set()
        self._recording: Recording | None = None

    @property
    def _measures_inputs(self) -> bool:
        return self._calibration is not None and self._calibration.measuring

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._recording is None:
            return self._pool.empty(shape, dtype)
        tensor = self._graph_pool.empty(shape, dtype)
        self._graph_memory.add(tensor.untyped_storage().data_ptr())
        return tensor

    def _call(self, call: bytes, *used: object) -> None:
        self._library.run(call)
        self._record(call, *used)

    def _multiply(self, fresh: Tensor | None, call: bytes, *used: object) -> None:
        """While recording, a product gives zeros in its `fresh` output, or adds nothing.

        No graph may depend on the values, and for a large model they would take many seconds.
        """
        if self._recording is None and not self._was_rehearsed(call, used):
            self._library.run(call)
        elif fresh is not None:
            with _disable_current_modes():
                fresh.zero_()
        self._record(call, *used)

    def _was_rehearsed(self, call: bytes, used: tuple[object, ...]) -> bool:
        if self._rehearsed is None:
            return False
        kind = call[:8], *((x.shape, x.dtype) for x in used if isinstance(x, Tensor))
        seen = kind in self._rehearsed
        self._rehearsed.add(kind)
        return seen

    def _record(self, call: bytes, *used: object) -> None:
        self.on_progress()
        if self._recording is not None:
            # Holding a pooled tensor would stop later layers from reusing its memory.
            keep: list[object] = [self._graph_pool]
            for owner in used:
                memory = owner.untyped_storage().data_ptr() if isinstance(owner, Tensor) else None
                keep += [] if memory in self._graph_memory else [owner]
            self._recording.add(call, keep)

    def collective(self, run: Callable[[], None]) -> None:
        with _disable_current_modes():  # it is recorded whole, not by the operations inside it
            run()
        if self._recording is not None:
            self._recording.add_python(run)

    def release_scratch(self) -> None:
        self._pool = Pool()

    def capture(self, function: Callable[[], Tensor], rows: int) -> Graph:
        self._recording = recording = Recording(self._library, rows)
        try:
            with recording:
                recording.output = function()
        finally:
            self._recording = None
        return recording

    def _pack(
        self, weight: StoredMatrix, bias: Tensor | None, gated: bool, scheme: QuantScheme | None
    ) -> Matrix:
        self._packed += 1
        if self._packed % _PACKS_PER_TRIM == 0:
            trim_heap()
        library, arena = self._library, self._weights
        floats: Callable[[Tensor, Tensor | None, bool], Matrix] = partial(panels.pack, arena)
        if scheme is not None:
            floats = partial(
                rounding.pack, library, arena, scheme, weight.importance, self._measures_inputs
            )
        codes = partial(published.pack, library, arena, weight.dtype)
        return pack_by_format(weight, bias, gated, floats, codes)

    def _can_coarsen(self, matrix: Matrix) -> bool:
        return rounding.can_coarsen(matrix)

    def _coarsen(self, matrix: Matrix, importance: Tensor) -> Matrix:
        self.on_progress()
        return rounding.coarsen(self._library, self._weights, matrix, importance)

    def _most_rows_like_one(self, dtype: torch.dtype) -> int | None:
        has_tiles = self._library.instruction_set == "amx" and dtype == torch.bfloat16
        return _MOST_ROWS_WITHOUT_TILES if has_tiles else None

    def _for_products(self, matrix: Matrix) -> Matrix:
        plain = type(matrix) is Matrix and matrix.data.dtype == torch.bfloat16
        if plain and self._library.prefers_int16 and matrix.data.numel():
            return int16.convert(self._library, matrix)
        return matrix

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        as_float: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if isinstance(matrix, SplitMatrix):
            return split_linear(self, x, matrix, activation, as_float, add_to)
        if self._substitute:
            matrix = self._substitute(matrix, x)
        rows, data, bias = x.shape[0], matrix.data, matrix.bias
        dtype = panels.input_dtype(matrix, x.dtype)
        check(x, "A linear layer's input", (rows, matrix.inputs), dtype)
        x = dense_rows(x)
        if add_to is None:
            out = self._empty((rows, matrix.outputs), torch.float32 if as_float else x.dtype)
        else:
            check(add_to, "add_to", (rows, matrix.outputs), torch.float32)
            if not has_dense_rows(add_to):
                return add_to.add_(self.linear(x, matrix, activation=activation, as_float=True))
            out = add_to
        fields = (
            *(rows, DTYPES[x.dtype], x.data_ptr(), x.stride(0), matrix.inputs),
            *(data.data_ptr(), 0 if bias is None else bias.data_ptr(), data.shape[0]),
            *(matrix.gated, ACTIVATIONS[activation], out.data_ptr(), out.stride(0)),
            *(matrix.outputs, out.dtype == torch.float32, add_to is not None),
        )
        fresh = out if add_to is None else None
        if isinstance(matrix, QuantisedPanels):
            if self._calibration:
                self._calibration.observe(matrix, x)
            self._multiply(fresh, calls.LINEAR_PACKED.pack(*fields, *matrix.fields), x, matrix, out)
        elif isinstance(matrix, int16.Int16Panels):
            self._multiply(fresh, calls.LINEAR_INT16.pack(*fields, *matrix.fields), x, matrix, out)
        else:
            self._multiply(fresh, calls.LINEAR.pack(*fields), x, data, bias, out)
        return out

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        rows, data = ids.shape[0], matrix.data
        if type(matrix) not in (Matrix, int16.Int16Panels):
            raise ValueError("A quantised matrix cannot serve as an embedding.")
        ids = checked_contiguous(ids, "ids", (rows,), torch.int32)
        if rows and not 0 <= ids.numpy().min() <= ids.numpy().max() < matrix.outputs:
            raise ValueError(f"A token id is outside the embedding's {matrix.outputs} rows.")
        if isinstance(matrix, int16.Int16Panels):  # a plugin may look up a linear layer's rows
            return matrix.rows(ids)
        out = self._empty((rows, matrix.inputs), torch.float32)
        call = calls.EMBED.pack(
            rows, DTYPES[data.dtype], ids.data_ptr(), data.data_ptr(), matrix.inputs, out.data_ptr()
        )
        self._call(call, ids, data, out)
        return out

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
        rows, width = x.shape
        x = dense_rows(x)
        weight = checked_contiguous(weight, "A norm's weight", (width,), torch.float32)
        if bias is not None:
            bias = checked_contiguous(bias, "A norm's bias", (width,), torch.float32)
        out = self._empty((rows, width), dtype)
        call = calls.NORM.pack(
            *(rows, DTYPES[x.dtype], x.data_ptr(), x.stride(0), width, weight.data_ptr()),
            *(0 if bias is None else bias.data_ptr(), epsilon, centred),
            *(DTYPES[dtype], out.data_ptr(), width, False, 1.0),
        )
        self._call(call, x, weight, bias, out)
        return out

    def add_normalised(
        self, total: Tensor, x: Tensor, weight: Tensor, epsilon: float, then_scale: float = 1.0
    ) -> Tensor:
        (rows, width), x = x.shape, dense_rows(x)
        check(total, "The total", (rows, width), torch.float32)
        if not has_dense_rows(total):
            return super().add_normalised(total, x, weight, epsilon, then_scale)
        weight = checked_contiguous(weight, "A norm's weight", (width,), torch.float32)
        call = calls.NORM.pack(
            *(rows, DTYPES[x.dtype], x.data_ptr(), x.stride(0), width, weight.data_ptr()),
            *(0, epsilon, False, DTYPES[total.dtype], total.data_ptr(), total.stride(0)),
            *(True, then_scale),
        )
        self._call(call, x, weight, total)
        return total

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        rows, heads, head_dim = x.shape
        pairs = min(cos.shape[-1], head_dim // 2)
        cos = checked_contiguous(cos, "cos", (rows, pairs), torch.float32)
        sin = checked_contiguous(sin, "sin", (rows, pairs), torch.float32)
        dense = dense_rows(x)
        call = calls.ROTATE.pack(
            *(rows, DTYPES[x.dtype], dense.data_ptr(), dense.stride(0), heads, head_dim),
            *(cos.data_ptr(), sin.data_ptr(), pairs),
        )
        self._call(call, dense, cos, sin)
        if dense is not x:
            x.copy_(dense)

    def gate(self, x: Tensor, by: Tensor, activation: Activation | None) -> Tensor:
        check_gate(x, by)
        (rows, width), out = x.shape, self._empty(tuple(x.shape), x.dtype)
        x, by = dense_rows(x), dense_rows(by)
        call = calls.GATE.pack(
            *(rows, DTYPES[x.dtype], x.data_ptr(), x.stride(0), width),
            *(DTYPES[by.dtype], by.data_ptr(), by.stride(0), by.shape[1]),
            *(ACTIVATIONS[activation], out.data_ptr()),
        )
        self._call(call, x, by, out)
        return out

    def activate(
        self, y: Tensor, activation: Activation | None, *, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        rows, width, y = len(y), y.shape[1] // (2 if gated else 1), dense_rows(y)
        out = self._empty((rows, width), dtype)
        call = calls.ACTIVATE.pack(
            *(rows, DTYPES[y.dtype], y.data_ptr(), y.stride(0), width, gated),
            *(ACTIVATIONS[activation], DTYPES[dtype], out.data_ptr()),
        )
        self._call(call, y, out)
        return out

    def add_low_rank(self, total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> None:
        check_low_rank(total, x, weights, slots)
        dense = dense_rows(total)
        self._call(*low_rank.add(dense, x, weights, slots))
        if dense is not total:
            total.copy_(dense)

    def pack_experts(
        self,
        weights: Sequence[StoredMatrix],
        *,
        gated: bool = False,
        scheme: QuantScheme | None = None,
    ) -> ExpertMatrices:
        return experts.ExpertPanels.of(super().pack_experts(weights, gated=gated, scheme=scheme))

    def route(
        self, logits: Tensor, top_k: int, *, renormalise: bool, scales: Tensor | None = None
    ) -> Routing:
        check_top_k(logits, top_k)
        shape = len(logits), top_k
        routing = Routing(self._empty(shape, torch.int32), self._empty(shape, torch.float32))
        self._call(*experts.route(logits, renormalise, scales, routing))
        return routing

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: Activation | None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        # The kernel shows no inputs, and needs an expert's gate and up rows in one format.
        if type(gate_up) is ExpertMatrices or self._measures_inputs:
            return super().experts(x, routing, gate_up, down, activation, add_to)
        if add_to is not None and not has_dense_rows(add_to):
            return add_to.add_(self.experts(x, routing, gate_up, down, activation))
        shape = len(x), down.matrices[0].outputs
        out = self._empty(shape, torch.float32) if add_to is None else add_to
        call = experts.mix(x, routing, gate_up, down, activation, out, add_to is not None)
        self._multiply(out if add_to is None else None, *call)
        return out

    def convolve(
        self, x: Tensor, weight: Tensor, activation: Activation | None, state: StateArray
    ) -> Tensor:
        out = self._empty(tuple(x.shape), x.dtype)
        self._call(*recurrent.convolve(x, weight, activation, state, out))
        return out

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
        out = self._empty(tuple(values.shape), torch.float32)
        inputs = queries, keys, values, strengths, steps, rates, step_bias
        self._call(*recurrent.delta_rule(*inputs, state, out))
        return out

    def new_cache(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        shape = (pages, heads, 2, padded(head_dim), PANEL)
        return as_tensor(
            map_block(math.prod(shape) * dtype.itemsize, huge_pages=True), shape, dtype
        )

    def scratch_cache(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        return self._empty((pages, heads, 2, padded(head_dim), PANEL), dtype)

    def write_kv(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        rows, heads, head_dim = keys.shape
        check(cache, "The cache", (len(cache), heads, 2, padded(head_dim), PANEL), keys.dtype)
        check(values, "values", (rows, heads, head_dim), keys.dtype)
        keys, values = dense_rows(keys), dense_rows(values)
        slots = checked_contiguous(slots, "slots", (rows,), torch.int32)
        call = calls.WRITE_KV.pack(
            *(rows, DTYPES[keys.dtype], keys.data_ptr(), values.data_ptr()),
            *(keys.stride(0), values.stride(0), heads, head_dim),
            *(slots.data_ptr(), cache.data_ptr()),
        )
        self._call(call, keys, values, slots, cache)

    def attention(
        self, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int = 0
    ) -> Tensor:
        rows, heads, head_dim = queries.shape
        pages, kv_heads = cache.shape[:2]
        check(cache, "The cache", (pages, kv_heads, 2, padded(head_dim), PANEL), queries.dtype)
        if heads % kv_heads or head_dim > _LARGEST_HEAD:
            raise ValueError(f"Cannot attend with {heads} heads of {head_dim} on {kv_heads}.")
        queries, table = dense_rows(queries), dense_rows(seen.page_table)
        check(table, "The page table", tuple(table.shape), torch.int32)
        ranges = [
            checked_contiguous(x, "A visibility range", (rows,), torch.int32)
            for x in (seen.sequences, seen.key_starts, seen.key_stops)
        ]
        out = self._empty((rows, heads * head_dim), queries.dtype)
        call = calls.ATTENTION.pack(
            *(rows, DTYPES[queries.dtype], queries.data_ptr(), queries.stride(0)),
            *(heads, kv_heads, head_dim, cache.data_ptr(), table.data_ptr(), table.stride(0)),
            *(x.data_ptr() for x in ranges),
            *(window, max(1, seen.longest_run), scale, out.data_ptr()),
        )
        self._call(call, queries, cache, table, *ranges, out)
        return out

    def packed_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float
    ) -> Tensor:
        rows, heads, head_dim = queries.shape
        native = self._library.instruction_set == "avx512_bf16" and queries.dtype == torch.bfloat16
        if not (native and packing.unmasked and keys.shape == queries.shape and head_dim % 8 == 0):
            return super().packed_attention(queries, keys, values, packing, scale)
        check(packing.slots, "The packing", (rows,), torch.int32)
        parts = [dense_rows(x) for x in (queries, keys, values)]
        for x in parts:
            check(x, "Keys or values", (rows, heads, head_dim), torch.bfloat16)
        out, ends = self._empty((rows, heads * head_dim), queries.dtype), packing.ends
        call = calls.TOWER_ATTENTION.pack(
            *(rows, *(x.data_ptr() for x in parts), *(x.stride(0) for x in parts), heads, head_dim),
            *(ends.data_ptr(), len(ends), packing.seen.longest_run, scale, out.data_ptr()),
            packing.in_8_bits,
        )
        self._multiply(out, call, *parts, ends, out)
        return out

    # NumPy's vectorised argmax and sort are over ten times as fast as torch's.

    def argmax(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(logits.numpy().argmax(axis=-1))

    def sort_descending(self, values: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(values.numpy(), axis=-1)).flip(-1)
