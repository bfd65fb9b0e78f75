"""Digests of everything that a cached result depends on."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from mmcore.checkpoint.files import Checkpoint
from mmcore_kernels import QuantScheme, StoredMatrix

_SAMPLES, _SAMPLE_BYTES = 16, 4096
_CODE_SUFFIXES = (".py", ".so")


def digest(*values: object) -> str:
    """Of values whose `repr` is the same in every process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def source_digest(checkpoint: Checkpoint, weight_files: Sequence[Path]) -> str:
    """Of the weights' files, and of the configs that say how to read them."""
    configs = sorted(file for file in checkpoint.folder.glob("*.json") if file.is_file())
    return digest(
        [(file.name, _contents(file)) for file in configs],
        [_identity(file) for file in weight_files],
        checkpoint.overrides,
        checkpoint.load_format,
    )


def code_digest(plugin_modules: Iterable[str]) -> str:
    """Of the packages that read and pack weights, with their native libraries.

    A version number would not do, since it stays the same while a package is being worked on.
    """
    files: list[Path] = []
    for name in sorted({"mmcore", "mmcore_kernels", *(m.split(".")[0] for m in plugin_modules)}):
        module = sys.modules.get(name)
        if folders := getattr(module, "__path__", None):
            files += sorted(file for folder in folders for file in Path(folder).rglob("*"))
        elif file := getattr(module, "__file__", None):
            files.append(Path(file))
    contents = [_contents(file) for file in files if file.suffix in _CODE_SUFFIXES]
    return digest(contents, torch.__version__, version("transformers"), sys.byteorder)


def matrix_digest(
    weight: StoredMatrix, bias: Tensor | None, gated: bool, scheme: QuantScheme | None
) -> str:
    """A checkpoint's layer counts by its name, and a plugin's own tensor by its values."""
    parts = [
        (
            shard.layer or _values(part.read().dense()),
            *(shard.shape, shard.rows, shard.columns, _values(shard.order)),
        )
        for part, shard in zip(weight.parts, weight.shards, strict=True)
    ]
    tensors = _values(bias), _values(weight.importance)
    return digest(parts, weight.dtype, weight.padding, tensors, gated, scheme)


def _identity(file: Path) -> tuple[object, ...]:
    """Reading all of it would take as long as quantising it.

    Copying tools can restore the time of modification, but not that of the last change. The samples
    are for file systems that keep neither.
    """
    with file.open("rb", buffering=0) as opened:
        status, samples = os.fstat(opened.fileno()), hashlib.sha256()
        for index in range(_SAMPLES):
            opened.seek(status.st_size * index // _SAMPLES)
            samples.update(opened.read(_SAMPLE_BYTES))
    return file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, samples.hexdigest()


def _contents(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:  # then nothing else has read it either
        return None


def _values(tensor: Tensor | None) -> tuple[object, ...] | None:
    if tensor is None:
        return None
    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return tuple(tensor.shape), tensor.dtype, hashlib.sha256(raw.data).hexdigest()
