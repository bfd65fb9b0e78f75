"""One packed matrix, or a tuple of them, as a file, for any back end's subclass of `Matrix`.

The file holds the tensors' bytes, a description in JSON, the description's length, and a CRC-32 of
all that. The tensors come first so that a mapping aligns them as the kernels' own memory does.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from mmcore_kernels import Matrix

_ALIGNMENT = 64
_NUMBER = struct.Struct("<I")


class UnsupportedError(Exception):
    """The matrix holds something other than tensors and plain values."""


class DamagedError(Exception):
    """The file is not what was written under its name."""


def encode(matrix: Matrix | tuple[Matrix | None, ...], name: str) -> list[bytes | memoryview]:
    """The parts of the file, in order. Tensors on the host are not copied."""
    parts: list[bytes | memoryview] = []

    def describe(value: object) -> object:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, tuple):
            return [describe(item) for item in value]
        if isinstance(value, Matrix):
            given = {f.name: describe(getattr(value, f.name)) for f in fields(value) if f.init}
            return {"class": _class_name(type(value)), "fields": given}
        if type(value) is not Tensor:
            raise UnsupportedError(type(value))
        start, raw = sum(map(len, parts)), _spanned_bytes(value)
        parts.extend([raw.cpu().numpy().data, bytes(-len(raw) % _ALIGNMENT)])
        return {
            "dtype": str(value.dtype).removeprefix("torch."),
            "shape": value.shape,
            "strides": value.stride(),
            "bytes": [start, start + len(raw)],
            "on_host": value.is_cpu,
        }

    description = json.dumps(describe(matrix)).encode()
    parts += [description, _NUMBER.pack(len(description))]
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [*parts, _NUMBER.pack(checksum)]


def check(contents: Tensor, name: str) -> None:
    """`contents` is the whole file, as bytes on the host."""
    raw = contents.numpy().data
    checksum = zlib.crc32(raw[: -_NUMBER.size], zlib.crc32(name.encode()))
    if bytes(raw[-_NUMBER.size :]) != _NUMBER.pack(checksum):
        raise DamagedError(name)


def decode(contents: Tensor, device: torch.device) -> Any:
    """From contents that passed `check`. Tensors on the host are views of them if `device` is."""
    classes = {_class_name(kind): kind for kind in _subclasses(Matrix)}

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(build, value))
        if not isinstance(value, dict):
            return value
        if "class" in value:
            if value["class"] not in classes:  # its module is imported only when it first packs
                raise UnsupportedError(value["class"])
            return classes[value["class"]](**{k: build(v) for k, v in value["fields"].items()})
        raw = contents[slice(*value["bytes"])]
        if device.type != "cpu":
            raw = raw.clone() if value["on_host"] else raw.to(device)
        return raw.view(getattr(torch, value["dtype"])).as_strided(value["shape"], value["strides"])

    raw, end = contents.numpy().data, len(contents) - 2 * _NUMBER.size
    [length] = _NUMBER.unpack_from(raw, end)
    return build(json.loads(bytes(raw[end - length : end])))


def _spanned_bytes(tensor: Tensor) -> Tensor:
    """From its first element to its last, so that its strides can be kept."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([last + 1 if tensor.numel() else 0], [1]).view(torch.uint8)


def _class_name(kind: type[Matrix]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[Matrix]) -> Iterator[type[Matrix]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
