"""Answers, against goldens from Microsoft's code and transformers' decoder and tower."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from mmcore import LLM
from mmcore.testing import (
    check_golden,
    greedy,
    logprobs_of,
    message,
    random_image,
    randomise,
)
from phi3v_checkpoints import (
    CASES,
    GOLDEN,
    STORED,
    TINY,
    assert_is_golden,
    variant,
)
from phi3v_reference import reference_rows, reference_views


def test_the_goldens_pass(phi):
    check_golden(phi, CASES)


def test_cached_keys_are_never_shared_between_rope_regimes(phi):
    """These prompts have their first 4,000 tokens in common."""
    for name in ["text_just_below_long_rope", "text_long_rope", "crossing_during_decode"] * 2:
        assert_is_golden(phi.chat(GOLDEN[name]["messages"], greedy(12, logprobs=0))[0], name)


def test_decoding_past_4096_continues_as_a_fresh_long_prompt_does(phi):
    prompt = GOLDEN["text_long_rope"]["prompt_token_ids"][:4081]
    crossed = phi.generate(prompt, greedy(50, logprobs=0))[0].outputs[0]

    longer = {"prompt_token_ids": prompt + crossed.token_ids[:16], "cache_salt": "cold"}
    fresh = phi.generate(longer, greedy(34, logprobs=0))[0].outputs[0]

    assert fresh.token_ids == crossed.token_ids[16:]
    assert logprobs_of(fresh) == pytest.approx(logprobs_of(crossed)[16:], abs=0.002)


@pytest.mark.parametrize("order", ["sub_glb", "glb_sub"])
@torch.no_grad()
def test_other_dimensions_equal_transformers_across_the_rope_switch(tmp_path, order):
    image, question = random_image(3, (150, 333)), "\nWhat is this?"
    before, after = STORED.encode("Look").ids, STORED.encode(question).ids
    switch = len(before) + 144 * 3 + 1 + 12 * 3 + len(after) + 3
    factors = {"short_factor": [1.0, 1.2, 1.5, 2.0, 2.5], "long_factor": [1.1, 2.0, 5.0, 9.0, 20.0]}
    config = transformers.Phi3Config(
        vocab_size=600,
        hidden_size=60,
        intermediate_size=88,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        original_max_position_embeddings=switch,
        rope_parameters={"rope_type": "longrope", "rope_theta": 5000.0, **factors},
        pad_token_id=0,
        eos_token_id=2,
    )
    clip = transformers.CLIPVisionConfig(
        hidden_size=48,
        intermediate_size=192,
        num_hidden_layers=4,
        num_attention_heads=16,
        image_size=336,
        patch_size=14,
    )
    model, parts = transformers.Phi3ForCausalLM(config), torch.nn.Module()
    model.model.vision_embed_tokens = parts
    parts.img_processor = transformers.CLIPVisionModel(clip)
    parts.img_projection = torch.nn.Sequential(
        torch.nn.Linear(192, 60), torch.nn.GELU(), torch.nn.Linear(60, 60)
    )
    parts.glb_GN = torch.nn.Parameter(torch.empty(1, 1, 192))
    parts.sub_GN = torch.nn.Parameter(torch.empty(1, 1, 1, 192))
    save_file(randomise(model).state_dict(), tmp_path / "model.safetensors")
    saved = config.to_dict() | {
        "model_type": "phi3_v",
        "rope_scaling": None,
        "img_processor": {"image_dim_out": 48, "num_hidden_layers": 4, "layer_idx": -3},
        "embd_layer": {"hd_transform_order": order},
    }
    llm = LLM(variant(tmp_path, num_crops=3, **saved), dtype="float32")

    asked = {"prompt": f"Look<|image_1|>{question}", "multi_modal_data": {"image": image}}
    answer = llm.generate(asked, greedy(8, logprobs=0))[0].outputs[0]

    views = [reference_rows(parts, view) for view in reference_views(image, 3)]
    first, second = views if order == "sub_glb" else views[::-1]
    features = parts.img_projection(torch.stack([*first, parts.glb_GN.flatten(), *second]))
    embed = model.model.embed_tokens
    rows = torch.cat([embed(torch.tensor(before)), features, embed(torch.tensor(after))])
    assert len(rows) == switch - 3
    for token, logprob in zip(answer.token_ids, logprobs_of(answer), strict=True):
        expected = model(inputs_embeds=rows[None], use_cache=False).logits[0, -1].log_softmax(-1)
        assert token == expected.argmax()
        assert logprob == pytest.approx(expected[token].item(), abs=2e-4)
        rows = torch.cat([rows, embed(torch.tensor([token]))])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_near_the_golden(dtype):
    case, red = GOLDEN["wide_900x260"], Image.new("RGB", (512, 512), "red")
    chats = [case["messages"], [message("system", "Be brief."), message("user", red, "Colour?")]]

    wide, plain = LLM(str(TINY), dtype=dtype).chat(chats, greedy(4, logprobs=5))

    first = wide.outputs[0].logprobs[0][case["output_token_ids"][0]].logprob
    assert first == pytest.approx(case["output_logprobs"][0], abs=0.15)
    assert np.isfinite(logprobs_of(plain.outputs[0])).sum() == 4
