"""Both GPU samplers against a reference that sorts, on a GPU or else in Triton's interpreter."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from mmcore import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.in_flight import InFlight
from mmcore.worker.sampler import Sampler
from mmcore.worker.sampling_batch import BatchBuilder
from mmcore_kernels.reference import ReferenceKernels
from support.gpu_device import device_and_dtypes, triton_kernels
from support.sampling_cases import (
    as_tensors,
    expected_token,
    kept_weights,
    noise_of,
    random_batch,
)

DEVICE, _ = device_and_dtypes()
ON_GPU = DEVICE.type == "cuda"
# The interpreter is NumPy, which warns where a GPU does not.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["triton", "torch"])
def sampler(request):
    if request.param == "triton":
        return Sampler(triton_kernels())
    return Sampler(ReferenceKernels(DEVICE), rows_at_once=64 if ON_GPU else 5)


def drawing(seed=0, index=0, *, seeded=False, **params):
    return SamplingInput(seed, SamplingParams(**params), seed, index, [0], 1, seeded=seeded)


def choose(sampler, logits, inputs):
    tokens, top = sampler.choose(logits.to(DEVICE), inputs, [None] * len(inputs))
    return tokens.tolist(), top.cpu()


@pytest.mark.parametrize(
    ("rows", "vocabulary"),
    [(1, 7), (200, 256), (200, 4500), (64, 32064), (16, 131072), (8, 262208)]
    if ON_GPU
    else [(3, 7), (16, 700), (4, 4500)],
)
def test_any_mix_of_settings_gives_the_reference_tokens(sampler, rows, vocabulary):
    pick = random.Random(vocabulary)
    logits, inputs, in_flight = random_batch(pick, rows, vocabulary)
    grammars = {row: [*pick.sample(range(vocabulary), 5), 4] for row in range(1, rows, 4)}
    masks = {
        row: np.packbits(np.isin(np.arange(vocabulary), allowed), bitorder="little")
        for row, allowed in grammars.items()
    }
    # Under tensor parallelism the rows have padding between them.
    given = torch.cat([logits, torch.full((rows, 16), torch.nan)], 1).to(DEVICE)[:, :vocabulary]

    pending = InFlight.of(as_tensors(in_flight, DEVICE))
    tokens, top = sampler._choose_batch(given, inputs, pending, masks)

    assert tokens.tolist() == [
        expected_token(logits[row], inputs[row], in_flight[row], grammars.get(row))
        for row in range(rows)
    ]
    assert torch.equal(top.cpu(), logits.amax(dim=1)) and torch.equal(given.cpu(), logits)


@pytest.mark.parametrize("vocabulary", [9000, 262144] if ON_GPU else [9000])
@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ("flat", {"top_p": 0.9}),
        ("flat", {"top_k": 700}),
        ("peaked", {"top_p": 0.95, "temperature": 0.7}),
        ("peaked", {"top_k": 20, "top_p": 0.9, "temperature": 3}),
        ("peaked", {"min_p": 0.001, "top_p": 0.99}),
        ("ties", {"top_k": 3, "top_p": 0.6}),
        ("ties", {"top_p": 0.3}),
        ("few", {"top_k": 30, "top_p": 0.9}),
    ],
    ids=str,
)
def test_the_threshold_keeps_what_a_sort_would(monkeypatch, vocabulary, shape, params):
    """A draw seldom shows a threshold that is a little off, so this reads the groups' weights."""
    sampler, seen = Sampler(triton_kernels()), []
    from mmcore_kernels.cuda import sampling

    class Spy:
        def __getitem__(self, grid):
            return lambda *arguments, **options: seen.append(arguments[2].cpu())  # the summaries

    monkeypatch.setattr(sampling, "_choose", Spy())
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(1))
    few = torch.where(logits >= logits.topk(6).values[-1], logits, -torch.inf)
    logits = {"flat": logits, "peaked": 3 * logits, "ties": logits.round(), "few": few}[shape]
    one = drawing(**params)

    choose(sampler, logits[None], [one])

    kept = kept_weights(logits.numpy(), one.params)
    expected = np.pad(kept, (0, -vocabulary % 256)).reshape(-1, 256).sum(axis=1)
    found = seen[0][0, 2 * len(expected) : -2].numpy()
    # Among 200,000 weights, the rounding of their sum may move the edge by one.
    allowed = 1 if (kept > 0).sum() > 10_000 and shape == "flat" else 0
    assert (~np.isclose(found, expected, rtol=1e-5, atol=0)).sum() <= allowed


