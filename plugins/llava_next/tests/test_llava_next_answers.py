"""Prompts and answers, against goldens and transformers."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from llava_next_checkpoints import GOLDENS, IMAGE_ID, TINY, assert_golden, llama, update
from mmcore import LLM, EngineArgs, LLMEngine
from mmcore.plugin import InvalidRequest
from mmcore.testing import (
    BoundPlugin,
    check_golden,
    greedy,
    logprobs_of,
    message,
    random_image,
    transformers_answer,
)


def test_the_goldens_pass(tiny):
    check_golden(tiny, GOLDENS.values())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_the_golden(dtype):
    llm, case = LLM(str(TINY), dtype=dtype), GOLDENS["tiny_23x17"]
    red = Image.new("RGB", (512, 512), "red")

    golden, plain = llm.chat([case["messages"], [message("user", red)]], greedy(1, logprobs=0))

    assert golden.outputs[0].token_ids == case["output_token_ids"][:1]
    assert logprobs_of(golden.outputs[0]) == pytest.approx(case["output_logprobs"][:1], abs=0.15)
    assert np.isfinite(logprobs_of(plain.outputs[0])).all()


def test_low_detail_is_the_references_layout_for_a_lone_tile(tiny, reference, processor):
    image = random_image(size=(500, 400))
    [result] = tiny.chat([message("user", image, "What?", detail="low")], greedy(logprobs=0))
    ids, model = torch.tensor([result.prompt_token_ids]), reference.model
    with torch.inference_mode():
        overview = processor.image_processor(image, return_tensors="pt")["pixel_values"][0, :1]
        patches = model.vision_tower(overview, output_hidden_states=True).hidden_states[-2][:, 1:]
        [rows], _ = model.pack_image_features(
            [model.multi_modal_projector(patches)], [(400, 500)], "default", model.image_newline
        )
        embedded = model.get_input_embeddings()(ids)
        embedded[ids == IMAGE_ID] = rows
    tokens, logprobs = transformers_answer(reference, {"inputs_embeds": embedded}, 8)

    assert result.prompt_token_ids.count(IMAGE_ID) == 577
    assert result.outputs[0].token_ids == tokens
    assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=0.002)


def test_a_marker_in_a_users_text_stays_text(tiny):
    [result] = tiny.chat(
        [message("user", random_image(size=(23, 17)), "Is <image> a tag?")], greedy(1)
    )

    assert result.prompt_token_ids.count(IMAGE_ID) == 1368


def rename_tokens(folder, first, second):
    """Swaps two names in the tokenizer's files."""
    for file in ("tokenizer.json", "tokenizer_config.json"):
        parts = (folder / file).read_text().split(first)
        (folder / file).write_text(second.join(part.replace(second, first) for part in parts))


def test_a_tokenizer_that_disagrees_on_the_image_id_gives_the_golden(folder):
    rename_tokens(folder, "<image>", "<pad>")
    assert BoundPlugin(folder).tokenizer.token_id("<image>") == IMAGE_ID + 1

    assert_golden(LLM(str(folder), dtype="float32"))


@pytest.mark.parametrize("disagrees", [False, True])
def test_the_engine_places_a_lazy_jpeg_and_refuses_only_an_unmarked_prompt(folder, disagrees):
    if disagrees:
        rename_tokens(folder, "<image>", "<pad>")
    engine = LLMEngine.from_engine_args(EngineArgs(model=str(folder), dtype="float32"))
    random_image(size=(422, 629)).save(jpeg := io.BytesIO(), "JPEG")

    def add(name, text):
        data = {"image": Image.open(io.BytesIO(jpeg.getvalue()))}
        engine.add_request(name, {"prompt": text, "multi_modal_data": data}, greedy(2))

    add("marked", "[INST] <image>\nWhat is this? [/INST]")
    with pytest.raises(InvalidRequest, match="Write <image>"):
        add("unmarked", "[INST] What is this? [/INST]")
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()

    assert outputs[-1].prompt_token_ids.count(IMAGE_ID) == 2160
    assert len(outputs[-1].outputs[0].token_ids) == 2


def test_the_end_of_a_turn_stops_an_answer_though_no_config_lists_it(folder):
    rename_tokens(folder, "<pad>", "<|im_end|>")

    assert BoundPlugin(folder).stop_token_ids == {2, 513}


def test_the_text_configs_end_token_stands_in_for_a_missing_generation_config(folder):
    update(folder / "config.json", text_config={"eos_token_id": 7})
    assert BoundPlugin(folder).stop_token_ids == {2}

    (folder / "generation_config.json").unlink()
    assert BoundPlugin(folder).stop_token_ids == {2, 7}


@pytest.mark.parametrize(
    ("options", "pixels"),
    [
        ({}, {}),
        (
            {
                "vision_feature_layer": [3],
                "multimodal_projector_bias": False,
                "projector_hidden_act": "silu",
                "tie_word_embeddings": True,
            },
            {"resample": 2, "rescale_factor": 1 / 128, "image_mean": 0.9, "image_std": 0.7},
        ),
    ],
)
def test_other_dimensions_as_transformers_saves_them(tmp_path, processor, options, pixels):
    """Five patches to a tile's side, so that padding is odd, and grids that unpad whole tiles."""
    torch.manual_seed(0)
    grids = [[40, 80], [120, 40], [200, 200]]
    spread = {"initializer_range": 0.15}
    config = transformers.LlavaNextConfig(
        text_config=llama(96, 136, 2, 6, 2) | {"model_type": "llama", "vocab_size": 520} | spread,
        vision_config={
            "model_type": "clip_vision_model",
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "image_size": 40,
            "patch_size": 8,
        },
        image_token_index=IMAGE_ID,
        image_grid_pinpoints=grids,
        **options,
    )
    model = transformers.LlavaNextForConditionalGeneration(config).eval()
    for parameter in model.parameters():  # biases start at zero, and norms at one
        parameter.data += 0.05 * torch.randn_like(parameter)
    cutter = type(processor.image_processor)(
        size={"shortest_edge": 40}, crop_size=40, image_grid_pinpoints=grids, **pixels
    )
    own = transformers.LlavaNextProcessor(
        cutter, processor.tokenizer, 8, "default", num_additional_image_tokens=1
    )
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    own.save_pretrained(tmp_path)
    sizes = [(61, 33), (30, 100), (400, 130), (90, 410), (300, 300), (640, 4), (4, 640)]
    images, text = (
        [random_image(seed, size) for seed, size in enumerate(sizes)],
        "See <image> here.",
    )

    results = LLM(str(tmp_path), dtype="float32").generate(
        [{"prompt": text, "multi_modal_data": {"image": image}} for image in images],
        greedy(6, logprobs=0),
    )

    for image, result in zip(images, results, strict=True):
        inputs = own(text=text, images=[image], return_tensors="pt")
        tokens, logprobs = transformers_answer(model, inputs, 6)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.outputs[0].token_ids == tokens
        assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=0.002)
