from collections import Counter

import pytest
import torch
import transformers

from mmcore import InvalidRequest, SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.sampler import Sampler
from mmcore_kernels import select_kernels

SAMPLER = Sampler(select_kernels(torch.device("cpu")))


def choose(
    logits, tokens=(0,), prompt_length=1, banned=(), seed=0, index=0, in_flight=None, **params
):
    draw = SamplingInput(0, SamplingParams(**params), seed, index, tokens, prompt_length, banned)
    return int(SAMPLER.choose(torch.as_tensor(logits).float()[None], [draw], [in_flight])[0])


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.8},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_transformers_says(params):
    logits = torch.full((700,), -8.0)
    logits[[3, 20, 255, 256, 300, 511, 640, 699]] = torch.tensor(
        [2, 1.5, 1, 0.6, 0.2, -0.2, -1, -2]
    )
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    scores = logits[None]
    for name in [name for name in warpers if name in params]:
        scores = warpers[name](params[name])(None, scores)
    expected, draws = scores[0].softmax(-1), 4000

    counts = Counter(choose(logits, seed=n % 50, index=n // 50, **params) for n in range(draws))

    assert all(expected[token] > 0 for token in counts)
    for token in (expected > 0.005).nonzero().flatten().tolist():
        share = float(expected[token])
        assert abs(counts[token] - draws * share) < 4 * (draws * share * (1 - share)) ** 0.5


def test_repetition_penalty_counts_the_prompt_as_in_transformers():
    penalise = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    for seed in range(40):
        generator = torch.Generator().manual_seed(seed)
        logits = torch.randn(8, generator=generator) - seed % 2 * 3
        tokens = torch.randint(8, (1, 6), generator=generator)

        token = choose(logits, tokens[0].tolist(), 3, temperature=0, repetition_penalty=1.7)

        assert token == penalise(tokens, logits[None].clone()).argmax()


def test_presence_and_frequency_penalties_count_only_the_output():
    logits, tokens = [1.0, 2.0, 0.0], [0, 0, 0, 1, 1]

    assert choose(logits, tokens, 3, temperature=0, presence_penalty=0.9) == 1
    assert choose(logits, tokens, 3, temperature=0, presence_penalty=1.1) == 0
    assert choose(logits, tokens, 3, temperature=0, frequency_penalty=0.4) == 1
    assert choose(logits, tokens, 3, temperature=0, frequency_penalty=0.6) == 0


def test_a_token_still_in_flight_is_penalised():
    assert choose([1.0, 2.0], temperature=0, presence_penalty=2, in_flight=torch.tensor(1)) == 0


def test_a_prompt_id_past_the_last_logit_is_tolerated():
    assert choose([1.0, 1.5], [2, 9], 2, temperature=0, repetition_penalty=2) == 1


def test_bias_allowed_ids_and_bans():
    logits = [3.0, 2.0, 1.0]

    assert choose(logits, temperature=0, logit_bias={2: 2.5}) == 2
    assert choose(logits, temperature=0, allowed_token_ids=[1, 2]) == 1
    assert choose(logits, allowed_token_ids=[1, 2], banned=[1], logit_bias={0: 100}) == 2


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 2e-5},
        {"temperature": 1e300},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"logit_bias": {1: -1e300}},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"top_k": 10**30},
        {"seed": -(10**30)},
    ],
    ids=str,
)
def test_extreme_values_still_give_an_allowed_token(extreme):
    assert choose([5.0, -3.0, 0.0], [0, 1, 2], allowed_token_ids=[1], **extreme) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 1.1),
        ("n", 0),
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("min_tokens", 17),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("logprobs", -1),
        ("stop", [""]),
        ("stop", 3),
        ("stop_token_ids", [-1]),
        ("allowed_token_ids", []),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {1: float("inf")}),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequest, match=name) as refusal:
        SamplingParams(**{name: value})

    assert refusal.value.param == name
