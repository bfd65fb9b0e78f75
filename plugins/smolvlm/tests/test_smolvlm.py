"""SmolVLM against transformers, on generated weights and on real ones."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmcore import LLM
from mmcore_kernels.cpu.library import usable_instruction_sets
from support.chats import greedy, image_part, logprobs_of, photo, picture, say, user
from support.checkpoints import write_vision_model
from support.reference import chosen, greedy_run, processed

SMALL, DEFAULT = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"


def conversations(first, second):
    return {
        "text": [user("What is the capital of France?")],
        "one image": [user(first, "Describe this photo.")],
        "two images": [user("Compare", first, second, "in one sentence.")],
        "several turns": [
            say("system", "Be brief."),
            user(second, "What is this?"),
            say("assistant", "A photo."),
            user("Which colours stand out?"),
        ],
    }


def reference(name, dtype=torch.float32):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    return model, AutoProcessor.from_pretrained(name, backend="pil")


def assert_equals_transformers(name, chats, tokens, tolerance):
    model, processor = reference(name)
    results = LLM(name, dtype="float32").chat(chats, greedy(tokens, logprobs=0))
    for chat, result in zip(chats, results, strict=True):
        inputs = processed(processor, chat)
        ids, rows = greedy_run(model, inputs, tokens)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.outputs[0].token_ids == ids
        assert logprobs_of(result.outputs[0]) == pytest.approx(chosen(ids, rows), abs=tolerance)


@pytest.mark.parametrize("tower", [{}, {"image_size": 56, "patch_size": 7, "hidden_size": 72}])
def test_generated_weights_equal_transformers(tmp_path, tower):
    chats = list(conversations(picture(1), picture(2, (37, 211))).values())

    assert_equals_transformers(write_vision_model(tmp_path, **tower), chats, 12, 2e-4)


@pytest.fixture(scope="module")
def processor(vision_model):
    return AutoProcessor.from_pretrained(vision_model, backend="pil")


@settings(max_examples=150)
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
def test_tokens_and_pixels_equal_the_processors_at_any_size(llm, processor, width, height, options):
    image, frontend = picture(size=(width, height)), llm._frontend
    expected = processor(text="<image>", images=[image], return_tensors="np", **options)

    asked = {
        "prompt": "<image>",
        "multi_modal_data": {"image": image},
        "mm_processor_kwargs": options,
    }
    _, [request] = frontend.prepare(asked, greedy())

    assert request.prompt == expected["input_ids"][0].tolist()
    tiles = np.stack([piece.pixels for piece in request.images[0].pieces]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(tiles / 127.5 - 1, expected["pixel_values"][0], atol=1e-6)


@pytest.mark.parametrize("size", [(1, 1), (640, 1), (1, 640), (3, 3)])
def test_degenerate_images_are_answered(llm, size):
    assert len(llm.chat([user(picture(size=size))], greedy())[0].outputs[0].token_ids) == 8


def test_low_detail_is_the_processors_unsplit_layout(llm, vision_model):
    model, processor = reference(vision_model)
    chat = [user(image_part(picture(), detail="low"), "fox?")]
    ids, _ = greedy_run(model, processed(processor, chat, do_image_splitting=False), 8)

    assert llm.chat(chat, greedy())[0].outputs[0].token_ids == ids


def strip(name):
    """The middle of a photo, which needs 5 tiles where the whole needs 13."""
    image = photo(name)
    return image.crop((0, image.height // 3, image.width, image.height // 3 + image.width // 4 - 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, DEFAULT])
def test_real_weights_equal_transformers_in_float32(name):
    chats = conversations(strip("astronaut.png"), strip("coffee.png"))
    if name == SMALL:
        chats["one image"] = [user(photo("chelsea.png"), "Describe this photo.")]

    assert_equals_transformers(name, list(chats.values()), 24, 2e-3)


class Scored:
    """Float32's greedy answers about some images, and transformers' error on them in bfloat16."""

    def __init__(self, name, images, question, **settings):
        (exact, processor), (rounded, _) = reference(name), reference(name, torch.bfloat16)
        self.cases, errors = [], []
        for image in images:
            inputs = processed(processor, [user(image, question)], **settings)
            ids, rows = greedy_run(exact, inputs, 48)
            truth = np.array(chosen(ids, rows))
            whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
            with torch.inference_mode():
                output = rounded(input_ids=whole, pixel_values=inputs["pixel_values"])
            errors.append(chosen(ids, output.logits[0, -49:-1].float().log_softmax(-1)) - truth)
            prompt = {"prompt_token_ids": whole[0].tolist(), "multi_modal_data": {"image": image}}
            self.cases.append((prompt | {"mm_processor_kwargs": settings}, ids, truth))
        self.error = np.abs(errors).mean()

    def relative_error(self, llm, label):
        errors = []
        for prompt, ids, truth in self.cases:
            scores = llm.generate(prompt, greedy(1, prompt_logprobs=0))[0].prompt_logprobs[-48:]
            errors.append([s[t].logprob for t, s in zip(ids, scores, strict=True)] - truth)
        error = np.abs(errors).mean()
        print(f"{label}: mean logprob error {error:.4f}, transformers {self.error:.4f}")
        return error / self.error


@pytest.fixture(scope="module", params=[SMALL, DEFAULT])
def photos(request):
    images = strip("rocket.jpg"), strip("chelsea.png")
    return request.param, Scored(request.param, images, "Describe this photo in detail.")


def receipt():
    page = Image.new("RGB", (512, 512), "white")
    lines = "INVOICE 48213|Harbour Supplies|12 March 2024||Rope, 40 m  86.50|Lamp oil, 5 l  31.20"
    text = f"{lines}|8 brass hinges  19.75||Total due  137.45|Pay within 30 days".replace("|", "\n")
    ImageDraw.Draw(page).multiline_text((15, 15), text, "black", ImageFont.load_default(28))
    return page


@pytest.mark.slow
def test_the_default_dtype_is_as_accurate_as_transformers_in_bfloat16(photos, monkeypatch):
    name, scored = photos
    usable = usable_instruction_sets()
    for instruction_set in usable if name == SMALL else usable[-1:]:
        monkeypatch.setenv("MMCORE_CPU_ISA", instruction_set)

        assert scored.relative_error(LLM(name), f"{name}, {instruction_set}") <= 1.25


@pytest.mark.slow
def test_int8_is_accurate_within_three_times_transformers_in_bfloat16(photos):
    (name, scored), pages = photos, (photo("page.png"), receipt())
    printed = Scored(name, pages, "Transcribe all the text.", do_image_splitting=False)
    llm = LLM(name, quantization="int8")

    assert scored.relative_error(llm, f"{name}, int8, photos") <= 3
    assert printed.relative_error(llm, f"{name}, int8, printed text") <= 3
