"""Gives `Kernels.pack` the matrices that an earlier start packed, and keeps new ones."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmcore.log import logger
from mmcore.machine import MAPPED_WEIGHTS, files_in_huge_pages
from mmcore.worker.weight_cache import matrix_file
from mmcore.worker.weight_cache.folders import Entry
from mmcore.worker.weight_cache.keys import matrix_digest
from mmcore.worker.weight_cache.trials import TRIALS
from mmcore_kernels import Matrix, QuantScheme, StoredMatrix
from mmcore_kernels.cpu.memory import Arena
from mmcore_kernels.stored import Shard

Copies = tuple[Matrix | None, ...]

_LIBC = ctypes.CDLL(None)
_LEAST_MAPPED_BYTES = 4 << 20  # two huge pages
_RELIEF_BYTES = 128 << 20


class CachedMatrices:
    """A `PackedStore` with a file for each matrix.

    `faults` is that of `CheckedTensors`, and `published` names the weights that the checkpoint
    stores quantised. `crowding` are the checkpoint's files, if reading them would push the new
    ones out of the page cache.
    """

    def __init__(
        self,
        entry: Entry,
        device: torch.device,
        faults: Mapping[str, str],
        published: Iterable[str],
        crowding: Sequence[Path] = (),
    ) -> None:
        self._published = {name.removesuffix(".weight") for name in published}
        self._entry, self._device, self._faults = entry, device, faults
        self._arena, self._crowding = Arena(), crowding
        self._maps_huge_pages: bool | None = None
        self._written_bytes = 0  # since the page cache was last relieved
        self._copy_path = entry.path(f"drafts{MAPPED_WEIGHTS}")
        self._used = {self._copy_path}
        self._asked = False  # for any matrix with a scheme
        self._found = self._packed = self._damaged = 0

    def fetch(
        self,
        weight: StoredMatrix,
        bias: Tensor | None,
        gated: bool,
        scheme: QuantScheme | None,
        pack: Callable[[], Matrix],
    ) -> Matrix:
        self._asked |= scheme is not None
        if scheme is None or all(_layer(shard) in self._published for shard in weight.shards):
            return pack()
        path = self._entry.path(matrix_digest(weight, bias, gated, scheme) + MAPPED_WEIGHTS)
        self._used.add(path)
        try:
            matrix: Matrix = self._read(path)
            self._found += 1
            return matrix
        except matrix_file.DamagedError:
            self._damaged += 1
        except (OSError, matrix_file.UnsupportedError):
            pass
        matrix = pack()
        if type(matrix) is Matrix:  # the back end has left it unquantised
            return matrix
        self._packed += 1
        if not self._faults:  # a start that found this matrix would not read the faulty tensor
            with suppress(matrix_file.UnsupportedError):
                self._write(path, matrix)
        return matrix

    def recall_copy(self) -> Copies | None:
        """The decoder's matrices for drafting. They share one file, so that it gets huge pages."""
        with suppress(OSError, matrix_file.DamagedError, matrix_file.UnsupportedError):
            copies: Copies = self._read(self._copy_path)
            return copies
        return None

    def keep_copy(self, copies: Copies) -> None:
        with suppress(matrix_file.UnsupportedError):
            self._write(self._copy_path, copies)

    def finish(self) -> None:
        """Once the model is built: remove what it did not need, and say what happened."""
        self._entry.remove(lambda file: file not in self._used and file.suffix != TRIALS)
        if self._damaged:
            logger.warning("Cached matrices were damaged, and were made again: %d.", self._damaged)
        if self._asked:
            logger.info(
                "Quantised %d matrices, and took %d from the cache in %s.",
                *(self._packed, self._found, self._entry.folder),
            )

    def _write(self, path: Path, matrix: Matrix | Copies) -> None:
        parts = matrix_file.encode(matrix, path.name)
        self._entry.write(path, parts, size := sum(map(len, parts)))
        self._written_bytes += size
        if self._written_bytes >= _RELIEF_BYTES:
            self._written_bytes = 0
            for file in self._crowding:
                _drop_from_page_cache(file)

    def _read(self, path: Path) -> Any:
        """On a CPU it stays mapped if the system maps it in huge pages, or else is copied to some.

        Decoding from small pages is about 8% slower.
        """
        size, on_cpu = path.stat().st_size, self._device.type == "cpu"
        large = on_cpu and size >= _LEAST_MAPPED_BYTES
        asks = large and self._maps_huge_pages is None  # only once, since asking is slow
        before = files_in_huge_pages() if asks else 0
        contents = _map(path, size)
        matrix_file.check(contents, path.name)
        if asks:
            self._maps_huge_pages = files_in_huge_pages() - before >= size // 2
        if on_cpu and not (large and self._maps_huge_pages):
            contents = self._arena.zeros((size,), torch.uint8).copy_(contents)
        return matrix_file.decode(contents, self._device)


def _layer(shard: Shard) -> str:
    """An expert of a stacked tensor has its index in brackets."""
    return (shard.layer or "").partition("[")[0].removesuffix(".weight")


def _drop_from_page_cache(file: Path) -> None:
    with suppress(AttributeError, OSError), file.open("rb") as opened:  # macOS has no such advice
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _map(path: Path, size: int) -> Tensor:
    """Python's own mappings would each keep a descriptor open."""
    try:
        contents = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
    except RuntimeError as error:
        raise OSError(str(error)) from None
    if hasattr(mmap, "MADV_HUGEPAGE"):  # it counts for what is not in the page cache yet
        address = ctypes.c_void_p(contents.data_ptr())
        _LIBC.madvise(address, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return contents
