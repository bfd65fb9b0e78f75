"""The error of bfloat16 and int8 on SmolVLM's real weights, beside that of transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from mmcore import LLM
from mmcore.testing import (
    greedy,
    message,
    transformers_answer,
)
from mmcore_kernels.cpu.library import usable_instruction_sets
from smolvlm_reference import DEFAULT, SMALL, photo, processed, reference, strip


class Scored:
    """Float32's greedy answers about some images, and transformers' error on them in bfloat16."""

    def __init__(self, name, images, question, **settings):
        (exact, processor), (rounded, _) = reference(name), reference(name, torch.bfloat16)
        self.cases, errors = [], []
        for image in images:
            inputs = processed(processor, [message("user", image, question)], **settings)
            ids, logprobs = transformers_answer(exact, inputs, 48)
            truth = np.array(logprobs)
            whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
            with torch.inference_mode():
                output = rounded(input_ids=whole, pixel_values=inputs["pixel_values"])
            rows = output.logits[0, -49:-1].float().log_softmax(-1)
            errors.append(rows[range(48), ids].numpy() - truth)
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
