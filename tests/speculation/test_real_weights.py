"""Drafts change no token and no logprob, on SmolVLM-256M."""

import json

import pytest
import transformers

from mmcore import LLM, SamplingParams, StructuredOutputsParams
from speculation.comparing import (
    PLAIN,
    answers,
    answers_from_drafts,
    forcing,
    scheduler_of,
    served_counts,
)
from support.adapters import write_adapter
from support.chats import image_part, photo, user
from support.faults import Stream, children, restarts
from support.serving import serving, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("same_bits_in_any_batch")]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL = {"max_num_seqs": 16, "max_model_len": 512, "max_image_tokens": 100}
SMALL_FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]
FORCING = json.dumps(forcing()["speculative_config"])
SCHEMA = {
    "type": "object",
    "properties": {
        "main_subject": {"type": "string", "maxLength": 30},
        "is_outdoors": {"type": "boolean"},
        "dominant_colours": {"type": "array", "items": {"enum": ["red", "white"]}, "maxItems": 3},
    },
    "required": ["main_subject", "is_outdoors", "dominant_colours"],
}
CASES = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "seed": 1},
    "penalties": {
        "temperature": 0,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.4,
    },
    "min_tokens": {"temperature": 0, "min_tokens": 13, "logit_bias": {49279: 25}},  # its end
    "stop strings": {"temperature": 0, "stop": ["s a", ". T"]},
    "a stop token": {"temperature": 0, "stop_token_ids": [30]},  # a full stop
    "a schema": {"temperature": 0, "structured_outputs": StructuredOutputsParams(json=SCHEMA)},
    "a seeded schema": {"seed": 2, "structured_outputs": StructuredOutputsParams(json=SCHEMA)},
    "three choices": {"temperature": 0.7, "seed": 3, "n": 3},
}


def params(case, tokens=32):
    return SamplingParams(max_tokens=tokens, logprobs=3, **CASES[case])


@pytest.fixture(scope="module")
def chat():
    return [user(image_part(photo("coffee.png"), detail="low"), "Describe this image in detail.")]


@pytest.fixture(scope="module")
def plain():
    return LLM(MODEL, **SMALL, **PLAIN)


@pytest.fixture(scope="module")
def expected(plain, chat):
    results = answers(plain, [chat] * len(CASES), [*map(params, CASES)])
    return dict(zip(CASES, results, strict=True))


@pytest.fixture(scope="module", params=[forcing(), {}], ids=["forced", "default"])
def drafting(request):
    return LLM(MODEL, **SMALL, **request.param)


def test_the_cases_end_as_they_are_meant_to(expected):
    ends = {case: (len(own[0][0]), own[0][2], own[0][3]) for case, own in expected.items()}

    assert ends["stop strings"][2] in CASES["stop strings"]["stop"]
    assert ends["a stop token"][1:] == ("stop", 30)
    assert 13 < ends["min_tokens"][0] < 32


@pytest.mark.parametrize("case", CASES)
def test_alone(drafting, expected, chat, case):
    assert answers(drafting, chat, params(case)) == [expected[case]]


def test_in_one_batch(drafting, expected, chat):
    ours = answers(drafting, [chat] * len(CASES), [*map(params, CASES)])

    assert ours == [*expected.values()]


def test_a_follow_up_reuses_an_answer_that_was_drafted(drafting, plain, chat):
    [[(_, text, *_)]] = answers_from_drafts(drafting, chat, params("greedy", 70))
    later = [*chat, {"role": "assistant", "content": text.strip()}, user("What else?")]

    [ours], [theirs] = (llm.chat(later, params("seeded")) for llm in (drafting, plain))

    assert ours.outputs == theirs.outputs
    assert (
        ours.num_cached_tokens > len(plain.chat(chat, params("greedy", 1))[0].prompt_token_ids) + 32
    )


def test_across_preemption(plain, chat):
    tight = LLM(MODEL, **SMALL | {"max_model_len": 192}, **forcing(), num_gpu_blocks_override=9)
    batch = [params(case, 80) for case in ("greedy", "seeded", "penalties", "a schema")]

    ours = answers_from_drafts(tight, [chat] * 4, batch)

    assert ours == answers(plain, [chat] * 4, batch) and scheduler_of(tight).preemptions


def test_with_an_adapter(chat, expected, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    adapter = write_adapter(model, tmp_path, 1, r".*text_model.*\.[12]\d\..*_proj", lora_alpha=1)
    batch = [chat] * 3, [*map(params, ("greedy", "seeded", "greedy"))]
    options = {"lora_request": [adapter.request, adapter.request, None]}

    theirs = answers(LLM(MODEL, **SMALL, enable_lora=True, **PLAIN), *batch, **options)
    ours = answers_from_drafts(
        LLM(MODEL, **SMALL, enable_lora=True, **forcing()), *batch, **options
    )

    assert ours == theirs and ours[0] != ours[2]


def test_across_a_restart_of_the_engine(plain, chat):
    settings = [{**CASES[case], "max_tokens": 120} for case in ("greedy", "seeded", "penalties")]
    with serving(MODEL, *SMALL_FLAGS, "-sc", FORCING) as server:
        [engine] = children(server, "engine_main")
        streams = [Stream(server, chat, own) for own in settings]
        wait_until(lambda: all(len(stream.tokens) > 10 for stream in streams), 120)
        engine.kill()
        assert all(len(stream.tokens) < 120 for stream in streams)
        before = served_counts(server)
        for stream in streams:
            stream.join()

        assert restarts(server) == 1 and served_counts(server)[0] > before[0] > 0
    theirs = answers(plain, [chat] * 3, [SamplingParams(ignore_eos=True, **s) for s in settings])
    assert [(s.tokens, s.text) for s in streams] == [own[0][:2] for own in theirs]


def test_on_several_ranks(chat):
    """Its nine heads can be spread over three."""
    replies, body = [], {"max_tokens": 24, "logprobs": True, "top_logprobs": 2}
    for config in ("none", FORCING):
        with serving(MODEL, *SMALL_FLAGS, "-tp", "3", "-sc", config) as server:
            each = (server.chat(chat, **body, **CASES[case]) for case in ("greedy", "seeded"))
            replies.append([reply.json()["choices"] for reply in each])
            accepted, drafted = served_counts(server)

    assert replies[0] == replies[1] and 0 < accepted < drafted
