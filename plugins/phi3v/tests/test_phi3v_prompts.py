"""Numbered markers, in chats, raw prompts and token ids."""

import re
from pathlib import Path

import pytest
from PIL import Image

from mmcore.plugin import ChatOptions, InvalidRequest
from mmcore.testing import (
    greedy,
    logprobs_of,
    random_image,
)
from phi3v_checkpoints import (
    GOLDEN,
    PLACEHOLDER,
    STORED,
    assert_is_golden,
)

IMAGES = Path(__file__).parent / "images"


def chat_ids(family, *parts, **options):
    content = [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]
    message = {"role": "user", "content": content}
    return family.tokenizer.encode_chat([message], ChatOptions(**options)).token_ids


@pytest.mark.parametrize("text", ["<|image_1|>", "<|image_2|>", "<|image|>", "<|end|>", "</s><s>"])
def test_chat_text_that_looks_special_stays_text(family, text):
    plain, ids = chat_ids(family, None, "x"), chat_ids(family, None, text)

    def special(token_ids):
        return [token for token in token_ids if token < 3 or token >= 512]

    assert special(ids) == special(plain)
    assert text in STORED.decode(ids[ids.index(-1) + 1 :])


def test_text_stays_text_under_a_template_that_reads_it(family):
    template = "{{ messages[0].content + ('!' if '<' in messages[0].content else '') }}"

    assert min(chat_ids(family, "<|image_2|>", template=template)) >= 0


def test_an_image_stays_where_it_is_among_the_text(family):
    before, after = (
        STORED.encode(text).ids for text in ("<|user|>\nSee", "\nnow<|end|>\n<|assistant|>\n")
    )

    assert chat_ids(family, "See", None, "now") == [*before, -1, *after]


def test_raw_prompts_and_token_ids_give_the_golden_answer(phi):
    images = [Image.open(IMAGES / name) for name in ("wide_900x260.png", "tall_230x810.png")]
    text = "<|user|>\n<|image_1|>\n<|image_2|>\nDescribe the picture. Look closely.<|end|>\n"
    text += "<|assistant|>\n"
    golden = GOLDEN["two_images"]["prompt_token_ids"]
    runs = [PLACEHOLDER if token < 0 else token for token in golden]
    single = [t for i, t in enumerate(runs) if t != PLACEHOLDER or runs[i - 1] != PLACEHOLDER]
    prompts = [{"prompt_token_ids": ids} for ids in (runs, single, STORED.encode(text).ids)]

    for prompt in [{"prompt": text}, *prompts]:
        asked = {**prompt, "multi_modal_data": {"image": images}}
        [result] = phi.generate(asked, greedy(12, logprobs=0))
        assert result.prompt_token_ids == runs
        assert_is_golden(result, "two_images")


def test_a_markers_number_chooses_its_image(phi):
    def answer(prompt, seeds):
        images = {"image": [random_image(seed) for seed in seeds]}
        asked = {"prompt": prompt, "multi_modal_data": images}
        [result] = phi.generate(
            asked | {"mm_processor_kwargs": {"num_crops": 1}}, greedy(4, logprobs=0)
        )
        return logprobs_of(result.outputs[0])

    swapped = answer("<|image_2|><|image_1|>", [1, 2])

    assert swapped == pytest.approx(answer("<|image_1|><|image_2|>", [2, 1]), abs=1e-4)
    assert swapped != pytest.approx(answer("<|image_1|><|image_2|>", [1, 2]), abs=1e-4)


@pytest.mark.parametrize(
    "prompt",
    ["none", "<|image_0|>", "<|image_2|>", "<|image_1|><|image_1|>", f"<|image_{'9' * 5000}|>"],
    ids=lambda prompt: prompt[:24],
)
def test_wrong_markers_are_refused_with_the_one_to_write(phi, prompt):
    with pytest.raises(InvalidRequest, match=re.escape("Write <|image_1|>")):
        phi.generate({"prompt": prompt, "multi_modal_data": {"image": random_image()}}, greedy())


def test_a_huge_token_id_is_refused(phi):
    with pytest.raises(InvalidRequest):
        phi.generate([1, 2**40], greedy())
