"""CUDA graph capture."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from mmcore_kernels.capture_safety import ReplaySafety
from mmcore_kernels.interface import CaptureError, Graph


class _Captured:
    def __init__(
        self, graph: torch.cuda.CUDAGraph, output: Tensor, store: Tensor, pool: Any
    ) -> None:
        self._graph, self._output, self.store, self.pool = graph, output, store, pool

    def replay(self, rows: int) -> Tensor:
        self._graph.replay()
        return self._output


class CudaGraphs:
    """One device's graphs. They never run at the same time, so they share a memory pool.

    They also copy their results to one place. The logits of every batch size would take gigabytes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._sharing: WeakSet[_Captured] = WeakSet()

    def capture(self, function: Callable[[], Tensor], rows: int) -> Graph:
        """Runs `function` twice and then records it. A replay computes all `rows` rows."""
        # A capture writes to generator state that an earlier one may have made in inference mode.
        with torch.cuda.device(self._device), torch.inference_mode():
            if self._stream is None:
                self._stream = torch.cuda.Stream()
            side, main = self._stream, torch.cuda.current_stream()
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    function()  # compiles kernels, and makes the constants that later runs reuse
                    with ReplaySafety(self._device):
                        result = function()
                    shape, dtype, size = result.shape, result.dtype, result.nbytes
                    del result
                    side.synchronize()
                    # Newer torch frees a stream's cuBLAS workspace when any of its graphs goes.
                    # So each graph takes its own from the pool, and leaves it to no eager call.
                    torch._C._cuda_clearCublasWorkspaces()
                    torch.cuda.empty_cache()  # no other stream could use what the warm-up freed
                    store = self._store_for(size)
                    return self._record(function, store[:size].view(dtype).view(shape), store)
            finally:
                main.wait_stream(side)

    def _store_for(self, size: int) -> Tensor:
        stores = [graph.store for graph in self._sharing if len(graph.store) >= size]
        return stores[0] if stores else torch.empty(size, dtype=torch.uint8, device=self._device)

    def _record(self, function: Callable[[], Tensor], output: Tensor, store: Tensor) -> _Captured:
        # torch refuses a pool whose graphs are all gone, so one of them is held meanwhile.
        sibling = next(iter(self._sharing), None)
        pool = sibling.pool if sibling else torch.cuda.graph_pool_handle()
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying an old graph would invalidate this capture
        try:
            # Other threads, such as NCCL's watchdog, go on calling CUDA.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output.copy_(function())
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        except RuntimeError as error:
            self._clean_up(pool)
            raise CaptureError(str(error).partition("\n")[0]) from error
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if collecting:
                gc.enable()
        captured = _Captured(graph, output, store, pool)
        self._sharing.add(captured)
        return captured

    def _clean_up(self, pool: Any) -> None:
        """Ending an invalid capture can raise before torch has left its capturing state."""
        with suppress(RuntimeError):  # raised if the allocator has left it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        self._sharing.clear()
        # The random generator leaves that state only when a capture ends well.
        scratch, graph = torch.zeros(1, device=self._device), torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        scratch.zero_()
        graph.capture_end()
