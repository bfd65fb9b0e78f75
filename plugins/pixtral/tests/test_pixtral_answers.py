"""Answers in both formats, against goldens and transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mmcore import LLM
from mmcore.testing import (
    check_golden,
    greedy,
    logprobs_of,
    message,
    random_image,
    randomise,
    read_golden,
    transformers_answer,
)
from pixtral_checkpoints import (
    BREAK,
    DATA,
    END,
    IMG,
    both_formats,
    edit,
    golden,
    quick,
)


@both_formats
def test_the_goldens_pass(form):
    check_golden(LLM(str(DATA / form), dtype="float32"), read_golden(DATA / form / "golden.json"))


def test_other_dimensions_and_missing_keys_equal_transformers(tmp_path):
    text = {"vocab_size": 1536, "hidden_size": 72, "intermediate_size": 100, "head_dim": 20}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    tower = {"hidden_size": 72, "intermediate_size": 50, "num_hidden_layers": 3, "patch_size": 7}
    tower |= {"num_attention_heads": 3, "image_size": 70, "rope_parameters": {"rope_theta": 30.0}}
    config = transformers.LlavaConfig(
        text_config=transformers.MistralConfig(**text, sliding_window=40),
        vision_config=transformers.PixtralVisionConfig(**tower),
        image_token_index=IMG,
        vision_feature_select_strategy="full",
        multimodal_projector_bias=False,
        projector_hidden_act="silu",
    )
    model = randomise(transformers.LlavaForConditionalGeneration(config))
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    edit(tmp_path / "config.json", vision_feature_layer=...)
    edit(tmp_path / "config.json", "vision_config", hidden_act=...)
    processor = transformers.PixtralImageProcessorPil(
        size={"longest_edge": 70}, patch_size=7, resample=2, rescale_factor=0.005, image_std=0.4
    )
    processor.save_pretrained(tmp_path)
    shutil.copy(DATA / "hf" / "tokenizer.json", tmp_path)
    images = [random_image(1, (200, 107)), random_image(2, (17, 45))]
    inputs = processor(images, return_tensors="pt")
    prompt = [1]
    for rows, columns in (torch.as_tensor(inputs["image_sizes"]) // 7).tolist():
        prompt += [*(([IMG] * columns + [BREAK]) * rows)[:-1], END, 4]
    ids, logprobs = transformers_answer(model, {**inputs, "input_ids": torch.tensor([prompt])}, 8)

    asked = {"prompt": "<s>[IMG][/INST][IMG][/INST]", "multi_modal_data": {"image": images}}
    [result] = LLM(str(tmp_path), dtype="float32").generate(asked, greedy(logprobs=0))

    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (prompt, ids)
    assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=2e-4)


@both_formats
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_the_golden(form, dtype):
    llm, case = quick(str(DATA / form), dtype=dtype), golden(form, "tiny_23x17")
    chats = [case["messages"], [message("user", Image.new("RGB", (512, 512), "red"))]]

    small, red = (r.outputs[0] for r in llm.chat(chats, greedy(2, logprobs=5)))

    first = small.logprobs[0][case["output_token_ids"][0]].logprob
    assert first == pytest.approx(case["output_logprobs"][0], abs=0.15)
    assert np.isfinite(logprobs_of(red)).all()
