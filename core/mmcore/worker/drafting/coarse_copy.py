"""A copy of the decoder's matrices in 4 bits. With it, the same layers and cache run faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from mmcore_kernels import Kernels, Matrix
from mmcore_kernels.calibration import add_input_sizes

_BYTES_PER_WEIGHT = 4.5 / 8
_NARROW_OUTPUTS = 512


class CoarseCopy:
    """`run` takes the decoder over any tokens, and shows what it multiplies by.

    Experts are not copied: each draft would bring other experts into the step that checks it.
    """

    def __init__(self, kernels: Kernels, run: Callable[[], None]) -> None:
        self._kernels = kernels
        self._copies: dict[int, Matrix] = {}  # by the id of the matrix, which `_copied` holds
        used: dict[int, Matrix] = {}
        with self._substituting(lambda matrix, _: used.setdefault(id(matrix), matrix)):
            run()
        self._copied = {
            key: matrix
            for key, matrix in used.items()
            if kernels._can_coarsen(matrix) and not _is_narrow(matrix)
        }
        self.nbytes = int(sum(map(_weights, self._copied.values())) * _BYTES_PER_WEIGHT)
        self.step_bytes = sum(matrix.data.nbytes for matrix in used.values())
        replaced = sum(matrix.data.nbytes for matrix in self._copied.values())
        self.draft_bytes = self.step_bytes - replaced + self.nbytes

    @property
    def matrices(self) -> tuple[Matrix | None, ...]:
        """In the order of their first use. They may be set to an earlier start's."""
        return tuple(map(self._copies.get, self._copied))

    @matrices.setter
    def matrices(self, copies: tuple[Matrix | None, ...]) -> None:
        self._copies = {key: own for key, own in zip(self._copied, copies, strict=True) if own}

    def build(self, run_on_text: Callable[[], None]) -> None:
        """The text shows which inputs are large, so that their weights are spared."""
        sums: dict[int, Tensor] = {}

        def observe(matrix: Matrix, x: Tensor) -> Matrix:
            if id(matrix) in self._copied:
                sums[id(matrix)] = add_input_sizes(sums.get(id(matrix)), x)
            return matrix

        with self._substituting(observe):
            run_on_text()
        self._copies = {
            key: self._kernels._coarsen(self._copied[key], own / own.mean())
            for key, own in sums.items()
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._substituting(lambda matrix, _: self._copies.get(id(matrix), matrix)):
            yield

    @contextmanager
    def _substituting(self, substitute: Callable[[Matrix, Tensor], Matrix]) -> Iterator[None]:
        self._kernels._substitute = substitute
        try:
            yield
        finally:
            self._kernels._substitute = None


def _weights(matrix: Matrix) -> int:
    return matrix.inputs * matrix.outputs * (2 if matrix.gated else 1)


def _is_narrow(matrix: Matrix) -> bool:
    """Such as a router, which is quick to read and costly to get wrong."""
    return matrix.outputs <= min(_NARROW_OUTPUTS, matrix.inputs // 8)
