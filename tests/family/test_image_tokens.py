"""`max_image_tokens`, and what else every family's plans must say."""

from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore import LLM, StartupError
from mmcore.family.image_budget import tokens_of
from mmcore.plugin import InvalidRequest
from support.chats import greedy, picture, user
from support.families import claimed
from support.gpu_goldens import FAMILIES, PLUGINS, STORED

EDGES = st.integers(20, 2500)


@pytest.fixture(scope="module")
def families(vision_model):
    folders = {name: str((PLUGINS / file).parent) for name, file in STORED.items()}
    return {name: claimed(folders.get(name, vision_model)) for name in FAMILIES}


def plan(family, size, limit=None, low=False, **settings):
    options = family.image_options(low, {"max_image_tokens": limit, **settings})
    return family.plan_image(*size, options)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(size=st.tuples(EDGES, EDGES), share=st.floats(0, 1.2), low=st.booleans())
def test_the_layout_is_the_largest_within_the_limit(families, name, size, share, low):
    family = families[name]
    default = plan(family, size, low=low)
    limit = max(1, int(share * tokens_of(default)))
    try:
        chosen = plan(family, size, limit, low)
    except InvalidRequest as refusal:
        least = int(str(refusal).split("at least ")[1].split()[0])
        assert limit < least == tokens_of(plan(family, size, least, low))
        assert least <= tokens_of(plan(family, size, low=True))
        return

    assert tokens_of(chosen) <= limit
    assert chosen == default or tokens_of(default) > limit
    for step in range(1, 17):
        options = family.image_options(low)
        other = family.plan_image(*size, type(options)(low_detail=low, scale=step / 16))
        assert not tokens_of(chosen) < tokens_of(other) <= limit
    pieces = family.cut_image(picture(size=(20, 20)).resize(size), chosen)
    assert len(pieces) == len(chosen.pieces)


@pytest.mark.parametrize(
    ("name", "size", "limit", "tokens", "grid"),
    [
        ("llava_next", (1024, 1024), None, 2928, (2, 2)),
        ("llava_next", (1024, 1024), 2927, 576 + 24 * 25, (1, 2)),
        ("llava_next", (1024, 1024), 1175, 577, (1, 1)),
        ("phi3v", (629, 422), 756, 144 * 2 + 1 + 12 * 2, (1, 1)),
        ("phi3v", (900, 260), 756, 601, (3, 1)),
        ("mllama", (900, 260), None, 2 * 1601, (2, 1)),
        ("mllama", (900, 260), 3201, 1601, (1, 1)),
        ("pixtral", (1024, 1024), 4159, 63 * 64, (1, 1)),
        ("pixtral_native", (1024, 1024), 2, 2, (1, 1)),
    ],
)
def test_known_layouts(families, name, size, limit, tokens, grid):
    chosen = plan(families[name], size, limit)

    assert (tokens_of(chosen), chosen.grid) == (tokens, grid)


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, "64"])
def test_the_limit_is_a_positive_whole_number(families, limit):
    with pytest.raises(InvalidRequest, match="positive whole number"):
        plan(families["smolvlm"], (50, 50), limit)


def test_a_request_may_ask_for_more_than_the_flag(vision_model, llm):
    limited, chat = LLM(vision_model, dtype="float32", max_image_tokens=20), [user(picture())]

    def answer(engine, **settings):
        [result] = engine.chat(chat, greedy(), mm_processor_kwargs=settings)
        return result.prompt_token_ids, result.outputs[0].token_ids

    assert answer(limited)[0] == answer(llm, do_image_splitting=False)[0]
    assert answer(limited, max_image_tokens=10_000) == answer(llm)


def test_a_flag_that_no_image_fits_is_refused_at_start_up(vision_model):
    with pytest.raises(StartupError, match=r"--max-image-tokens is 18.*at least 19"):
        LLM(vision_model, max_image_tokens=18)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_declares_a_reference_that_exists(families, name):
    reference = families[name].reference

    assert reference.is_file() if isinstance(reference, Path) else hasattr(transformers, reference)
