"""LangChain, LiteLLM and Pydantic AI, as their users call them, against real weights."""

import json
from functools import cache
from pathlib import Path

import pytest

from support.chats import photo
from support.environments import environment, run
from support.serving import serving

PROTOCOLS = {
    "langchain": ("chat", "responses"),
    "litellm": ("chat", "hosted_vllm", "messages"),
    "pydantic_ai": ("chat", "responses", "messages"),
}
OVERFLOW_ERRORS = {
    "langchain": "ContextOverflowError",
    "litellm": "ContextWindowExceededError",
    "pydantic_ai": "ModelContextWindowExceededError",
}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        ("library", "protocol"), [(name, one) for name, own in PROTOCOLS.items() for one in own]
    ),
]


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    packages = "langchain-openai", "litellm", "pydantic-ai-slim[openai,anthropic]"
    python, cat = environment("clients", *packages), tmp_path_factory.mktemp("photo") / "cat.png"
    photo("chelsea.png").save(cat)
    flags = "--served-model-name smol --max-model-len 1024 --max-image-tokens 100"
    # Pydantic AI leaves the temperature out of a Messages request.
    flags += ' --override-generation-config {"temperature":0}'

    @cache
    def results(library):
        program = Path(__file__).with_name(f"with_{library}.py")
        # Without that variable, LiteLLM downloads a table of prices.
        printed = run(python, program, server.url, cat, LITELLM_LOCAL_MODEL_COST_MAP="True")
        return json.loads(printed.splitlines()[-1])

    with serving("HuggingFaceTB/SmolVLM-256M-Instruct", *flags.split()) as server:
        yield results


@pytest.fixture
def result(results_of, library, protocol):
    def of(case):
        outcome = results_of(library)[f"{protocol} {case}"]
        assert "value" in outcome, outcome["failure"]
        return outcome["value"]

    return of


def test_an_image_is_seen_and_its_answer_streamed(result):
    assert "cat" in result("image").lower()


def test_a_schema_is_filled_in(result):
    """So small a model does not always choose the right animal."""
    sighting = result("schema")

    assert sighting["animal"] in ("horse", "cat", "bird") and type(sighting["indoors"]) is bool


def test_tools_with_the_default_choice_still_get_an_answer(result):
    assert "cat" in result("tools").lower()


def test_a_forced_call_is_read(result):
    name, arguments = result("forced_call")

    assert name == "get_weather" and arguments in ({"city": "Oslo"}, {"city": "Lima"})


def test_an_overflow_is_recognised(result, library):
    error = result("overflow")

    assert OVERFLOW_ERRORS[library] in error["kinds"]
    assert "This model's maximum context length is 1024 tokens" in error["message"]
