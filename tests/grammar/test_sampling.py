"""A constraint beside other sampling settings, and across steps that are abandoned."""

import pytest
import torch

from mmcore import InvalidRequest, SamplingParams, StructuredOutputsParams
from mmcore.grammar import masks
from mmcore.step import SamplingInput
from mmcore.worker.sampler import Sampler
from support.chats import greedy
from support.serving import serving
from support.structures import LABEL, assert_valid

PREFIXES = {"choice": ["a", "a1", "a12"]}


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "a"),
        ({"min_tokens": 2}, "a1"),
        ({"min_tokens": 9}, "a12"),
        ({"ignore_eos": True}, "a12"),
    ],
)
def test_the_end_is_put_off_only_while_the_grammar_can_go_on(llama, settings, text):
    answer = llama.recite(llama.params(PREFIXES, temperature=0, **settings), "a")[-1]

    assert (answer.text, answer.finish_reason) == (text, "stop")


def test_no_bias_gets_a_token_past_the_grammar(llama):
    bias = dict.fromkeys(range(llama.width), -1e300) | dict.fromkeys(range(512, 600), 1e300)
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}

    answer = llama.ramble(llama.params({"json": LABEL}, logit_bias=bias, top_k=3, **shown), seed=0)

    assert_valid(answer.text, LABEL)


def test_any_stop_token_may_end_the_answer_and_none_may_cut_it(llama):
    extra = llama.family.tokenizer.token_id("<|end_header_id|>")
    for stop in [*llama.family.stop_token_ids, extra]:
        settings = {"stop_token_ids": [extra], "stop": "<|eot_id|>", "logit_bias": {stop: 100}}

        answer = llama.ramble(llama.params({"choice": ["x <|eot_id|> y"]}, **settings), seed=0)

        assert (answer.text, answer.token_ids[-1]) == ("x <|eot_id|> y", stop)


@pytest.mark.parametrize(
    "settings", [{"stop": ["}"]}, {"stop_token_ids": [40]}, {"allowed_token_ids": [40, 41]}]
)
def test_settings_that_could_break_the_promise_are_refused(llama, settings):
    with pytest.raises(InvalidRequest) as refusal:
        llama.params({"json": LABEL}, **settings)

    assert [refusal.value.param] == [*settings]


def test_a_token_in_flight_counts_until_its_step_is_rolled_back(llama):
    params = llama.params({"regex": "a1|b2"}, temperature=0)
    a, b, one, two = (llama.family.tokenizer.token_id(text) for text in "ab12")
    tokens, request_id = [5], next(llama.request_ids)

    def chosen(in_flight=None):
        draw, logits = (
            SamplingInput(request_id, params, 0, 1, tokens, 1),
            torch.zeros(1, llama.width),
        )
        return llama.sampler.choose(logits, [draw], [in_flight])[0].item()

    assert chosen(torch.tensor(a)) == one
    assert chosen(torch.tensor(b)) == two
    tokens.append(a)
    assert chosen() == one


def test_a_matcher_follows_its_request_even_if_each_step_has_a_copy_of_its_tokens(llama):
    params, request_id = llama.params({"regex": "a+"}, temperature=0), next(llama.request_ids)
    sampler, a = Sampler(llama.kernels, llama.family), llama.family.tokenizer.token_id("a")
    steps = [SamplingInput(request_id, params, 0, n, [5, *[a] * n], 1) for n in range(5)]

    for step in steps:
        sampler.choose(torch.zeros(1, llama.width), [step], [None])

    assert [state.consumed for state in sampler._masks._states.values()] == [[a] * 4]


def test_the_batched_sampler_chooses_the_same_tokens(llama):
    kinds = [
        llama.params({"regex": "[a-z]+"}, temperature=0),
        SamplingParams(temperature=0),
        llama.params({"regex": "[a-f][0-9]"}, top_p=0.9, presence_penalty=1),
        SamplingParams(),
        llama.params({"regex": "[a-c]x?"}, temperature=0, logit_bias={513: 2}),
    ]
    draws = [
        SamplingInput(next(llama.request_ids), params, seed, 1, [5], 1)
        for seed, params in enumerate(kinds * 30)
    ]
    pending = [torch.tensor(llama.family.tokenizer.token_id("b"))] * len(draws)
    logits = torch.randn(len(draws), llama.width, generator=torch.Generator().manual_seed(0))
    given = logits.clone()

    tokens, _ = Sampler(llama.kernels, llama.family, rows_at_once=64).choose(given, draws, pending)

    assert tokens.tolist() == llama.sampler.choose(logits, draws, pending)[0].tolist()
    assert torch.equal(given, logits)


def structured(**structure):
    wanted = StructuredOutputsParams(**structure)
    return SamplingParams(seed=0, max_tokens=200, structured_outputs=wanted)


@pytest.mark.parametrize("fault", ["dead end", "slow"])
def test_a_grammar_that_cannot_go_on_fails_its_request_alone(llm, fault, monkeypatch):
    stuck = structured(grammar='start: /[a-z]/ </s> "never"')
    if fault == "slow":
        stuck = structured(regex="[a-z]{50}")
        monkeypatch.setattr(masks, "_SECONDS", 0)
        monkeypatch.setattr(masks, "_SECONDS_PER_TOKEN", 0)
    [alone] = llm.generate("the", greedy())

    failed, other = llm.generate(["the", "the"], [stuck, greedy()])

    assert failed.outputs[0].finish_reason == "error" and "Simplify it" in failed.error
    assert other.outputs[0].token_ids == alone.outputs[0].token_ids


def test_overlapped_steps_give_the_same_answer(llm, monkeypatch):
    [plain] = llm.generate("the", structured(json=LABEL))
    monkeypatch.setattr(llm.llm_engine._steps.core, "_overlap", True)

    [overlapped] = llm.generate("the", structured(json=LABEL))

    assert overlapped.outputs[0].token_ids == plain.outputs[0].token_ids
    assert_valid(overlapped.outputs[0].text, LABEL)


@pytest.mark.slow
def test_two_ranks_stay_in_step_through_a_grammar_that_fails(llm, vision_model):
    [alone] = llm.generate("the", structured(json=LABEL))
    wanted = [{"grammar": 'start: /[a-z]/ </s> "never"'}, {"json": LABEL}]

    with serving(vision_model, "--dtype", "float32", "-tp", "2") as server:
        failed, good = (
            server.post(
                "/v1/completions", prompt="the", seed=0, max_tokens=200, structured_outputs=w
            )
            for w in wanted
        )

        assert failed.status_code == 500 and "Simplify it" in failed.text
        assert good.json()["choices"][0]["text"] == alone.outputs[0].text
        assert server.http.get("/version").json()["restarts"] == 0
