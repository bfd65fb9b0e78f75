"""LLaVA-NeXT against goldens, published figures and transformers."""

import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from mmcore import LLM, EngineArgs, LLMEngine
from mmcore.plugin import InvalidRequest, StartupError
from support.chats import encoded, greedy, image_part, logprobs_of, picture, user
from support.families import assert_goldens_pass, build_on_meta, claimed, golden_cases
from support.reference import chosen, greedy_run
from support.serving import serving

TINY = Path(__file__).parent / "data"
GOLDENS = {case["name"]: case for case in golden_cases(TINY / "golden.json")}
IMAGE_ID = 512
ROUNDING = [(161, 184), (171, 152), (198, 176), (333, 296), (369, 328), (488, 183), (2560, 1669)]
SLIVERS = [(1, 1), (640, 1), (1, 640), (8000, 1), (1, 8000)]
EDGES = st.integers(1, 8000) | st.integers(1, 700)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "tiny")


def update(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_golden(llm, name="tiny_23x17"):
    case = GOLDENS[name]
    [result] = llm.chat(case["messages"], greedy(12, logprobs=0))
    assert result.prompt_token_ids == case["prompt_token_ids"]
    assert result.outputs[0].token_ids == case["output_token_ids"]
    assert logprobs_of(result.outputs[0]) == pytest.approx(case["output_logprobs"], abs=0.002)


@pytest.fixture(scope="module")
def tiny():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def family():
    return claimed(str(TINY))


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForImageTextToText.from_pretrained(TINY, dtype=torch.float32)


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(TINY, backend="pil")


@pytest.mark.parametrize("flags", [[], ["--max-num-batched-tokens", "64"]])
def test_goldens_pass_through_the_server_with_the_decode_step_captured(flags):
    with serving(str(TINY), "--dtype", "float32", *flags) as server:
        assert_goldens_pass(server, list(GOLDENS.values()))
        assert server.http.get("/version").json()["graphs"]["decode"] == "captured"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_the_golden(dtype):
    llm, case = LLM(str(TINY), dtype=dtype), GOLDENS["tiny_23x17"]
    red = Image.new("RGB", (512, 512), "red")

    golden, plain = llm.chat([case["messages"], [user(red)]], greedy(1, logprobs=0))

    assert golden.outputs[0].token_ids == case["output_token_ids"][:1]
    assert logprobs_of(golden.outputs[0]) == pytest.approx(case["output_logprobs"][:1], abs=0.15)
    assert np.isfinite(logprobs_of(plain.outputs[0])).all()


def test_token_counts_equal_the_published_processors(family):
    for width, height, count in json.loads((TINY / "token_counts.json").read_text()):
        assert len(family.plan_image(width, height, family.image_options()).token_ids) == count


def assert_rows_equal_transformers(family, reference, width, height):
    """Every patch of every tile has a value of its own, so a misplaced one shows."""
    plan = family.plan_image(width, height, family.image_options())
    count = image_size_to_num_patches((height, width), reference.config.image_grid_pinpoints, 336)
    tiles = torch.arange(count * 576.0).view(count, 576, 1).repeat(1, 1, 256)
    model = SimpleNamespace(newline=-torch.ones(256), decoder=SimpleNamespace(width=256))
    [expected], _ = reference.model.pack_image_features(
        [tiles], [(height, width)], "default", model.newline
    )

    assert len(plan.token_ids) == len(expected)
    assert torch.equal(family.merge(model, plan, tiles[: len(plan.pieces)].unbind()), expected)


@settings(max_examples=200)
@given(width=EDGES, height=EDGES)
@example(width=8000, height=8000)
def test_planned_and_merged_rows_equal_transformers_at_any_size(family, reference, width, height):
    assert_rows_equal_transformers(family, reference, width, height)


@pytest.mark.parametrize("size", ROUNDING + SLIVERS)
def test_sizes_that_round_badly_agree_both_ways_round(family, reference, size):
    assert_rows_equal_transformers(family, reference, *size)
    assert_rows_equal_transformers(family, reference, *reversed(size))


@pytest.mark.parametrize("size", [*ROUNDING, *(s[::-1] for s in ROUNDING), (1100, 90), (47, 999)])
def test_tokens_and_tiles_equal_the_processors(family, processor, size):
    image, plan = picture(size=size), family.plan_image(*size, family.image_options())
    expected = processor(
        text="<image>", images=[image], do_rescale=False, do_normalize=False, return_tensors="np"
    )

    assert list(plan.token_ids) == expected["input_ids"][0, 1:].tolist()
    tiles = np.stack(family.cut_image(image, plan))
    assert tiles.dtype == np.uint8
    assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0])


@settings(max_examples=20)
@given(width=EDGES, height=EDGES)
@example(width=8000, height=8000)
def test_any_size_is_cut_into_the_planned_tiles(family, width, height):
    plan = family.plan_image(width, height, family.image_options())

    tiles = family.cut_image(Image.new("RGB", (width, height)), plan)

    assert [tile.shape for tile in tiles] == [(336, 336, 3)] * len(plan.pieces)


