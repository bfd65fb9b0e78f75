"""Phi-3-vision against goldens from Microsoft's code, published figures and transformers' parts."""

import json
import math
import re
import shutil
import tempfile
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from torch.nn import functional

from mmcore import LLM
from mmcore.plugin import ChatOptions, InvalidRequest, StartupError
from mmcore_phi3v.model import CropEncoder
from support.chats import greedy, image_part, logprobs_of, picture, say, user
from support.checkpoints import randomise
from support.families import IMAGES, assert_goldens_pass, build_on_meta, claimed, golden_cases
from support.serving import serving

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny"
CASES = golden_cases(TINY / "golden.json") + golden_cases(TINY / "golden_rope_crossing.json")
GOLDEN = {case["name"]: case for case in CASES}
STORED = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
PLACEHOLDER = STORED.token_to_id("<|image|>")
EMBED = "model.vision_embed_tokens"
TOWER = f"{EMBED}.img_processor.vision_model"

# The published dimensions. Only the rope factors' number is the published one.
FULL_SIZE = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "img_processor": {"name": "clip_vision_model", "image_dim_out": 1024, "num_img_tokens": 144},
    "rope_scaling": {"type": "su", "short_factor": [1.1] * 48, "long_factor": [30.0] * 48},
}
PHI_3 = {**FULL_SIZE, "sliding_window": 131072}
PHI_3_5 = {**FULL_SIZE, "sliding_window": 262144, "pad_token_id": 32000}


