"""SmolVLM against transformers, on generated weights and on real ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor

from mmcore import LLM
from mmcore.plugin import ImageOptions
from mmcore.testing import (
    BoundPlugin,
    greedy,
    logprobs_of,
    message,
    random_image,
    transformers_answer,
)
from smolvlm_reference import DEFAULT, SMALL, photo, processed, reference, strip, write_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def llm(checkpoint):
    return LLM(checkpoint, dtype="float32")


@pytest.fixture(scope="module")
def family(checkpoint):
    return BoundPlugin(checkpoint)


@pytest.fixture(scope="module")
def processor(checkpoint):
    return AutoProcessor.from_pretrained(checkpoint, backend="pil")


def conversations(first, second):
    return {
        "text": [message("user", "What is the capital of France?")],
        "one image": [message("user", first, "Describe this photo.")],
        "two images": [message("user", "Compare", first, second, "in one sentence.")],
        "several turns": [
            message("system", "Be brief."),
            message("user", second, "What is this?"),
            message("assistant", "A photo."),
            message("user", "Which colours stand out?"),
        ],
    }


def assert_equals_transformers(name, chats, tokens, tolerance):
    model, processor = reference(name)
    results = LLM(name, dtype="float32").chat(chats, greedy(tokens, logprobs=0))
    for chat, result in zip(chats, results, strict=True):
        inputs = processed(processor, chat)
        ids, logprobs = transformers_answer(model, inputs, tokens)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.outputs[0].token_ids == ids
        assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=tolerance)


@pytest.mark.parametrize("tower", [{}, {"image_size": 56, "patch_size": 7, "hidden_size": 72}])
def test_generated_weights_equal_transformers(tmp_path, tower):
    chats = list(conversations(random_image(1), random_image(2, (37, 211))).values())

    assert_equals_transformers(write_checkpoint(tmp_path, **tower), chats, 12, 2e-4)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    width=st.integers(4, 400),
    height=st.integers(4, 400),
    options=st.sampled_from(
        [
            {},
            {},
            {"do_image_splitting": False},
            {"size": {"longest_edge": 70}},
            {"size": {"longest_edge": 20}},
        ]
    ),
)
def test_tokens_and_pixels_equal_the_processors_at_any_size(
    llm, family, processor, width, height, options
):
    image = random_image(size=(width, height))
    expected = processor(text="<image>", images=[image], return_tensors="np", **options)

    asked = {
        "prompt": "<image>",
        "multi_modal_data": {"image": image},
        "mm_processor_kwargs": options,
    }
    [result] = llm.generate(asked, greedy(1))
    plan = family.plan_image(width, height, ImageOptions(settings=options))

    assert result.prompt_token_ids == expected["input_ids"][0].tolist()
    tiles = np.stack(family.cut_image(image, plan)).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(tiles / 127.5 - 1, expected["pixel_values"][0], atol=1e-6)


@pytest.mark.parametrize("size", [(1, 1), (640, 1), (1, 640), (3, 3)])
def test_degenerate_images_are_answered(llm, size):
    assert (
        len(llm.chat([message("user", random_image(size=size))], greedy())[0].outputs[0].token_ids)
        == 8
    )


def test_low_detail_is_the_processors_unsplit_layout(llm, checkpoint):
    model, processor = reference(checkpoint)
    chat = [message("user", random_image(), "fox?", detail="low")]
    ids, _ = transformers_answer(model, processed(processor, chat, do_image_splitting=False), 8)

    assert llm.chat(chat, greedy())[0].outputs[0].token_ids == ids


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, DEFAULT])
def test_real_weights_equal_transformers_in_float32(name):
    chats = conversations(strip("astronaut.png"), strip("coffee.png"))
    if name == SMALL:
        chats["one image"] = [message("user", photo("chelsea.png"), "Describe this photo.")]

    assert_equals_transformers(name, list(chats.values()), 24, 2e-3)