@pytest.mark.parametrize("size", SLIVERS)
def test_slivers_are_answered(tiny, size):
    assert len(tiny.chat([user(picture(size=size))], greedy(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize("grids", [[(1, 2), (2, 1), (2, 2), (3, 1)], [(5, 5), (1, 26), (25, 1)]])
def test_no_image_costs_more_than_the_dummies(folder, grids):
    for file in ("config.json", "preprocessor_config.json"):
        update(folder / file, image_grid_pinpoints=[[336 * n for n in grid] for grid in grids])
    family = claimed(str(folder))

    def most(sizes):
        plans = [family.plan_image(*size, family.image_options()) for size in sizes]
        return max(len(p.token_ids) for p in plans), max(len(p.pieces) for p in plans)

    edges = [1, 50, *range(168, 9000, 504), 336, 8400, 8736]
    everything = most((width, height) for width in edges for height in edges)
    assert most(image.size for image in family.dummy_images()) == everything


def test_low_detail_is_the_references_layout_for_a_lone_tile(tiny, reference, processor):
    image = picture(size=(500, 400))
    [result] = tiny.chat([user(image_part(image, detail="low"), "What?")], greedy(logprobs=0))
    ids, model = torch.tensor([result.prompt_token_ids]), reference.model
    with torch.inference_mode():
        overview = processor.image_processor(image, return_tensors="pt")["pixel_values"][0, :1]
        patches = model.vision_tower(overview, output_hidden_states=True).hidden_states[-2][:, 1:]
        [rows], _ = model.pack_image_features(
            [model.multi_modal_projector(patches)], [(400, 500)], "default", model.image_newline
        )
        embedded = model.get_input_embeddings()(ids)
        embedded[ids == IMAGE_ID] = rows
    tokens, scores = greedy_run(reference, {"inputs_embeds": embedded}, 8)

    assert result.prompt_token_ids.count(IMAGE_ID) == 577
    assert result.outputs[0].token_ids == tokens
    assert logprobs_of(result.outputs[0]) == pytest.approx(chosen(tokens, scores), abs=0.002)


def test_processor_settings_are_refused(family):
    with pytest.raises(InvalidRequest, match="image_grid_pinpoints"):
        family.image_options(settings={"image_grid_pinpoints": [[336, 336]]})


def test_a_marker_in_a_users_text_stays_text(tiny):
    [result] = tiny.chat([user(picture(size=(23, 17)), "Is <image> a tag?")], greedy(1))

    assert result.prompt_token_ids.count(IMAGE_ID) == 1368


def rename_tokens(folder, first, second):
    """Swaps two names in the tokenizer's files."""
    for file in ("tokenizer.json", "tokenizer_config.json"):
        parts = (folder / file).read_text().split(first)
        (folder / file).write_text(second.join(part.replace(second, first) for part in parts))


def test_a_tokenizer_that_disagrees_on_the_image_id_gives_the_golden(folder):
    rename_tokens(folder, "<image>", "<pad>")
    assert claimed(str(folder)).tokenizer.token_id("<image>") == IMAGE_ID + 1

    assert_golden(LLM(str(folder), dtype="float32"))


@pytest.mark.parametrize("disagrees", [False, True])
def test_the_engine_places_a_lazy_jpeg_and_refuses_only_an_unmarked_prompt(folder, disagrees):
    if disagrees:
        rename_tokens(folder, "<image>", "<pad>")
    engine = LLMEngine.from_engine_args(EngineArgs(model=str(folder), dtype="float32"))
    jpeg = encoded(picture(size=(422, 629)), "JPEG")

    def add(name, text):
        data = {"image": Image.open(io.BytesIO(jpeg))}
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

    assert claimed(str(folder)).stop_token_ids == {2, 513}


def test_the_text_configs_end_token_stands_in_for_a_missing_generation_config(folder):
    update(folder / "config.json", text_config={"eos_token_id": 7})
    assert claimed(str(folder)).stop_token_ids == {2}

    (folder / "generation_config.json").unlink()
    assert claimed(str(folder)).stop_token_ids == {2, 7}


def without_the_towers_level(name):
    return name.replace(".vision_model", "")


def as_transformers_5(name):
    if "lm_head" in name:
        return "lm_head.weight"
    return "model." + without_the_towers_level(name).replace("_model.model", "_model")


@pytest.mark.parametrize("spelled", [str, without_the_towers_level, as_transformers_5])
def test_shards_give_the_golden_under_each_spelling(folder, spelled):
    tensors = {spelled(name): t for name, t in load_file(TINY / "model.safetensors").items()}
    shards = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    (folder / "model.safetensors").unlink()
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    assert_golden(LLM(str(folder), dtype="float32"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("image_newline", None),
        ("vision_tower.vision_model.encoder.layers.1.mlp.fc1.bias", None),
        ("multi_modal_projector.linear_1.weight", (256, 65)),
        ("multi_modal_projector.linear_3.weight", (256, 256)),
    ],
)
def test_a_missing_misshapen_or_unexpected_tensor_is_named(family, name, shape):
    shapes = {n: t.shape for n, t in load_file(TINY / "model.safetensors").items()} | {name: shape}

    with pytest.raises(StartupError, match=name):
        build_on_meta(family, {n: s for n, s in shapes.items() if s})


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config", "text_config", {"model_type": "granite"}),
        ("config", "vision_config", {"model_type": "siglip_vision_model"}),
        ("config", "vision_feature_select_strategy", "full"),
        ("config", "vision_feature_layer", [-2, -1]),
        ("config", "image_token_index", 576),
        ("config", "image_grid_pinpoints", [[336, 672]]),
        ("preprocessor_config", "crop_size", {"height": 224, "width": 224}),
        ("preprocessor_config", "size", {"shortest_edge": 224}),
    ],
)
def test_an_unsupported_option_is_refused_by_name(folder, file, key, value):
    update(folder / f"{file}.json", **{key: value})

    with pytest.raises(StartupError, match=key):
        claimed(str(folder))


def test_grids_of_partial_tiles_are_refused(folder):
    for file in ("config.json", "preprocessor_config.json"):
        update(folder / file, image_grid_pinpoints=[[336, 500]])

    with pytest.raises(StartupError, match="multiple of 336"):
        claimed(str(folder))


def published_shapes(width, mlp, layers, kv_width, vocabulary):
    tower = {
        "embeddings.class_embedding": [1024],
        "embeddings.patch_embedding.weight": [1024, 3, 14, 14],
        "embeddings.position_embedding.weight": [577, 1024],
    }
    biased = {"pre_layrnorm": [1024], "post_layernorm": [1024]}
    block = {f"self_attn.{name}_proj": [1024, 1024] for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": [1024], "layer_norm2": [1024]}
    block |= {"mlp.fc1": [4096, 1024], "mlp.fc2": [1024, 4096]}
    biased |= {f"encoder.layers.{i}.{n}": s for i in range(24) for n, s in block.items()}
    biased = {f"vision_tower.vision_model.{n}": s for n, s in biased.items()}
    biased["multi_modal_projector.linear_1"] = [width, 1024]
    biased["multi_modal_projector.linear_2"] = [width, width]
    block = {f"self_attn.{name}_proj": [width, width] for name in "qo"}
    block |= {f"self_attn.{name}_proj": [kv_width, width] for name in "kv"}
    block |= {"mlp.gate_proj": [mlp, width], "mlp.up_proj": [mlp, width]}
    block |= {"mlp.down_proj": [width, mlp]}
    block |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
    text = {f"model.layers.{i}.{n}": s for i in range(layers) for n, s in block.items()}
    text |= {"model.embed_tokens": [vocabulary, width], "lm_head": [vocabulary, width]}
    text |= {"model.norm": [width]}
    return {
        "image_newline": [width],
        **{f"vision_tower.vision_model.{n}": s for n, s in tower.items()},
        **{f"{n}.weight": s for n, s in biased.items()},
        **{f"{n}.bias": s[:1] for n, s in biased.items()},
        **{f"language_model.{n}.weight": s for n, s in text.items()},
    }


def llama(width, mlp, layers, heads, kv_heads):
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


@pytest.mark.parametrize(
    ("text", "figures", "parameters"),
    [
        ({"model_type": "mistral"}, (4096, 14336, 32, 1024, 32064), 7_566_747_648),
        ({"model_type": "llama"}, (4096, 11008, 32, 4096, 32064), 7_063_431_168),
        (llama(5120, 13824, 40, 40, 40), (5120, 13824, 40, 5120, 32064), None),
        (llama(7168, 20480, 60, 56, 8), (7168, 20480, 60, 1024, 64064), 34_752_083_968),
    ],
    ids=["mistral-7b", "vicuna-7b", "vicuna-13b", "34b"],
)
def test_published_sizes_take_exactly_the_published_tensors(folder, text, figures, parameters):
    tower = llama(1024, 4096, 24, 16, 16) | {"image_size": 336, "patch_size": 14}
    text = text | {"vocab_size": figures[-1]}
    update(folder / "config.json", text_config=text, vision_config=tower)
    shapes = published_shapes(*figures)
    assert parameters in (None, sum(np.prod(shape) for shape in shapes.values()))

    assert build_on_meta(claimed(str(folder)), shapes).decoder.width == figures[0]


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
    images, text = [picture(seed, size) for seed, size in enumerate(sizes)], "See <image> here."

    results = LLM(str(tmp_path), dtype="float32").generate(
        [{"prompt": text, "multi_modal_data": {"image": image}} for image in images],
        greedy(6, logprobs=0),
    )

    for image, result in zip(images, results, strict=True):
        inputs = own(text=text, images=[image], return_tensors="pt")
        tokens, scores = greedy_run(model, inputs, 6)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.outputs[0].token_ids == tokens
        assert logprobs_of(result.outputs[0]) == pytest.approx(chosen(tokens, scores), abs=0.002)
