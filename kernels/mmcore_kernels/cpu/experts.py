"""Prepares the calls of src/experts.h."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from mmcore_kernels.cpu import calls
from mmcore_kernels.cpu.calls import ACTIVATIONS, DTYPES, Call
from mmcore_kernels.cpu.checks import check, checked_contiguous, checked_rows, dense_rows
from mmcore_kernels.cpu.panels import input_dtype, packed_fields
from mmcore_kernels.interface import Activation, ExpertMatrices, Routing, SplitMatrix


@dataclass(frozen=True)
class ExpertPanels(ExpertMatrices):
    fields: Tensor  # each expert's `Packed`
    dtypes: frozenset[torch.dtype]  # that all of them multiply

    @staticmethod
    def of(packed: ExpertMatrices) -> ExpertMatrices:
        """Leaves them as they are if the kernel cannot run them."""
        matrices = packed.matrices
        if any(isinstance(one, SplitMatrix) for one in matrices):
            return packed
        fields = torch.tensor([packed_fields(one) for one in matrices])
        dtypes = frozenset(d for d in DTYPES if all(input_dtype(one, d) == d for one in matrices))
        return ExpertPanels(matrices, packed.count, fields, dtypes)


def route(logits: Tensor, renormalise: bool, scales: Tensor | None, out: Routing) -> Call:
    (rows, count), logits = logits.shape, dense_rows(logits)
    if scales is not None:
        scales = checked_contiguous(scales, "The experts' scales", (count,), torch.float32)
    call = calls.ROUTE.pack(
        *(rows, DTYPES[logits.dtype], logits.data_ptr(), logits.stride(0), count),
        *(out.ids.shape[1], renormalise, 0 if scales is None else scales.data_ptr()),
        *(out.ids.data_ptr(), out.shares.data_ptr()),
    )
    return call, logits, scales, out.ids, out.shares


def _layer(layer: ExpertMatrices, inputs: int, count: int, dtype: torch.dtype) -> tuple[int, ...]:
    first = layer.matrices[0]
    fits = (first.inputs, layer.count) == (inputs, count)
    if not (fits and isinstance(layer, ExpertPanels) and dtype in layer.dtypes):
        raise ValueError(f"These are not {count} experts packed for {inputs} inputs of {dtype}.")
    return layer.fields.data_ptr(), len(first.data), first.outputs


def mix(
    x: Tensor,
    routing: Routing,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Activation | None,
    out: Tensor,
    add: bool,
) -> Call:
    (rows, width), count, top_k = x.shape, gate_up.count, routing.ids.shape[-1]
    if not gate_up.matrices[0].gated or down.matrices[0].gated:
        raise ValueError("The experts' first layer must be gated, and their second must not.")
    x = checked_rows(x, "The experts' input", (rows, gate_up.matrices[0].inputs), x.dtype)
    check(out, "add_to", (rows, down.matrices[0].outputs), torch.float32)
    ids = checked_contiguous(routing.ids, "The experts' ids", (rows, top_k), torch.int32)
    shares = checked_contiguous(routing.shares, "The experts' shares", (rows, top_k), torch.float32)
    if rows and not 0 <= ids.numpy().min() <= ids.numpy().max() < count:
        raise ValueError(f"A row is routed to none of the {count} experts.")
    call = calls.EXPERTS.pack(
        *(rows, DTYPES[x.dtype], x.data_ptr(), x.stride(0), width, count, top_k),
        *(ids.data_ptr(), shares.data_ptr(), *_layer(gate_up, width, count, x.dtype)),
        *_layer(down, gate_up.matrices[0].outputs, count, x.dtype),
        *(ACTIVATIONS[activation], out.data_ptr(), out.stride(0), add),
    )
    return call, x, ids, shares, out, gate_up, down
