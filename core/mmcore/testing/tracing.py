"""Follows each stored tensor from the moment it is read to the moment a step computes with it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mmcore.checkpoint.sources import Part, Shape, TypedSource
from mmcore.layers import Weights
from mmcore_kernels import ExpertMatrices, Matrix

# After these a value cannot be followed, so it counts as used.
_READ_ON_THE_HOST = {"item", "tolist", "numpy", "equal", "allclose", "data_ptr"}
_READ_ON_THE_HOST |= {"__array__", "__bool__", "__float__", "__int__"}
_TAKING_A_MATRIX = ("linear", "embed", "add_and_norm", "experts")


def _holders(value: Any) -> Iterator[Any]:
    """What may hold weights: a tensor's storage, or a packed matrix, whose memory is shared."""
    if isinstance(value, Tensor):
        yield value.untyped_storage()
    elif isinstance(value, Matrix | ExpertMatrices):
        yield value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _holders(inner)


class _Unchecked(Weights):
    def check_all_used(self) -> None:
        """Left to the weights check, so that the others can still run."""


class WeightTrace(TorchFunctionMode):
    """Stands in for the source of `weights`."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights, self.source = weights, weights._source
        self._origins = WeakIdKeyDictionary()  # from a holder to the names of what went into it
        self._running = False
        self._packing: set[str] | None = None  # inside `pack`: the names that it has touched
        self.read_names: set[str] = set()
        self.used_names: set[str] = set()
        self.unfollowed: set[str] = set()  # read in another thread, which a mode does not see
        self._thread = threading.get_ident()

    @property
    def unused(self) -> set[str]:
        return self.read_names - self.used_names - self.unfollowed

    @property
    def shapes(self) -> Mapping[str, Shape] | None:
        return self.source.shapes

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return cast(TypedSource, self.source).dtypes

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        tensor = self.source.read(name, shape, part)
        self.read_names.add(name)
        if threading.get_ident() != self._thread:
            self.unfollowed.add(name)
        self._mark(tensor, {name})
        return tensor

    @contextmanager
    def building(self) -> Iterator[Weights]:
        with self._watching_kernels("pack", "pack_experts"), self:
            yield _Unchecked(**{**vars(self.weights), "_source": self})

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running = True
        try:
            with self._watching_kernels(*_TAKING_A_MATRIX), self:
                yield
        finally:
            self._running = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name != "__get__" or isinstance(result, Tensor):
            origins = self._origins_of((args, kwargs))
            if self._packing is not None:
                self._packing |= origins
            elif self._running or name in _READ_ON_THE_HOST:
                self.used_names |= origins
            else:
                self._mark(args[0] if name == "__setitem__" else result, origins)
        return result

    def _origins_of(self, value: Any) -> set[str]:
        return {name for holder in _holders(value) for name in self._origins.get(holder, ())}

    def _mark(self, value: Any, origins: set[str]) -> None:
        for holder in _holders(value) if origins else ():
            self._origins[holder] = origins | self._origins.get(holder, set())

    @contextmanager
    def _watching_kernels(self, *names: str) -> Iterator[None]:
        kernels = self.weights.kernels
        for name in names:
            setattr(kernels, name, partial(self._kernel_call, getattr(kernels, name)))
        try:
            yield
        finally:
            for name in names:
                delattr(kernels, name)

    def _kernel_call(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        origins = self._origins_of((args, kwargs))
        if self._running:
            self.used_names |= origins
            return kernel(*args, **kwargs)
        # A stored matrix is read only now, so more origins are added.
        outer, self._packing = self._packing, origins
        try:
            matrix = kernel(*args, **kwargs)
        finally:
            self._packing = outer
            if outer is not None:  # `pack_experts` calls `pack`
                outer |= origins
        self._mark(matrix, origins)
        return matrix
