"""The sampler of a GPU without Triton, here on a CPU, and what both GPU samplers share."""

import random
from types import SimpleNamespace

import pytest
import torch

from mmcore import SamplingParams
from mmcore.step import Chunk, Phase, SamplingInput, StepPlan
from mmcore.worker import step_sampling
from mmcore.worker.in_flight import InFlight, SampledTokens
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.sampler import Sampler
from mmcore.worker.sampling_batch import BatchBuilder
from mmcore_kernels import select_kernels
from support.sampling_cases import as_tensors, expected_token, random_batch, splitmix64

KERNELS = select_kernels(torch.device("cpu"))


@pytest.mark.parametrize("vocabulary", [7, 256, 700])
@pytest.mark.parametrize("rows", [1, 3, 200])
def test_a_seed_gives_the_same_token_in_a_batch_and_alone(vocabulary, rows):
    pick, batched = random.Random(rows), Sampler(KERNELS, rows_at_once=64)
    for _ in range(200 // rows):
        logits, inputs, in_flight = random_batch(pick, rows, vocabulary, seeded=[True])
        given, pending = logits.clone(), as_tensors(in_flight)

        tokens, top = batched.choose(given, inputs, pending)

        assert tokens.tolist() == [*map(expected_token, logits, inputs, in_flight)]
        assert tokens.tolist() == Sampler(KERNELS).choose(logits, inputs, pending)[0].tolist()
        assert torch.equal(top, logits.amax(dim=1)) and torch.equal(given, logits)


def test_the_reference_hash_is_splitmix64():
    assert splitmix64(0) == 0xE220A8397B1DCDAF


def test_rows_with_the_same_limits_share_one_mask():
    params = [SamplingParams(allowed_token_ids=[1, 2, 8] if n % 2 else None) for n in range(50)]
    inputs = [SamplingInput(n, own, n, 0, [0], 1, banned=(2, 9)) for n, own in enumerate(params)]

    batch = BatchBuilder(16, KERNELS.device).build(inputs, InFlight.of([None] * 50), {})

    assert batch.masks.tolist() == [[0b11111011, 0b11111101], [0b10, 0b1]]


def test_only_a_gpu_keeps_counts_and_it_says_how_large_they_are():
    assert Sampler(KERNELS).prepare(8, 100) == 0
    assert Sampler(KERNELS, rows_at_once=64).prepare(8, 100) == 8 * 100 * 4


def test_tokens_in_flight_are_read_from_their_own_steps_copy():
    """Reading the device's tensor would wait for the step that has just been queued."""
    copy = torch.zeros(2, dtype=torch.int64)
    arrival = SimpleNamespace(synchronize=lambda: copy.copy_(torch.tensor([7, 8])))

    assert SampledTokens(torch.empty(2, device="meta"), {}, (copy, arrival)).read() == [7, 8]


def test_rows_that_share_their_logprobs_launches_get_what_each_asked_for(monkeypatch):
    together, wanted = step_sampling._scored_together, [3, None, 0, 25, 1]
    monkeypatch.setattr(
        step_sampling, "_scored_together", lambda rows, on_cpu: together(rows, on_cpu=False)
    )
    chunks = [Chunk(n, Phase.DECODE, 0, [0], ()) for n in range(5)]
    for chunk, number in zip(chunks, wanted, strict=True):
        params = SamplingParams(temperature=0, logprobs=number)
        chunk.sampling = SamplingInput(chunk.run_id, params, 0, 0, [0], 1)
    step, logits = LaunchedStep(StepPlan(chunks), 30), -torch.arange(30.0).repeat(5, 1)

    step_sampling.sample(step, Sampler(KERNELS), logits, SampledTokens())

    assert len(step.logprobs) == 2
    for result, number in zip(step.result().chunks, wanted, strict=True):
        ranked = [[(token, rank) for token, _, rank in own] for own in result.logprobs]
        assert ranked == (
            [] if number is None else [[(0, 1), *((n, n + 1) for n in range(number))]]
        )
