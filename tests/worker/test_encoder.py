"""How pixels reach the encoder."""

import math
import pickle

import numpy as np
import pytest
import torch

from mmcore.shared_memory import share
from mmcore.step import EncoderJob, Piece
from mmcore.worker.encoder import LocalEncoderRunner
from mmcore.worker.encoder_parallel import ParallelEncoderRunner

CPU, SIDE = torch.device("cpu"), 256


def doubling_in_place(pixels):
    yield
    return [one.mul_(2)[:1, :1] for one in pixels]


def pieces_of(values, prepare):
    arrays = prepare([np.full((SIDE, SIDE), value, np.uint8) for value in values])
    return [Piece(b"%d" % v, pixels, v, 1) for v, pixels in zip(values, arrays, strict=True)]


@pytest.mark.parametrize(
    "prepare",
    [list, share, lambda arrays: pickle.loads(pickle.dumps(share(arrays)))],
    ids=["array", "mapped", "inline"],
)
def test_an_encoder_that_writes_to_its_input_spoils_no_later_job(prepare):
    store, pieces = (
        LocalEncoderRunner(doubling_in_place, CPU, lambda: None),
        pieces_of([3], prepare),
    )

    for number in range(2):
        assert store.advance(EncoderJob(number, pieces), math.inf)
        assert store.encoded.pop(b"3").item() == 6


class Sent(Exception):
    pass


class LeaderOfFour:
    """Records what rank 0 sends before it first waits for the others."""

    rank, size = 0, 4

    def __init__(self):
        self.sent = {}

    def send(self, message, rank):
        self.sent[rank] = pickle.dumps(message)

    def all_gather_object(self, _):
        raise Sent


@pytest.mark.parametrize("prepare", [list, share])
def test_a_follower_is_sent_only_the_pixels_that_it_encodes(prepare):
    group, local = LeaderOfFour(), LocalEncoderRunner(doubling_in_place, CPU, lambda: None)
    job = EncoderJob(0, pieces_of([5, 9, 7], prepare))

    with pytest.raises(Sent):
        ParallelEncoderRunner(local, group, 9, CPU).advance(job, math.inf)

    values = {r: [p.pixels.max() for p in pickle.loads(sent)] for r, sent in group.sent.items()}
    assert values == {1: [7], 2: [5]}
    assert max(map(len, group.sent.values())) < 2 * SIDE**2
    assert [*local.encoded] == [b"9"]
