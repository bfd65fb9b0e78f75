"""The tiny checkpoint against goldens made with Meta's masking rule."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mllama_answers import GOLDENS, IMAGE_ID, TINY, answers, assert_golden, assert_same
from mmcore import LLM
from mmcore.testing import (
    check_golden,
    greedy,
    message,
    random_image,
)


@pytest.fixture(scope="module")
def engine():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def plain_engine():
    return LLM(str(TINY), dtype="float32", enforce_eager=True, enable_prefix_caching=False)


@pytest.mark.slow
def test_the_goldens_pass(plain_engine):
    check_golden(plain_engine, GOLDENS.values())


def test_a_cached_prefix_that_ends_inside_an_images_span_still_sees_the_image(engine):
    assert_golden(engine, "long_text_after_image")

    [again] = assert_golden(engine, "long_text_after_image")

    assert again.num_cached_tokens > again.prompt_token_ids.index(IMAGE_ID)


def test_a_prefix_is_shared_only_as_far_as_its_images_agree(engine, plain_engine):
    first, second, third = random_image(1), random_image(2, (700, 300)), random_image(3, (700, 300))
    text = "Count the shapes by the river. " * 10
    chats = [
        [message("user", text, first, text, second, text)],
        [
            message("user", text, first, text, second, text, "Why?")
        ],  # the hit ends in the second's span
        [message("user", text, first, text, third, text)],  # in the first's
        [message("user", text, third, text, second, text)],  # before any image
    ]

    results = [answers(engine, chat)[0] for chat in chats]

    assert_same(results, answers(plain_engine, chats))
    one, two = (i for i, token in enumerate(results[0].prompt_token_ids) if token == IMAGE_ID)
    cold, late, middle, early = (result.num_cached_tokens for result in results)
    assert cold < early <= one < middle <= two < late


def test_prompt_logprobs_score_the_text_and_leave_out_the_image_id(engine):
    case, image = GOLDENS["text_only"], random_image(1)
    ids = [*case["prompt_token_ids"], *case["output_token_ids"], IMAGE_ID, 10]
    prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": image}}

    scores = engine.generate(prompt, greedy(1, prompt_logprobs=1))[0].prompt_logprobs

    assert [i for i, score in enumerate(scores) if score is None] == [0, len(ids) - 2]
    before_image = [s[t].logprob for s, t in zip(scores[-14:-2], ids[-14:-2], strict=True)]
    assert before_image == pytest.approx(case["output_logprobs"], abs=0.002)


def test_the_image_id_is_not_penalised_in_place_of_the_last_logit(engine):
    last, chat = IMAGE_ID - 1, GOLDENS["tiny_23x17"]["messages"]
    penalties = {"repetition_penalty": 1e6, "presence_penalty": 2, "frequency_penalty": 2}

    # 10 is in the prompt, so its raised logit shrinks to nothing. So would the last one's.
    params = greedy(1, logit_bias={10: 300, last: 200, 5: 100}, **penalties)

    assert engine.chat(chat, params)[0].outputs[0].token_ids == [last]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([], [message("user", "Be brief.\n\n", random_image(1), "What?")]),
        (
            [message("system", "Be kind.")],
            [message("user", "Be brief.\n\nBe kind.\n\n", random_image(1), "What?")],
        ),
        (
            [message("assistant", "Hello.")],
            [
                message("user", "Be brief."),
                message("assistant", "Hello."),
                message("user", random_image(1), "What?"),
            ],
        ),
    ],
)
def test_system_text_reaches_the_prompt_where_the_template_objects(engine, between, expected):
    chat = [message("system", "Be brief."), *between, message("user", random_image(1), "What?")]

    ours, wanted = answers(engine, [chat, expected], 1)

    assert ours.prompt_token_ids == wanted.prompt_token_ids


def test_shards_under_todays_tensor_names_load(tmp_path):
    def renamed(name):
        if name.startswith("language_model.lm_head"):
            return name.removeprefix("language_model.")
        return "model." + name.replace("language_model.model.", "language_model.")

    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
    tensors = {renamed(n): t for n, t in load_file(TINY / "model.safetensors").items()}
    index = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(index.values()):
        save_file({n: t for n, t in tensors.items() if index[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))

    assert_golden(LLM(str(tmp_path), dtype="float32"), "wide_900x260")
