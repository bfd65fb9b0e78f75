"""The tensor operations that models run on: one interface, several back ends."""

from mmcore_kernels.interface import (
    Activation,
    CaptureError,
    Graph,
    Kernels,
    Matrix,
    Packing,
    Visibility,
)
from mmcore_kernels.select import select_kernels

__all__ = [
    "Activation",
    "CaptureError",
    "Graph",
    "Kernels",
    "Matrix",
    "Packing",
    "Visibility",
    "select_kernels",
]
