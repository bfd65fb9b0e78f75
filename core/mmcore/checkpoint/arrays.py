"""Reads a file's tensors into numpy, for the frontend's process, which must not import torch."""

from __future__ import annotations

import json
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# numpy has no bfloat16, so those are read as integers.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16"}
_LONGEST_HEADER = 100 << 20


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    _fetch: Callable[[int, int], bytes]  # takes the offset and the length

    @property
    def is_float(self) -> bool:
        return self.dtype in _DTYPES

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Floats:
        return self.read_flat(0, self.size).reshape(self.shape)

    def read_flat(self, start: int, count: int) -> Floats:
        dtype = np.dtype(_DTYPES[self.dtype])
        count = min(count, self.size - start)
        data = self._fetch(start * dtype.itemsize, count * dtype.itemsize)
        values = np.frombuffer(data, dtype, count)
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def open_arrays(file: Path) -> dict[str, StoredArray]:
    """Of a safetensors file or one that torch saved. A damaged file may raise any exception."""
    return _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickled(file)


def _open_safetensors(file: Path) -> dict[str, StoredArray]:
    """The library cannot give bfloat16 to numpy, and its mapping would crash if the file shrank."""

    def fetch(first: int, offset: int, length: int) -> bytes:
        with file.open("rb") as stream:
            stream.seek(first + offset)
            return stream.read(length)

    length, arrays = int.from_bytes(fetch(0, 0, 8), "little"), {}
    if length > _LONGEST_HEADER:
        raise ValueError("it is not in safetensors format")
    room = file.stat().st_size - 8 - length
    for name, entry in json.loads(fetch(8, 0, length)).items():
        if name == "__metadata__":
            continue
        start, stop = entry["data_offsets"]
        shape = tuple(map(int, entry["shape"]))
        array = arrays[name] = StoredArray(
            shape, entry["dtype"], partial(fetch, 8 + length + start)
        )
        fills = not array.is_float or stop - start == array.size * _itemsize(array.dtype)
        if not (0 <= start <= stop <= room and fills):
            raise ValueError(f"{name} is cut short")
    return arrays


class _Unpickler(pickle.Unpickler):
    """Knows only dictionaries of tensors, so a file cannot make it run anything."""

    def __init__(self, archive: zipfile.ZipFile, file: Path) -> None:
        [index] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        super().__init__(archive.open(index))
        self._file, self._folder = file, index.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name.endswith("Storage"):
            return _STORAGES.get(name.removesuffix("Storage"), name)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._array
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise ValueError(f"it holds a {module}.{name}, and only tensors are read")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        return pid[1], f"{self._folder}/{pid[2]}"

    def _array(self, storage: Any, first: int, shape: Any, strides: Any, *_: Any) -> StoredArray:
        (dtype, member), file = storage, self._file
        runs = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        contiguous = all(n == 1 or s == run for n, s, run in zip(shape, strides, runs, strict=True))

        def fetch(offset: int, length: int) -> bytes:
            size = _itemsize(dtype)
            with zipfile.ZipFile(file) as archive, archive.open(member) as stream:
                if contiguous:
                    stream.seek(first * size + offset)
                    return stream.read(length)
                steps = [stride * size for stride in strides]
                view: NDArray[Any] = np.ndarray(
                    shape, _DTYPES[dtype], stream.read(), first * size, steps
                )
            return view.tobytes()[offset : offset + length]

        return StoredArray(tuple(shape), dtype, fetch)


def _open_pickled(file: Path) -> dict[str, StoredArray]:
    with zipfile.ZipFile(file) as archive:
        arrays = dict(_Unpickler(archive, file).load())
    if not all(isinstance(array, StoredArray) for array in arrays.values()):
        raise ValueError("it holds something other than tensors")
    return arrays


def _itemsize(dtype: str) -> int:
    return np.dtype(_DTYPES[dtype]).itemsize