@pytest.mark.parametrize("count", [257, 768, 1281])
def test_seeded_noise_is_that_of_numpy(count):
    triton_kernels()
    from mmcore_kernels.cuda.sampling_noise import numpy_noise

    pick = random.Random(count)
    seeds = [0, 2**32, -1, 2**32 - 1, *(pick.getrandbits(63) for _ in range(500 if ON_GPU else 2))]
    inputs = [drawing(seed, pick.choice([0, 1, 70_000]), seeded=True) for seed in seeds]
    batch = BatchBuilder(8, DEVICE).build(inputs, InFlight.of([None] * len(inputs)), {})

    noise = numpy_noise(torch.from_numpy(batch.settings).to(DEVICE), count).cpu().numpy()

    expected = np.stack([noise_of(one, count) for one in inputs])
    in_tail = expected > 7.69  # where a logarithm is taken
    assert np.array_equal(noise[~in_tail], expected[~in_tail])
    np.testing.assert_allclose(noise[in_tail], expected[in_tail], rtol=3e-7)


def test_a_row_that_is_not_finite_says_so_and_harms_no_other(sampler):
    logits = torch.randn(9, 300, generator=torch.Generator().manual_seed(0))
    logits[0:2, 280], logits[2:4], logits[4:6, 9] = torch.nan, -torch.inf, torch.inf
    logits[6], logits[7] = torch.nan, -torch.inf
    kinds = {"top_p": 0.9, "top_k": 4}, {"temperature": 0, "presence_penalty": 1}
    inputs = [drawing(row, **kinds[row % 2]) for row in range(7)] + [drawing(7), drawing(8)]

    tokens, top = choose(sampler, logits, inputs)

    assert top.isfinite().tolist() == [False] * 8 + [True]
    assert all(0 <= token < 300 for token in tokens)  # the next step embeds them
    assert tokens[8] == expected_token(logits[8], inputs[8])


def test_greedy_takes_the_first_of_a_tie_and_a_tiny_temperature_any(sampler):
    logits = torch.zeros(13, 2600)
    logits[:, [300, 301, 2500]], logits[:, 5] = 30, 29.999
    inputs = [drawing(temperature=0), *(drawing(seed, temperature=1e-5) for seed in range(1, 13))]

    tokens, _ = choose(sampler, logits, inputs)

    assert tokens[0] == 300 and set(tokens[1:]) == {300, 301, 2500}


@pytest.mark.parametrize("params", [{}, {"temperature": 1.5, "top_k": 5, "top_p": 0.9}], ids=str)
def test_tokens_are_drawn_in_proportion_to_their_weights(sampler, params):
    if sampler._card and params and not ON_GPU:
        params = {"min_p": 0.2}  # the interpreter would take minutes over so many searches
    draws = 20_000 if ON_GPU else 40 if sampler._card else 4000
    logits = torch.full((700,), -torch.inf)
    logits[[3, 20, 255, 256, 300, 699]] = torch.tensor([2, 1.5, 1, 0.6, -0.2, -1])
    one = drawing(**params)
    inputs = [replace(one, seed=n % 50, index=n // 50) for n in range(draws)]

    tokens, _ = choose(sampler, logits.repeat(draws, 1), inputs)

    weights, counts = kept_weights(logits.numpy(), one.params), np.bincount(tokens, minlength=700)
    expected, possible = draws * weights / weights.sum(), weights > 0
    assert not counts[~possible].any()
    # Chi-squared with up to five degrees of freedom passes this once in 10,000 times.
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 25.7


def test_penalties_count_an_answer_as_it_grows(sampler):
    """With equal logits and a penalty, greedy goes through the tokens that it has not used."""
    params = SamplingParams(temperature=0, repetition_penalty=2)
    tokens, logits, last = [1, 400, 3], torch.ones(1, 300, device=DEVICE), None

    for index in range(5):
        chosen, _ = sampler.choose(logits, [SamplingInput(0, params, 0, index, tokens, 3)], [last])
        tokens += [] if last is None else [int(last)]
        last = chosen[0]

    assert tokens[3:] == [0, 2, 4, 5]


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_start_up_keeps_triton_only_if_it_chooses_as_a_cpu(fault, monkeypatch, caplog):
    sampler = Sampler(triton_kernels())
    from mmcore_kernels.cuda import sampling

    faults = {"wrong": lambda _, x, batch: (x.argmin(dim=1), None), "raises": None}
    monkeypatch.setattr(sampling, "sample", faults.get(fault, sampling.sample))
    logits, one = torch.arange(300.0), drawing(temperature=50, top_k=100)

    sampler.prepare(1, 300)

    assert ("does without Triton" in caplog.text) == bool(fault)
    assert choose(sampler, logits[None], [one])[0] == [expected_token(logits, one)]
