"""Each source through a whole engine, and when the model's copy is left out."""

import pytest

from mmcore import LLM, SamplingParams, StructuredOutputsParams
from mmcore.worker.device import Device
from mmcore.worker.drafting import setup
from speculation.comparing import PLAIN, answers, forcing, scheduler_of
from support.chats import greedy, user

CHAT = [[user("the quick brown fox")]]
SCHEMA = {
    "type": "object",
    "properties": {
        "the quick brown fox": {"type": "boolean"},
        "jumps over the lazy dog": {"enum": ["once upon a time", "and never again"]},
    },
    "required": ["the quick brown fox", "jumps over the lazy dog"],
    "additionalProperties": False,
}


def engine(folder, **settings):
    return LLM(folder, dtype="float32", max_num_seqs=4, **settings)


def sources(llm):
    return llm._frontend.worker_info.draft_sources


@pytest.fixture(scope="module")
def plain(vision_model):
    return engine(vision_model, **PLAIN)


@pytest.mark.parametrize("method", [["grammar"], ["self"], ["ngram"], "self"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_under_a_schema(vision_model, plain, method, temperature):
    params = SamplingParams(
        temperature=temperature,
        seed=1,
        max_tokens=120,
        logprobs=1,
        structured_outputs=StructuredOutputsParams(json=SCHEMA),
    )
    llm = engine(vision_model, **forcing(method))

    assert answers(llm, CHAT, params) == answers(plain, CHAT, params)
    counts = scheduler_of(llm).drafts
    assert counts.draft_tokens > 0
    assert counts.accepted_tokens > 0 or method == ["ngram"]


def test_a_grammar_forces_nothing_without_a_schema(vision_model):
    llm = engine(vision_model, **forcing(["grammar"]))

    answers(llm, CHAT, greedy(20))

    assert scheduler_of(llm).drafts.draft_tokens == 0


def test_a_tiny_model_gets_no_copy_by_default(vision_model, monkeypatch):
    assert sources(engine(vision_model)) == ("grammar", "ngram")

    monkeypatch.setattr(setup, "_LEAST_STEP_BYTES", 0)

    assert "self" in sources(engine(vision_model))
    assert "self" not in sources(engine(vision_model, quantization="int4"))


@pytest.mark.parametrize("cache", [{}, {"num_gpu_blocks_override": 64}])
def test_the_copy_is_left_out_when_memory_is_short(vision_model, plain, monkeypatch, cache):
    make_room = setup._make_room

    def with_none_left(*arguments):
        monkeypatch.setattr(Device, "usable_memory", lambda device, share: 0)
        return make_room(*arguments)

    monkeypatch.setattr(setup, "_make_room", with_none_left)

    llm = engine(vision_model, **forcing(), **cache)

    assert sources(llm) == ("grammar", "ngram")
    assert answers(llm, CHAT, greedy(20)) == answers(plain, CHAT, greedy(20))
