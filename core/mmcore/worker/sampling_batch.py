"""Turns a step's sampling inputs into the tables that a GPU's kernels read."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from mmcore.step import SamplingInput
from mmcore.worker.in_flight import InFlight
from mmcore.worker.logits_processing import is_penalised
from mmcore.worker.penalty_counts import PenaltyCounts
from mmcore_kernels.sampling import LARGEST, NONE, Biases, Column, SamplingBatch

Bits = NDArray[np.uint8]

_SETTINGS = struct.Struct("=6fQ8i")  # in the order of `Column`


class _Packed:
    """What stays the same for all of a request's tokens, so that a step only copies it."""

    __slots__ = ("allowed", "bias", "is_plain", "params", "penalised", "seed", "settings")

    def __init__(self, one: SamplingInput, width: int) -> None:
        self.params = params = one.params
        self.seed, self.penalised = one.seed, is_penalised(params)
        drawn = not params.greedy
        self.settings = _SETTINGS.pack(
            min(params.temperature, LARGEST) if drawn else 0,
            params.min_p,
            params.top_p if drawn else 1,
            min(max(params.repetition_penalty, 1 / LARGEST), LARGEST),
            params.frequency_penalty,
            params.presence_penalty,
            one.seed % 2**64,
            one.seeded and drawn,
            params.top_k if drawn and 0 < params.top_k < width else 0,
            bool(params.logit_bias),
            *[NONE] * (len(Column) - Column.INDEX),
        )
        self.is_plain = not (drawn or self.penalised or params.logit_bias)
        allowed = params.allowed_token_ids
        self.allowed = _interned(_bits(allowed, width).tobytes()) if allowed else None
        self.bias: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None
        if bias := params.logit_bias:
            values = np.array([*bias.values()]).clip(-LARGEST, LARGEST).astype(np.float32)
            self.bias = np.array([*bias], np.int64).clip(max=width - 1), values


class BatchBuilder:
    """`sequences` is how many requests it expects at once. It grows if it is given more."""

    def __init__(self, width: int, device: torch.device, sequences: int = 0) -> None:
        self.width, self._device, self._sequences = width, device, sequences
        self.counts = PenaltyCounts(sequences, width, device)
        self._packed: dict[int, _Packed] = {}  # by request id

    def build(
        self, inputs: Sequence[SamplingInput], in_flight: InFlight, grammars: Mapping[int, Bits]
    ) -> SamplingBatch | None:
        """None if every row takes its largest logit. `grammars` has masks by row."""
        packed = self._pack(inputs)
        limited = [row for row, one in enumerate(inputs) if one.banned or packed[row].allowed]
        if not (limited or grammars) and all(own.is_plain for own in packed):
            return None
        table = bytearray().join([own.settings for own in packed])
        batch = SamplingBatch(np.frombuffer(table, np.int32).reshape(len(inputs), len(Column)))
        batch.settings[:, Column.INDEX] = [one.index for one in inputs]
        if rows := [row for row, own in enumerate(packed) if own.penalised]:
            if len(rows) > len(self.counts.table):
                self.counts = PenaltyCounts(len(rows), self.width, self._device)
            batch.settings[rows, Column.COUNTS] = self.counts.update([inputs[row] for row in rows])
            batch.settings[:, Column.IN_FLIGHT] = in_flight.rows
            batch.counts, batch.in_flight = self.counts.table, in_flight.sampled.tokens
        if biases := {row: own.bias for row, own in enumerate(packed) if own.bias}:
            tokens, values = zip(*biases.values(), strict=True)
            owners = np.repeat(np.array([*biases], np.int64), [*map(len, tokens)])
            batch.biases = Biases(owners, np.concatenate(tokens), np.concatenate(values))
        masks: list[Bits] = []
        if limited:
            batch.settings[limited, Column.PERMITTED], masks = self._permitted(
                inputs, packed, limited
            )
        if grammars:
            batch.settings[[*grammars], Column.GRAMMAR] = len(masks) + np.arange(len(grammars))
            masks += grammars.values()
        batch.masks = np.stack(masks) if masks else None
        return batch

    def _pack(self, inputs: Sequence[SamplingInput]) -> list[_Packed]:
        known, packed = self._packed, []
        for one in inputs:
            own = known.get(one.request_id)
            if own is None or own.params is not one.params or own.seed != one.seed:
                own = known[one.request_id] = _Packed(one, self.width)
            packed.append(own)
        if len(known) > 2 * max(len(inputs), self._sequences):  # most have ended
            self._packed = {one.request_id: own for one, own in zip(inputs, packed, strict=True)}
        return packed

    def _permitted(
        self, inputs: Sequence[SamplingInput], packed: Sequence[_Packed], rows: Sequence[int]
    ) -> tuple[list[int], list[Bits]]:
        """Each of those rows' number among the masks. Rows with the same limits share one."""
        limits: dict[tuple[bytes | None, tuple[int, ...]], int] = {}
        numbers = [
            limits.setdefault((packed[row].allowed, tuple(inputs[row].banned)), len(limits))
            for row in rows
        ]
        masks = []
        for allowed, banned in limits:
            rest = _all_but(banned, self.width)
            masks.append(rest & np.frombuffer(allowed, np.uint8) if allowed else rest)
        return numbers, masks


def _bits(tokens: Sequence[int], width: int) -> Bits:
    chosen = np.zeros(width, np.bool_)
    chosen[np.array(tokens, np.int64).clip(max=width - 1)] = True
    return np.packbits(chosen, bitorder="little")


@lru_cache(maxsize=64)
def _all_but(tokens: tuple[int, ...], width: int) -> Bits:
    return ~_bits(tokens, width)


@lru_cache(maxsize=64)
def _interned(mask: bytes) -> bytes:
    """One object for equal masks, which a step can then match without reading them."""
    return mask
