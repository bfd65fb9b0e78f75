"""What a CPU's start-up leaves out: repeated layers in the profile, and needless graph sizes."""

from dataclasses import replace

import pytest
import torch

from mmcore import LLM
from mmcore.worker import step_size
from mmcore.worker.profile import Profile, rehearse
from mmcore_kernels import select_kernels
from mmcore_kernels.cpu.recording import Recording
from support.chats import greedy, user

CPU = torch.device("cpu")


def test_a_rehearsal_computes_each_shape_once_and_leaves_later_products_alone():
    kernels, x, results = select_kernels(CPU), torch.ones(3, 4), []
    doubling, tripling = (kernels.pack(factor * torch.eye(4)) for factor in (2, 3))

    def measure():
        for rows, matrix in ((x, doubling), (x, tripling), (x[:2], tripling)):
            results.append(float(kernels.linear(rows, matrix).max()))
        return Profile(0, 0)

    rehearse(kernels, measure)
    measure()

    assert results == [2, 0, 3, 2, 3, 3]


@pytest.mark.parametrize("finite", [True, False])
def test_values_that_are_not_finite_in_a_rehearsal_are_checked_by_a_true_run(finite):
    first = Profile(activation_bytes=900, block_bytes=1, finite=False)
    runs = iter([first, Profile(activation_bytes=0, block_bytes=1, finite=finite)])

    assert rehearse(select_kernels(CPU), lambda: next(runs)) == replace(first, finite=finite)


def test_a_rehearsal_takes_the_same_activations_as_a_true_run(vision_model, monkeypatch):
    def in_full(_, measure):
        return measure()

    def blocks():
        pool = LLM(vision_model, enforce_eager=True).llm_engine._steps.core._runner._kernels._pool
        return {size: len(free) for size, free in pool._free_lists.items()}

    rehearsed = blocks()
    monkeypatch.setattr(step_size, "rehearse", in_full)

    assert rehearsed == blocks() != {}


@pytest.mark.parametrize(
    ("step", "skips"),
    [
        (lambda kernels, x, matrix: kernels.linear(x, matrix), True),
        (lambda kernels, x, matrix: kernels.linear(x, matrix)[:, :2].cos(), True),
        (lambda kernels, x, matrix: kernels.linear(x, matrix).repeat(1, 100), False),
        (lambda kernels, x, matrix: kernels.linear(x[:5], matrix), False),
    ],
    ids=["kernels", "a little torch", "much torch", "other rows"],
)
def test_a_recording_knows_whether_padding_costs_it_anything(step, skips):
    kernels = select_kernels(CPU)
    parts = kernels, torch.ones(16, 32), kernels.pack(torch.eye(32))

    assert kernels.capture(lambda: step(*parts), 16).skips_padding is skips


def test_one_such_graph_serves_every_batch_size(text_model, monkeypatch):
    chats = [[user("the quick brown fox " * count)] for count in (1, 2, 3)]

    def sizes_and_answers():
        llm = LLM(text_model, max_num_seqs=16)
        graphs = llm.llm_engine._steps.core._runner._graphs
        results = [*llm.chat(chats, greedy(logprobs=1)), *llm.chat(chats[0], greedy(logprobs=1))]
        return [graphs.size_for(rows) for rows in (1, 3, 16)], [one.outputs for one in results]

    one_size, answers = sizes_and_answers()
    monkeypatch.setattr(Recording, "skips_padding", False)

    assert one_size == [16, 16, 16]
    assert sizes_and_answers() == ([1, 4, 16], answers)
