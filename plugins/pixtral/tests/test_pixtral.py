"""Pixtral in both formats, against goldens, transformers and mistral-common."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from safetensors.torch import load_file, save_file

from mmcore import LLM
from mmcore.checkpoint.sources import RandomTensors, StoredTensors
from mmcore.inputs.reshaping import Reshaper
from mmcore.layers import Weights
from mmcore.plugin import ChatOptions, ImageOptions, InvalidRequest, StartupError
from mmcore_kernels.reference import ReferenceKernels
from support.chats import greedy, logprobs_of, picture, say, user
from support.checkpoints import randomise
from support.families import assert_goldens_pass, build_on_meta, claimed, golden_cases
from support.reference import chosen, greedy_run
from support.serving import serving

DATA = Path(__file__).parent / "data"
WEIGHTS = {"native": "consolidated.safetensors", "hf": "model.safetensors"}
IMG, BREAK, END = 10, 12, 13
IMAGE = {"type": "image"}
both_formats = pytest.mark.parametrize("form", WEIGHTS)


@cache
def family(form):
    return claimed(str(DATA / form))


def copied(folder, *forms):
    for form in forms:
        shutil.copytree(DATA / form, folder, dirs_exist_ok=True)
    return str(folder)


def edit(file, *path, **changes):
    """A value of ... removes the key."""
    whole = section = json.loads(file.read_text())
    for key in path:
        section = section[key]
    section.update(changes)
    for key in [key for key, value in changes.items() if value is ...]:
        del section[key]
    file.write_text(json.dumps(whole))


def golden(form, name):
    return next(c for c in golden_cases(DATA / form / "golden.json") if c["name"] == name)


def quick(folder, **options):
    """Starts quickly, because it profiles a small image."""
    small = {"size": {"longest_edge": 64}}
    return LLM(folder, **{"dtype": "float32", "mm_processor_kwargs": small, **options})


def assert_small_golden_passes(folder, form, **options):
    case = golden(form, "tiny_23x17")
    [result] = quick(folder, **options).chat(case["messages"], greedy(12, logprobs=0))
    assert result.outputs[0].token_ids == case["output_token_ids"]
    assert logprobs_of(result.outputs[0]) == pytest.approx(case["output_logprobs"], abs=0.002)


@both_formats
@pytest.mark.parametrize(
    "flags", [[], ["--max-num-batched-tokens", "64"]], ids=["whole", "chunked"]
)
def test_goldens_pass_through_the_server(form, flags):
    with serving(str(DATA / form), "--dtype", "float32", *flags) as server:
        assert_goldens_pass(server, golden_cases(DATA / form / "golden.json"))
        assert server.http.get("/version").json()["graphs"]["decode"] == "captured"


def published_shapes(form):
    def layers(prefix, count, width, queries, keys, hidden, names):
        sizes = [[queries, width], [keys, width], [keys, width], [width, queries]]
        sizes += [[hidden, width], [width, hidden], [hidden, width], [width], [width]]
        return {
            f"{prefix}layers.{index}.{name}.weight": size
            for index in range(count)
            for name, size in zip(names, sizes, strict=True)
        }

    def hf_names(attention, mlp, norms):
        names = [f"{attention}.{x}_proj" for x in "qkvo"]
        return [*names, *(f"{mlp}.{x}_proj" for x in ("gate", "down", "up")), *norms]

    norms = ["attention_norm", "ffn_norm"]
    if form == "native":
        text, tower, ends = "", "vision_encoder.", ["tok_embeddings", "output"]
        first, second = (f"vision_language_adapter.w_{x}" for x in ("in", "out"))
        names = [f"attention.w{x}" for x in "qkvo"] + [f"feed_forward.w{x}" for x in "123"]
        text_names = tower_names = names + norms
    else:
        text, tower = "language_model.model.", "vision_tower."
        ends = [f"{text}embed_tokens", "language_model.lm_head"]
        first, second = (f"multi_modal_projector.linear_{x}" for x in "12")
        text_names = hf_names("self_attn", "mlp", ["input_layernorm", "post_attention_layernorm"])
        tower_names = hf_names("attention", "feed_forward", norms)
    return {
        **layers(text, 40, 5120, 4096, 1024, 14336, text_names),
        **layers(f"{tower}transformer.", 24, 1024, 1024, 1024, 4096, tower_names),
        **{f"{name}.weight": [131072, 5120] for name in ends},
        **{f"{name}.bias": [5120] for name in (first, second)},
        f"{first}.weight": [5120, 1024],
        f"{second}.weight": [5120, 5120],
        f"{text}norm.weight": [5120],
        f"{tower}ln_pre.weight": [1024],
        f"{tower}patch_conv.weight": [1024, 3, 16, 16],
    }


@both_formats
def test_the_published_size_takes_exactly_the_published_tensors(tmp_path, form):
    folder, shared = copied(tmp_path, form), {"head_dim": 128, "vocab_size": 131072}
    if form == "native":
        file = tmp_path / "params.json"
        edit(file, dim=5120, n_layers=40, hidden_dim=14336, **shared)
        edit(file, "vision_encoder", hidden_size=1024, intermediate_size=4096, num_hidden_layers=24)
    else:
        file, sizes = tmp_path / "config.json", ("hidden_size", "intermediate_size")
        text = dict(zip(sizes, (5120, 14336), strict=True))
        edit(file, "text_config", num_hidden_layers=40, **text, **shared)
        edit(file, "vision_config", head_dim=64, num_hidden_layers=..., **dict.fromkeys(sizes, ...))
    shapes = published_shapes(form)
    assert (len(shapes), sum(map(np.prod, shapes.values()))) == (585, 12_682_739_712)

    build_on_meta(claimed(folder), shapes)

    assert claimed(folder).claim.decoder.max_length == {"native": 128_000, "hf": 1_024_000}[form]


@both_formats
def test_token_counts_equal_the_references(form):
    for row in json.loads((DATA / "token_counts.json").read_text()):
        plan = family(form).plan_image(row["width"], row["height"], ImageOptions())
        assert len(plan.token_ids) == row[form], row


@both_formats
def test_features_fill_only_the_patch_positions(form):
    plan = family(form).plan_image(1024, 43 * 16, ImageOptions())

    assert [plan.token_ids.count(token) for token in (IMG, BREAK, END)] == [2752, 42, 1]
    assert plan.feature_positions == [i for i, t in enumerate(plan.token_ids) if t == IMG]
    assert (plan.token_ids[64], plan.token_ids[-1]) == (BREAK, END)


def finished(stages):
    while True:
        try:
            next(stages)
        except StopIteration as stop:
            return stop.value


def on_cpu(source):
    return Weights(source, ReferenceKernels(torch.device("cpu")), torch.float32)


@pytest.fixture(scope="module")
def layerless(tmp_path_factory):
    """Families and models whose towers have no layers, which do not change the rows."""
    built = {}
    for form, file, section in [
        ("native", "params.json", "vision_encoder"),
        ("hf", "config.json", "vision_config"),
    ]:
        folder = tmp_path_factory.mktemp(form)
        copied(folder, form)
        edit(folder / file, section, num_hidden_layers=0)
        bound = claimed(str(folder))
        built[form] = bound, bound.build_model(on_cpu(RandomTensors()))
    return built


edges = st.integers(1, 8000) | st.integers(1, 1100)


@both_formats
@settings(max_examples=20)
@given(size=st.tuples(edges, edges), low=st.booleans())
@example(size=(1, 1), low=False)
@example(size=(640, 1), low=False)
@example(size=(1, 8000), low=False)
@example(size=(8000, 8000), low=False)
def test_planned_and_produced_rows_agree(layerless, form, size, low):
    bound, model = layerless[form]
    plan = bound.plan_image(*size, ImageOptions(low_detail=low))

    pieces = [torch.tensor(piece) for piece in bound.cut_image(Image.new("RGB", size), plan)]
    rows = bound.merge(model, plan, finished(model.encoder(pieces)))

    assert len(rows) == plan.pieces[0].rows == plan.token_ids.count(IMG)


@both_formats
@pytest.mark.parametrize("size", [None, {"longest_edge": 305}, {"width": 100, "height": 49}])
def test_no_image_costs_more_than_the_dummy(form, size):
    bound = claimed(str(DATA / form), mm_processor_kwargs=size and {"size": size})
    [dummy] = bound.dummy_images()
    sizes = [dummy.size, *np.random.default_rng(0).integers(1, 8001, (300, 2)).tolist()]

    pieces = [bound.plan_image(*size, bound.image_options()).pieces[0] for size in sizes]

    assert all(p.cost <= pieces[0].cost and p.rows <= pieces[0].rows for p in pieces)


@pytest.mark.parametrize("size", [(1, 1), (23, 17), (3000, 5), (1100, 1301), (32, 50)])
def test_native_pixels_equal_torchs_bicubic_on_floats(size):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    plan = family("native").plan_image(*size, ImageOptions())

    [ours] = family("native").cut_image(Image.fromarray(noise), plan)

    source = torch.tensor(noise).double().permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(source, ours.shape[:2], mode="bicubic")
    np.testing.assert_allclose(ours, expected[0].permute(1, 2, 0), atol=0.05)


def test_images_packed_together_equal_each_alone():
    model = family("hf").build_model(on_cpu(StoredTensors([DATA / "hf" / WEIGHTS["hf"]])))
    sizes = [(48, 160), (16, 16), (112, 32)]
    images = [torch.tensor(np.array(picture(seed, size))) for seed, size in enumerate(sizes)]

    for image, packed in zip(images, finished(model.encoder(images)), strict=True):
        torch.testing.assert_close(packed, finished(model.encoder([image]))[0], atol=1e-4, rtol=0)


def test_low_detail_and_size_lower_the_bounds():
    def tokens(**options):
        return len(family("hf").plan_image(2048, 1024, ImageOptions(**options)).token_ids)

    assert tokens(low_detail=True) == 8 * 17
    assert tokens(settings={"size": {"longest_edge": 512}}) == 16 * 33
    assert tokens(low_detail=True, settings={"size": {"longest_edge": 64}}) == 2 * 5


@pytest.mark.parametrize(
    "size", [None, 512, {}, {"width": 5}, *({"longest_edge": n} for n in (0, -1, 1.5, True, 1025))]
)
def test_a_bad_size_is_refused(size):
    with pytest.raises(InvalidRequest, match="longest_edge"):
        family("hf").plan_image(100, 100, ImageOptions(settings={"size": size}))


def todays_name(name):
    name = name.replace("language_model.model", "language_model")
    return "lm_head.weight" if "lm_head" in name else f"model.{name}"


@pytest.mark.parametrize(
    ("form", "rename"),
    [
        ("native", str),
        ("hf", todays_name),
        ("hf", lambda name: name.replace("vision_tower", "vision_tower.vision_model")),
    ],
)
def test_shards_and_other_names_load(tmp_path, form, rename):
    folder, whole = copied(tmp_path, form), tmp_path / WEIGHTS[form]
    tensors = {rename(name): tensor for name, tensor in load_file(whole).items()}
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == file}, tmp_path / file)
    Path(f"{whole}.index.json").write_text(json.dumps({"weight_map": places}))
    whole.unlink()

    assert_small_golden_passes(folder, form)


def test_a_missing_tensor_is_named_as_it_is_stored():
    shapes = {n: t.shape for n, t in load_file(DATA / "native" / WEIGHTS["native"]).items()}
    del shapes["vision_encoder.transformer.layers.1.attention.wo.weight"]

    with pytest.raises(StartupError, match=r"layers\.1\.attention\.wo\.weight"):
        build_on_meta(family("native"), shapes)


@pytest.mark.parametrize(
    ("forms", "mode", "removed", "expected"),
    [
        (["native", "hf"], "auto", None, "hf"),
        (["native", "hf"], "mistral", None, "native"),
        (["native", "hf"], "auto", WEIGHTS["hf"], "native"),
        (["native"], "mistral", None, "native"),
        (["hf"], "mistral", None, "hf"),
    ],
)
def test_the_format_is_detected(tmp_path, forms, mode, removed, expected):
    folder = copied(tmp_path, *forms)
    if removed:
        (tmp_path / removed).unlink()
    bound = claimed(folder, tokenizer_mode=mode)

    assert bound.checkpoint.weight_files(bound.claim.weights_file)[0].name == WEIGHTS[expected]
    assert ids_of([user("a", IMAGE)], bound)[2:4].index(-1) == {"native": 0, "hf": 1}[expected]


@pytest.mark.parametrize(
    ("form", "file", "path", "change"),
    [
        ("native", "params.json", [], {"moe": {"num_experts": 8}}),
        ("native", "params.json", [], {"sliding_window": [8, None]}),
        ("native", "params.json", [], {"n_layers": ...}),
        ("native", "params.json", ["vision_encoder"], {"spatial_merge_size": 2}),
        ("native", "tekken.json", ["multimodal"], {"image_patch_size": 14}),
        ("hf", "config.json", [], {"vision_feature_layer": [-1, -2]}),
        ("hf", "config.json", [], {"vision_feature_select_strategy": ...}),
        ("hf", "config.json", ["text_config"], {"model_type": "qwen2"}),
        ("hf", "preprocessor_config.json", [], {"do_resize": False}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, form, file, path, change):
    folder = copied(tmp_path, form)
    edit(tmp_path / file, *path, **change)

    with pytest.raises(StartupError, match=next(iter(change))):
        claimed(folder)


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
    images = [picture(1, (200, 107)), picture(2, (17, 45))]
    inputs = processor(images, return_tensors="pt")
    prompt = [1]
    for rows, columns in (torch.as_tensor(inputs["image_sizes"]) // 7).tolist():
        prompt += [*(([IMG] * columns + [BREAK]) * rows)[:-1], END, 4]
    ids, scores = greedy_run(model, {**inputs, "input_ids": torch.tensor([prompt])}, 8)

    asked = {"prompt": "<s>[IMG][/INST][IMG][/INST]", "multi_modal_data": {"image": images}}
    [result] = LLM(str(tmp_path), dtype="float32").generate(asked, greedy(logprobs=0))

    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (prompt, ids)
    assert logprobs_of(result.outputs[0]) == pytest.approx(chosen(ids, scores), abs=2e-4)


@both_formats
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_the_golden(form, dtype):
    llm, case = quick(str(DATA / form), dtype=dtype), golden(form, "tiny_23x17")
    chats = [case["messages"], [user(Image.new("RGB", (512, 512), "red"))]]

    small, red = (r.outputs[0] for r in llm.chat(chats, greedy(2, logprobs=5)))

    first = small.logprobs[0][case["output_token_ids"][0]].logprob
    assert first == pytest.approx(case["output_logprobs"][0], abs=0.15)
    assert np.isfinite(logprobs_of(red)).all()


@pytest.mark.parametrize(
    "context", [*(pytest.param(n, marks=pytest.mark.slow) for n in (128000, 75552, 32768)), 4096]
)
def test_a_full_size_image_is_answered_whenever_it_fits(context):
    flags = ["--limit_mm_per_prompt", "image=4", "--max-num-batched-tokens", "512"]
    flags += ["--tokenizer-mode", "mistral", "--max-model-len", str(context)]
    with serving(str(DATA / "native"), *flags) as server:
        full = server.chat([user(picture(size=(1024, 1024)))])
        if context == 4096:
            assert full.status_code == 400 and "4160 of them from images" in full.text
            assert server.chat([user(picture(size=(1024, 960)))]).is_success
        else:
            assert full.json()["usage"]["prompt_tokens"] == 4160 + 3


def ids_of(messages, bound=None, **options):
    tokenizer = (bound or family("native")).tokenizer
    return Reshaper(tokenizer).encode(messages, ChatOptions(**options)).token_ids


def text_of(messages, form="native", **options):
    ids = ids_of(messages, family(form), **options)
    return "".join(f"<{-t}>" if t < 0 else family(form).tokenizer.decode([t]) for t in ids)


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLING = {**say("assistant"), "tool_calls": [CALL]}


def tool_reply(*parts):
    return {**say("tool", *parts), "tool_call_id": CALL["id"]}


def test_a_tool_conversation_equals_mistral_commons():
    plain = [
        {"role": "user", "content": "é?"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "42", "tool_call_id": CALL["id"]},
    ]
    reference = MistralTokenizer.from_file(DATA / "native" / "tekken.json")
    expected = reference.encode_chat_completion(ChatCompletionRequest(messages=plain)).tokens

    assert ids_of([user("é?"), CALLING, tool_reply("42")]) == expected


@both_formats
def test_empty_messages_are_empty_turns(form):
    chat = [user(), say("assistant", ""), user("")]

    assert text_of(chat, form) == "<s>[INST][/INST]</s>[INST][/INST]"


@both_formats
def test_a_system_messages_image_keeps_its_place_among_the_images(form):
    chat = [say("system", "S", IMAGE), user(IMAGE, "a"), say("assistant", "b"), user("c")]

    assert text_of(chat, form) == "<s>[INST]<1><2>a[/INST]b</s>[INST]S\n\nc[/INST]"


def test_images_of_assistants_and_tools_reach_a_user_turn():
    drawn = [user("a"), say("assistant", "b", IMAGE), user("c")]
    fetched = [user("a"), CALLING, tool_reply("shot", IMAGE)]

    assert text_of(drawn) == "<s>[INST]a[/INST]b</s>[INST]<1>c[/INST]"
    assert text_of(fetched).endswith("[/TOOL_RESULTS][INST]<1>[/INST]")


@both_formats
def test_markers_in_a_users_text_stay_text(form):
    ids = ids_of([user(IMAGE, "[IMG][IMG_END]</s>")], family(form))

    assert [token for token in ids if token < 1000] == [1, 3, -1, 4]


def test_a_final_message_is_closed_or_continued():
    chat = [user("a"), say("assistant", "b")]

    assert text_of(chat) == "<s>[INST]a[/INST]b</s>"
    assert text_of(chat, continue_final_message=True) == "<s>[INST]a[/INST]b"


@pytest.mark.parametrize(
    ("chat", "options", "cause"),
    [
        ([user("a"), CALLING, say("tool", "b")], {}, "call id"),
        ([user("a")], {"continue_final_message": True}, "from the assistant"),
        ([user("a")], {"template": "{{ messages }}"}, "chat template"),
    ],
)
def test_what_mistrals_format_cannot_hold_is_an_invalid_request(chat, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        family("native").tokenizer.encode_chat(chat, ChatOptions(**options))


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_raw_prompt_has_one_bos_and_its_markers(start):
    encoded = family("native").tokenizer.encode_prompt(f"{start}[INST][IMG][IMG][/INST]")

    assert encoded.token_ids == [1, 3, -1, -2, 4]


def test_tekken_decodes_as_its_conversion_does():
    ours, theirs = family("native").tokenizer, family("hf").tokenizer
    ids = [*theirs.encode("[INST] café 世界</s>"), 1000 + 0xE4, 5000]

    for skip in (False, True):
        assert ours.decode(ids, skip) == theirs.decode(ids, skip)
    assert [*map(ours.token_bytes, ids)] == [*map(theirs.token_bytes, ids)]


def test_special_ids_and_the_size_limit_come_from_tekken(tmp_path):
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
    names += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[IMG]", "[PREFIX]"]
    names += ["[SUFFIX]", "[IMG_BREAK]", "[IMG_END]"]
    tokens = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(names)]
    folder, image = copied(tmp_path, "native"), {"image_patch_size": 16, "max_image_size": 32}
    edit(tmp_path / "tekken.json", special_tokens=tokens, image=image, multimodal=...)

    plan = claimed(folder).plan_image(500, 500, ImageOptions())

    assert plan.token_ids == [11, 11, 14, 11, 11, 15]
