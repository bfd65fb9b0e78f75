"""What a GPU needs to choose a token for each row of a batch, as plain tables."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmcore_kernels.capture_safety import upload

GROUP = 256  # tokens. A draw picks a group, and then a token inside it.
LARGEST = 1e30  # keeps extreme penalties and biases finite, even at the lowest temperature
LEAST_NOISE = 1e-30
NONE = -1  # in a column that names a row of another table
PER_USE = 2  # what each use in the output adds to a count; the lowest bit is for the prompt

# SplitMix64: the step between counters, and the multipliers of its hash.
HASH_STEP, HASH_FIRST, HASH_SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Column(IntEnum):
    """Of a row's settings. The first six hold the bits of a float32."""

    TEMPERATURE = 0  # 0 is greedy
    MIN_P = 1
    TOP_P = 2
    REPETITION = 3
    FREQUENCY = 4
    PRESENCE = 5
    SEED_LOW = 6
    SEED_HIGH = 7
    SEEDED = 8  # whether its noise must be NumPy's, as on a CPU
    TOP_K = 9  # 0 keeps all
    BIASED = 10
    INDEX = 11  # of the token in its answer
    COUNTS = 12  # its row of `counts`
    IN_FLIGHT = 13  # its place in `in_flight`, if that token is yet to be counted
    PERMITTED = 14  # the mask outside which no token is possible
    GRAMMAR = 15  # another, inside which every token is possible, even one that is not permitted


@dataclass
class Biases:
    rows: NDArray[np.int64]
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]

    def add_to(self, table: Tensor) -> None:
        cells = upload(self.rows * table.shape[1] + self.tokens, table.device)
        table.view(-1).index_add_(0, cells, upload(self.values, table.device))


@dataclass
class SamplingBatch:
    settings: NDArray[np.int32]  # [rows, Column]
    biases: Biases | None = None
    masks: NDArray[np.uint8] | None = None  # a bit for each token, lowest first
    counts: Tensor | None = None  # int32, [slots, vocabulary]
    in_flight: Tensor | None = None  # int64 tokens


def group_count(vocabulary: int) -> int:
    return -(-vocabulary // GROUP)


def are_drawn(settings: NDArray[np.int32]) -> NDArray[np.bool_]:
    return np.not_equal(settings[:, Column.TEMPERATURE], 0)


def are_filtered(settings: NDArray[np.int32]) -> NDArray[np.bool_]:
    """By top-k or top-p."""
    return (settings[:, Column.TOP_K] > 0) | (settings.view(np.float32)[:, Column.TOP_P] < 1)


def seeded_noise(seed: int, index: int, count: int) -> NDArray[np.float32]:
    """The exponential numbers that a seed gives one token, on every device."""
    random = np.random.default_rng([seed % 2**64, index])
    return random.standard_exponential(count, np.float32).clip(min=LEAST_NOISE)


def unpacked(bits: Tensor, width: int) -> Tensor:
    """Rows of packed bits as rows of zeros and ones."""
    shifts = upload(np.arange(8, dtype=np.uint8), bits.device)
    return (bits[:, :, None] >> shifts).bitwise_and_(1).flatten(1)[:, :width]
