"""Where tensors come from: a checkpoint's files, or a random generator."""

from __future__ import annotations

import errno
import json
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import StartupError

Shape = tuple[int, ...]
Part = tuple[slice, ...]

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape] | None:
        """What it holds; None if it makes up whatever is asked for."""

    def read(self, name: str, shape: Shape, part: Part) -> Tensor: ...


class TypedSource(TensorSource, Protocol):
    """A source that may hold quantised weights."""

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]: ...


@dataclass(frozen=True)
class LazyTensor:
    """One tensor of a source, not read yet."""

    source: TensorSource
    name: str
    shape: Shape

    def read(self, *part: range) -> Tensor:
        """The tensor as stored, on the host. `part` picks indices of its leading axes."""
        whole = all(own == range(size) for own, size in zip(part, self.shape, strict=False))
        slices = () if whole else tuple(slice(own.start, own.stop) for own in part)
        return self.source.read(self.name, self.shape, slices)

    def read_floats(self, *part: range) -> Tensor:
        """Like `read`, but refuses quantised values, which mean nothing without their scales."""
        tensor = self.read(*part)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise StartupError(
                f"The tensor {self.name} is {tensor.dtype}, but it has no scales in a format that "
                f"the config states. Use the config that was published with the weights, or the "
                f"original checkpoint."
            )
        return tensor


class StoredTensors:
    """Maps a file only while one of its tensors is in use, so read pages do not pile up."""

    def __init__(self, files: list[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._files: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        for file in files:
            try:
                self._list(file)
            except Exception as error:  # each format raises its own kinds
                if os.strerror(errno.ENOMEM) in str(error):  # no room to map it, as under a ulimit
                    raise MemoryError(f"{file} cannot be mapped: {error}") from None
                raise StartupError(
                    f"{file} cannot be read ({error}). It is damaged, incomplete or a Git LFS "
                    f"pointer; fetch it again."
                ) from error

    def _list(self, file: Path) -> None:
        if file.suffix != ".safetensors":
            for name, tensor in _unpickle(file).items():
                self.shapes[name], self.dtypes[name] = tuple(tensor.shape), tensor.dtype
                self._files[name] = file
            return
        # The library checks the header. To open the file for each tensor would parse it each time,
        # and a quantised mixture of experts has a hundred thousand tensors.
        with safe_open(file, "pt") as checked, file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header, names = json.loads(stream.read(length)), checked.keys()
        for name in names:
            entry = header[name]
            self.shapes[name], self._files[name] = tuple(entry["shape"]), file
            self.dtypes[name] = _DTYPES.get(entry["dtype"], torch.bits8)
            if entry["dtype"] in _DTYPES:
                self._offsets[name] = 8 + length + entry["data_offsets"][0]

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        file = self._files[name]
        if file.suffix != ".safetensors":
            return _unpickle(file)[name][part]
        shape, dtype, start = self.shapes[name], self.dtypes[name], self._offsets.get(name)
        if start is None or start % dtype.itemsize or not all(shape):
            with safe_open(file, "pt") as stored:
                tensor: Tensor = stored.get_tensor(name)
                return tensor[part]
        stop = start + math.prod(shape) * dtype.itemsize
        mapped = torch.UntypedStorage.from_file(str(file), shared=False, nbytes=stop)
        return torch.asarray(mapped[start:stop], dtype=torch.uint8).view(dtype).view(shape)[part]


class RandomTensors:
    """Weights that keep activations in a sane range, the same on every run."""

    shapes = None
    dtypes: Mapping[str, torch.dtype] = MappingProxyType({})

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        if len(shape) < 2:
            return torch.full(shape, 1.0 if name.endswith("weight") else 0.01)[part]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        bound = math.prod(shape[1:]) ** -0.5
        whole = torch.empty(shape, dtype=torch.bfloat16)
        return whole.uniform_(-bound, bound, generator=generator)[part]


def open_tensors(checkpoint: Checkpoint, own_name: str | None = None) -> TypedSource:
    if checkpoint.load_format == "dummy":
        return RandomTensors()
    return StoredTensors(checkpoint.weight_files(own_name))


def _unpickle(file: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True, mmap=True)
    return tensors