def published_shapes(text_layers=32, tower_layers=24):
    shapes = {
        "model.embed_tokens.weight": (32064, 3072),
        "model.norm.weight": (3072,),
        "lm_head.weight": (32064, 3072),
        f"{EMBED}.glb_GN": (1, 1, 4096),
        f"{EMBED}.sub_GN": (1, 1, 1, 4096),
        f"{TOWER}.embeddings.class_embedding": (1024,),
        f"{TOWER}.embeddings.patch_embedding.weight": (1024, 3, 14, 14),
        f"{TOWER}.embeddings.position_embedding.weight": (577, 1024),
    }
    biased = {
        f"{EMBED}.img_projection.0": (3072, 4096),
        f"{EMBED}.img_projection.2": (3072, 3072),
        f"{TOWER}.pre_layrnorm": (1024,),
        f"{TOWER}.post_layernorm": (1024,),
    }
    for layer in (f"{TOWER}.encoder.layers.{i}" for i in range(tower_layers)):
        biased |= {f"{layer}.self_attn.{x}_proj": (1024, 1024) for x in ("q", "k", "v", "out")}
        biased |= {f"{layer}.layer_norm{n}": (1024,) for n in (1, 2)}
        biased |= {f"{layer}.mlp.fc1": (4096, 1024), f"{layer}.mlp.fc2": (1024, 4096)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for layer in (f"model.layers.{i}" for i in range(text_layers)):
        shapes |= {
            f"{layer}.self_attn.qkv_proj.weight": (9216, 3072),
            f"{layer}.self_attn.o_proj.weight": (3072, 3072),
            f"{layer}.mlp.gate_up_proj.weight": (16384, 3072),
            f"{layer}.mlp.down_proj.weight": (3072, 8192),
            f"{layer}.input_layernorm.weight": (3072,),
            f"{layer}.post_attention_layernorm.weight": (3072,),
        }
    return shapes


def variant(folder, num_crops=16, **changes):
    """The tiny checkpoint's files without its weights. A change to None removes the key."""
    for file in TINY.glob("*token*.json"):
        shutil.copy(file, folder)
    edits = {"config.json": changes, "preprocessor_config.json": {"num_crops": num_crops}}
    for file, edit in edits.items():
        content = json.loads((TINY / file).read_text()) | edit
        (folder / file).write_text(json.dumps({k: v for k, v in content.items() if v is not None}))
    return str(folder)


def write_shards(folder, names, tensor_named, count):
    """Holds one shard in memory at a time."""
    files = {}
    for index in range(count):
        file, own = f"model-{index + 1:05}-of-{count:05}.safetensors", list(names)[index::count]
        save_file({name: tensor_named(name) for name in own}, Path(folder) / file)
        files |= dict.fromkeys(own, file)
    (Path(folder) / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def assert_is_golden(result, name):
    assert result.outputs[0].token_ids == GOLDEN[name]["output_token_ids"]
    assert logprobs_of(result.outputs[0]) == pytest.approx(
        GOLDEN[name]["output_logprobs"], abs=0.002
    )


@pytest.fixture(scope="module")
def phi():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def family():
    return claimed(str(TINY))


def planned(family, size, **settings):
    return family.plan_image(*size, family.image_options(settings=settings))


# Goldens


@pytest.mark.parametrize("flags", [[], ["--max-num-batched-tokens", "64"]])
def test_goldens_pass_through_the_server(flags):
    with serving(str(TINY), "--dtype", "float32", *flags) as server:
        assert server.http.get("/version").json()["graphs"]["decode"] == "captured"
        assert_goldens_pass(server, CASES)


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


@pytest.mark.parametrize("keep_embed_tokens", [True, False])
def test_shards_and_other_tensor_names_load(tmp_path, keep_embed_tokens):
    stored = load_file(TINY / "model.safetensors")
    tensors = {name.replace(".vision_model.", "."): tensor for name, tensor in stored.items()}
    tensors[f"{EMBED}.wte.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not keep_embed_tokens:
        del tensors["model.embed_tokens.weight"]
    write_shards(variant(tmp_path), tensors, tensors.get, 3)

    llm = LLM(str(tmp_path), dtype="float32")

    [result] = llm.chat(GOLDEN["wide_900x260"]["messages"], greedy(12, logprobs=0))
    assert_is_golden(result, "wide_900x260")


# Other dimensions, against transformers' Phi-3 decoder and CLIP tower


def reference_views(image, num_crops):
    """The padded image and its overview, from 0 to 255, by the published recipe."""
    portrait = image.width < image.height
    image = image.transpose(Image.Transpose.TRANSPOSE) if portrait else image
    aspect, columns = image.width / image.height, num_crops
    while columns * math.ceil(columns / aspect) > num_crops:
        columns -= 1
    image = image.resize((336 * columns, int(336 * columns / aspect)), Image.Resampling.BILINEAR)
    spare = -image.height % 336
    image = ImageOps.expand(image, (0, spare // 2, 0, spare - spare // 2), "white")
    image = image.transpose(Image.Transpose.TRANSPOSE) if portrait else image
    whole = torch.tensor(np.asarray(image)).permute(2, 0, 1).float()
    return whole, functional.interpolate(whole[None], (336, 336), mode="bicubic")[0]


def reference_rows(parts, view):
    """Unprojected rows, a token at a time."""
    mean = torch.tensor(transformers.image_utils.OPENAI_CLIP_MEAN)[:, None, None]
    std = torch.tensor(transformers.image_utils.OPENAI_CLIP_STD)[:, None, None]
    rows = []
    for strip in ((view / 255 - mean) / std).split(336, dim=1):
        states = parts.img_processor(torch.stack(strip.split(336, 2)), output_hidden_states=True)
        patches = states.hidden_states[-3][:, 1:].unflatten(1, (24, 24))
        for y in range(0, 24, 2):
            for crop in patches:
                rows += [crop[y : y + 2, x : x + 2].flatten() for x in range(0, 24, 2)]
            rows.append(parts.sub_GN.flatten())
    return rows


@pytest.mark.parametrize("order", ["sub_glb", "glb_sub"])
@torch.no_grad()
def test_other_dimensions_equal_transformers_across_the_rope_switch(tmp_path, order):
    image, question = picture(3, (150, 333)), "\nWhat is this?"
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


# Published figures and configs


@pytest.mark.parametrize("config", [PHI_3, PHI_3_5, PHI_3 | dict.fromkeys(list(FULL_SIZE)[:6])])
def test_published_configs_take_exactly_the_published_tensors(tmp_path, config):
    shapes, family = published_shapes(), claimed(variant(tmp_path, **config))
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (592, 4_146_621_440)

    build_on_meta(family, shapes)

    assert (family.claim.decoder.max_length, family.claim.decoder.regime_lengths) == (
        131072,
        [4096],
    )


def test_a_missing_tensor_is_named(tmp_path):
    shapes = published_shapes()
    del shapes[f"{EMBED}.sub_GN"]

    with pytest.raises(StartupError, match="sub_GN"):
        build_on_meta(claimed(variant(tmp_path, **PHI_3)), shapes)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"embd_layer": {"projection_cls": "linear"}}, "projection_cls"),
        ({"embd_layer": {"use_hd_transform": False}}, "use_hd_transform"),
        ({"embd_layer": {"hd_transform_order": "sub"}}, "hd_transform_order"),
        ({"img_processor": {"type_feature": "cls_patch"}}, "type_feature"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ({"rope_scaling": FULL_SIZE["rope_scaling"]}, "12 entries"),
        ({"rope_scaling": FULL_SIZE["rope_scaling"] | {"type": "yarn"}}, "yarn"),
        ({"num_crops": 0}, "num_crops"),
    ],
)
def test_unimplemented_options_are_refused(tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        claimed(variant(tmp_path, **changes))


def test_stop_tokens_are_found_by_name(family):
    assert family.stop_token_ids == set(
        map(STORED.token_to_id, ["</s>", "<|end|>", "<|endoftext|>"])
    )


# Images


@pytest.mark.parametrize("num_crops", [16, 4])
def test_token_counts_are_the_published_processors(tmp_path, family, num_crops):
    configured = claimed(variant(tmp_path, num_crops, **PHI_3))
    for row in json.loads((DATA / "token_counts.json").read_text()):
        size, expected = (row["width"], row["height"]), row[f"crops{num_crops}"]
        assert len(planned(configured, size).token_ids) == expected, size
        assert len(planned(family, size, num_crops=num_crops).token_ids) == expected, size


@settings(max_examples=25)
@given(size=st.tuples(st.integers(8, 900), st.integers(8, 900)), num_crops=st.integers(1, 16))
def test_pixels_follow_the_published_recipe(family, size, num_crops):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise)

    *crops, overview = family.cut_image(image, planned(family, size, num_crops=num_crops))

    whole, shrunk = (view.permute(1, 2, 0) for view in reference_views(image, num_crops))
    assert all(crop.dtype == np.uint8 for crop in crops)
    cells = [cell for strip in whole.split(336) for cell in strip.split(336, dim=1)]
    assert np.array_equal(np.stack(crops), torch.stack(cells).numpy())
    assert np.abs(overview - shrunk.numpy()).max() < 1e-3


@pytest.fixture(scope="module")
def on_meta(family):
    stored = load_file(TINY / "model.safetensors")
    return build_on_meta(family, {name: tensor.shape for name, tensor in stored.items()})


EDGES = st.integers(1, 8000) | st.integers(1, 40)


@settings(max_examples=25)
@given(size=st.tuples(EDGES, EDGES), num_crops=st.sampled_from([1, 4, 7, 16]))
@example((1, 1), 16)
@example((640, 1), 1)
@example((1, 8000), 16)
@example((8000, 1), 4)
@example((8000, 8000), 16)
def test_planned_and_produced_rows_agree_at_any_size(family, on_meta, size, num_crops):
    plan = planned(family, size, num_crops=num_crops)

    pieces = family.cut_image(Image.new("RGB", size), plan)

    assert {piece.shape for piece in pieces} == {(336, 336, 3)}
    encoded = [torch.empty(144, 96, dtype=torch.bfloat16, device="meta") for _ in pieces]
    assert len(family.merge(on_meta, plan, encoded)) == len(plan.token_ids)


@pytest.mark.parametrize(
    ("configured", "flag", "tokens"), [(16, None, 2653), (4, None, 781), (4, 7, 1249)]
)
def test_no_image_costs_more_than_the_dummy(tmp_path, configured, flag, tokens):
    settings = flag and {"num_crops": flag}
    family = claimed(variant(tmp_path, configured), mm_processor_kwargs=settings)
    [dummy] = family.dummy_images()
    worst, edges = planned(family, dummy.size), [*range(1, 30), *range(30, 8001, 331)]

    plans = [planned(family, (width, height)) for width in edges for height in edges]

    assert len(worst.token_ids) == tokens == max(len(plan.token_ids) for plan in plans)
    assert len(worst.pieces) == max(len(plan.pieces) for plan in plans)
    assert {piece for plan in plans for piece in plan.pieces} == set(worst.pieces)


@pytest.mark.parametrize("size", [(1, 1), (640, 1), (1, 8000), (900, 700)])
def test_low_detail_is_one_crop_and_the_overview(phi, size):
    [result] = phi.chat([user(image_part(picture(size=size), detail="low"))], greedy(2))

    assert result.prompt_token_ids.count(PLACEHOLDER) == 2 * 144 + 1 + 2 * 12
    assert len(result.outputs[0].token_ids) == 2


@pytest.mark.parametrize("value", [0, -1, 257, 4.0, "4", True, None, [4]])
def test_a_bad_num_crops_is_refused(family, value):
    with pytest.raises(InvalidRequest, match="num_crops must be"):
        planned(family, (50, 50), num_crops=value)


def test_the_placeholder_is_an_embedding_row_whatever_the_tokenizer(tmp_path):
    family = claimed(variant(tmp_path, vocab_size=PLACEHOLDER))

    assert max(planned(family, (50, 50)).token_ids) < PLACEHOLDER


# Prompts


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
        images = {"image": [picture(seed) for seed in seeds]}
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
        phi.generate({"prompt": prompt, "multi_modal_data": {"image": picture()}}, greedy())


def test_a_huge_token_id_is_refused(phi):
    with pytest.raises(InvalidRequest):
        phi.generate([1, 2**40], greedy())


# Sixteen-bit types and memory


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_near_the_golden(dtype):
    case, red = GOLDEN["wide_900x260"], Image.new("RGB", (512, 512), "red")
    chats = [case["messages"], [say("system", "Be brief."), user(red, "Colour?")]]

    wide, plain = LLM(str(TINY), dtype=dtype).chat(chats, greedy(4, logprobs=5))

    first = wide.outputs[0].logprobs[0][case["output_token_ids"][0]].logprob
    assert first == pytest.approx(case["output_logprobs"][0], abs=0.15)
    assert np.isfinite(logprobs_of(plain.outputs[0])).sum() == 4


def test_the_encoders_peak_memory_in_half_is_the_same_at_128k_as_at_4k(monkeypatch):
    encode, peaks = CropEncoder.__call__, []

    def measured(self, crops):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
            rows = yield from encode(self, crops)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        peaks[-1].append(max(accumulate(e.nbytes() for e in events if e.name() == "[memory]")))
        return rows

    monkeypatch.setattr(CropEncoder, "__call__", measured)
    for context in (4096, 131072):
        peaks.append([])
        LLM(str(TINY), dtype="half", max_model_len=context)

    assert max(peaks[0]) == max(peaks[1]) > 336 * 336 * 3


def serve_at_published_width(text_layers, tower_layers):
    """Returns the engine's peak memory once it is ready, and the weights' size, in bytes."""
    shapes = published_shapes(text_layers, tower_layers)
    generator = torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1_000_003, generator=generator)).bfloat16()  # a prime: rows differ

    def generated(name):
        if "norm" in name and name.endswith("weight"):
            return torch.ones(shapes[name], dtype=torch.bfloat16)
        size = math.prod(shapes[name])
        return noise.repeat(size // len(noise) + 1)[:size].view(shapes[name])

    tower = FULL_SIZE["img_processor"] | {"num_hidden_layers": tower_layers}
    config = PHI_3_5 | {"num_hidden_layers": text_layers, "img_processor": tower}
    with tempfile.TemporaryDirectory() as folder:
        write_shards(variant(Path(folder), 4, **config), shapes, generated, 11)
        with serving(folder) as server:
            threads = Path(f"/proc/{server.process.pid}/task").glob("*/children")
            [engine] = [
                Path("/proc", child)
                for thread in threads
                for child in thread.read_text().split()
                if b"engine_main" in Path("/proc", child, "cmdline").read_bytes()
            ]
            peak = 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", (engine / "status").read_text())[1])
            response = server.chat([user(picture(size=(629, 422)), "What is this?")], logprobs=True)

    assert response.is_success, response.text
    [choice] = response.json()["choices"]
    assert response.json()["prompt_token_ids"].count(PLACEHOLDER) == 757
    assert np.isfinite([entry["logprob"] for entry in choice["logprobs"]["content"]]).sum() == 8
    return peak, 2 * sum(map(math.prod, shapes.values()))


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's VmHWM")
def test_full_size_starts_with_no_flags_within_a_fifth_more_than_its_weights():
    peak, weights = serve_at_published_width(text_layers=32, tower_layers=24)

    print(f"peak {peak / 2**30:.2f} GiB for {weights / 2**30:.2f} GiB of weights")
    assert peak < 1.2 * weights
