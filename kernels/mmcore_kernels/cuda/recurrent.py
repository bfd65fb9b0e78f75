"""Launches the Triton kernels of recurrent layers. Grids depend only on the batch's size."""

from __future__ import annotations

import torch
from torch import Tensor

from mmcore_kernels.cuda import recurrent_kernels
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.launches import Launch, launch_for
from mmcore_kernels.cuda.rowwise import dense_rows, power_of_two
from mmcore_kernels.interface import Activation
from mmcore_kernels.state import StateArray

_CONVOLVED_ROWS, _CONVOLVED_CHANNELS = 16, 512
_SMALLEST_DOT = 16
_LARGEST_KEY = 256


def _state(state: StateArray) -> tuple[Tensor | int, ...]:
    sources, targets = dense_rows(state.sources), dense_rows(state.targets)
    return (
        *(state.memory, sources, targets, state.places.contiguous(), state.bounds.contiguous()),
        *(sources.stride(0), targets.stride(0), state.memory.stride(0)),
    )


def convolve(x: Tensor, weight: Tensor, activation: Activation | None, state: StateArray) -> Tensor:
    (rows, channels), taps, runs = x.shape, len(weight), len(state.sources)
    if weight.shape != (taps, channels):
        raise ValueError(f"Cannot convolve {channels} channels by {tuple(weight.shape)}.")
    state.check(1, (taps - 1) * channels)
    x, out = dense_rows(x), x.new_empty(rows, channels)
    if rows and runs:
        grid = rows // _CONVOLVED_ROWS + runs, -(-channels // _CONVOLVED_CHANNELS)
        recurrent_kernels.convolve[grid](
            *(x, weight.contiguous(), out, runs, *_state(state), x.stride(0), channels, taps),
            *(activation or "none", _CONVOLVED_ROWS, _CONVOLVED_CHANNELS),
            enable_fp_fusion=True,
        )
    return out


def delta_rule(
    card: Card,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    steps: Tensor,
    rates: Tensor,
    step_bias: Tensor,
    state: StateArray,
) -> Tensor:
    (rows, heads, value_dim), (_, key_heads, key_dim) = values.shape, keys.shape
    fits = queries.shape == keys.shape == (rows, key_heads, key_dim) and heads % key_heads == 0
    fits &= strengths.shape == steps.shape == (rows, heads)
    if not (fits and rates.shape == step_bias.shape == (heads,)):
        raise ValueError(
            f"Keys of {tuple(keys.shape)}, steps of {tuple(steps.shape)} and rates of "
            f"{tuple(rates.shape)} do not fit values of {tuple(values.shape)}."
        )
    if key_dim > _LARGEST_KEY:
        raise ValueError(
            f"The Triton kernels take linear attention's keys up to {_LARGEST_KEY} wide, and these "
            f"are {key_dim}. Use --attention-backend torch."
        )
    state.check(heads, key_dim * value_dim)
    out, runs = values.new_empty(values.shape, dtype=torch.float32), len(state.sources)
    if not rows or not runs:
        return out
    queries, keys, values, strengths, steps = map(
        dense_rows, (queries, keys, values, strengths, steps)
    )
    per_head = strengths, steps, rates.contiguous(), step_bias.contiguous()
    common = {"HEADS": heads, "GROUP": heads // key_heads, "KEY_DIM": key_dim}
    of_steps = {"STRENGTH_STRIDE": strengths.stride(0), "STEP_STRIDE": steps.stride(0)}
    strides = queries.stride(0), keys.stride(0), values.stride(0)

    def strips(launch: Launch) -> tuple[tuple[int, int, int], dict[str, int]]:
        """The grid and settings of a kernel that holds a strip of a head's state."""
        depth, strip = (max(power_of_two(n), _SMALLEST_DOT) for n in (key_dim, value_dim))
        strip = strip if card.interpreted else launch.columns
        sizes = {"VALUE_DIM": value_dim, "BLOCK_K": depth, "BLOCK_V": strip}
        return (runs, heads, -(-value_dim // strip)), common | sizes | launch.options

    widest = 128 if key_dim <= 128 else _LARGEST_KEY
    grid, settings = strips(launch_for(card, f"delta_step/{widest}"))
    recurrent_kernels.delta_step[grid](
        *(queries, keys, values, *per_head, out, *strides, *_state(state)), **settings, **of_steps
    )
    if state.longest_run > 1:
        # TF32 keeps as many bits as 16-bit inputs have, and the state itself stays in float32.
        exact = values.dtype == torch.float32
        scan = launch_for(card, "float32/delta_scan" if exact else f"delta_scan/{widest}")
        solve, chunk = launch_for(card, "delta_solve"), scan.rows
        chunks = {"CHUNK": chunk, "PRECISION": "ieee" if exact else "tf32"}
        chunks |= {"QUERY_STRIDE": strides[0], "KEY_STRIDE": strides[1]}
        solved = out.new_empty(rows, heads, 2, chunk), out.new_empty(rows, heads, 4)
        recurrent_kernels.solve_chunks[rows // chunk + runs, heads](
            *(queries, keys, *per_head, *solved, state.bounds.contiguous(), runs),
            **(common | chunks | of_steps | solve.options),
            DEPTH=solve.depth,
        )
        grid, settings = strips(scan)
        recurrent_kernels.scan_chunks[grid](
            *(queries, keys, values, *solved, out, *_state(state)),
            **(settings | chunks),
            VALUE_STRIDE=strides[2],
        )
    return out
