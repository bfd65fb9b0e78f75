"""Real weights that llm-compressor quantised match transformers as closely as the original does.

MMCORE_COMPRESSED_MODELS names a folder of what mmcore's benchmarks/compress_model.py wrote.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from mmcore import LLM
from mmcore.testing import greedy, message, transformers_answer
from smolvlm_reference import DEFAULT, photo, processed, reference

ROOT = os.environ.get("MMCORE_COMPRESSED_MODELS")
FLOATS = sorted(Path(ROOT).glob("*-floats")) if ROOT else []
PHOTOS, TOKENS = ("rocket.jpg", "chelsea.png", "astronaut.png", "page.png"), 48
ONE_TILE = {"do_image_splitting": False}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ROOT, reason="MMCORE_COMPRESSED_MODELS is not set"),
]


def in_transformers(name):
    """Prompts that end in float32's greedy answers, those logprobs, and the same in bfloat16."""
    model, processor = reference(name)
    prompts, passes, exact, rounded = [], [], [], []
    for image in map(photo, PHOTOS):
        inputs = processed(
            processor, [message("user", image, "Describe it in detail.")], **ONE_TILE
        )
        ids, logprobs = transformers_answer(model, inputs, TOKENS)
        whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
        prompts.append(
            {"prompt_token_ids": whole[0].tolist(), "multi_modal_data": {"image": image}}
        )
        passes.append({"input_ids": whole, "pixel_values": inputs["pixel_values"]})
        exact.append(logprobs)
    model, _ = reference(name, torch.bfloat16)
    for inputs in passes:
        with torch.inference_mode():
            rows = model(**inputs).logits[0, -TOKENS - 1 : -1].float().log_softmax(-1)
        rounded.append(rows[range(TOKENS), inputs["input_ids"][0, -TOKENS:]].tolist())
    return prompts, np.array(exact), np.array(rounded)


def in_mmcore(name, prompts, dtype):
    llm = LLM(name, dtype=dtype, max_model_len=1024, mm_processor_kwargs=ONE_TILE)
    results = llm.generate(prompts, greedy(1, prompt_logprobs=0), use_tqdm=False)
    steps = (zip(one.prompt_token_ids, one.prompt_logprobs, strict=True) for one in results)
    return np.array([[step[token].logprob for token, step in [*own][-TOKENS:]] for own in steps])


@pytest.mark.parametrize(
    ("name", "floats"),
    [(DEFAULT, DEFAULT), *((str(f).removesuffix("-floats"), str(f)) for f in FLOATS)],
    ids=lambda name: Path(name).name,
)
def test_the_bounds_of_the_original_hold(name, floats):
    prompts, exact, rounded = in_transformers(floats)

    worst = np.abs(in_mmcore(name, prompts, "float32") - exact).max()
    ours = np.abs(in_mmcore(name, prompts, "bfloat16") - exact).mean()

    theirs = np.abs(rounded - exact).mean()
    print(f"{name}: float32 at most {worst:.1e}; bfloat16 {ours:.4f}, transformers {theirs:.4f}")
    assert worst < 2e-3
    assert ours <= 1.25 * theirs
