"""Published sizes, tiling, and a checkpoint of other dimensions against transformers."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import (
    MllamaConfig,
    MllamaForConditionalGeneration,
    MllamaImageProcessorPil,
    MllamaProcessor,
    PreTrainedTokenizerFast,
)

from mmcore import LLM
from mmcore.plugin import ImageOptions, StartupError
from mmcore.testing import (
    BoundPlugin,
    greedy,
    logprobs_of,
    message,
    random_image,
)

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny"
SIDES = st.one_of(st.integers(1, 8000), st.integers(1, 150))


def family_of(folder, text=(), vision=(), images=()):
    """Keys left out take transformers' defaults, which but for the tile size are the 11B's."""
    vision = {"image_size": 560, **dict(vision)}
    config = {"model_type": "mllama", "text_config": dict(text), "vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(dict(images)))
    return BoundPlugin(folder, tokenizer=str(TINY))


def published_shapes(width, mlp, layers):
    vision = {
        "class_embedding": [1280],
        "patch_embedding.weight": [1280, 3, 14, 14],
        "gated_positional_embedding.gate": [1],
        "gated_positional_embedding.embedding": [1601, 1280],
        "gated_positional_embedding.tile_embedding.weight": [9, 8197120],
    }
    for when in ("pre", "post"):
        vision[f"{when}_tile_positional_embedding.gate"] = [1]
        vision[f"{when}_tile_positional_embedding.embedding.weight"] = [9, 5120]
        vision |= {f"layernorm_{when}.{part}": [1280] for part in ("weight", "bias")}
    norms = ("input_layernorm", "post_attention_layernorm")
    local = {f"self_attn.{x}_proj.weight": [1280, 1280] for x in "qkvo"}
    local |= {f"{norm}.{part}": [1280] for norm in norms for part in ("weight", "bias")}
    local |= {"mlp.fc1.weight": [5120, 1280], "mlp.fc1.bias": [5120]}
    local |= {"mlp.fc2.weight": [1280, 5120], "mlp.fc2.bias": [1280]}
    gated = {**local, "gate_attn": [1], "gate_ffn": [1]}
    for stack, count, own in (("transformer", 32, local), ("global_transformer", 8, gated)):
        vision |= {f"{stack}.layers.{i}.{n}": s for i in range(count) for n, s in own.items()}

    text = {"embed_tokens.weight": [128264, width], "norm.weight": [width]}
    for i in range(layers):
        kind = "cross_attn" if i % 5 == 3 else "self_attn"
        own = {f"{kind}.{x}_proj.weight": [1024 if x in "kv" else width, width] for x in "qkvo"}
        own |= {f"{norm}.weight": [width] for norm in norms}
        own |= {f"mlp.{x}_proj.weight": [mlp, width] for x in ("gate", "up")}
        own["mlp.down_proj.weight"] = [width, mlp]
        if kind == "cross_attn":
            own |= {f"cross_attn.{x}_norm.weight": [128] for x in "qk"}
            own |= {f"cross_attn_{x}_gate": [1] for x in ("attn", "mlp")}
        text |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
    return {
        **{f"vision_model.{name}": shape for name, shape in vision.items()},
        **{f"language_model.model.{name}": shape for name, shape in text.items()},
        "language_model.lm_head.weight": [128256, width],
        "multi_modal_projector.weight": [width, 7680],
        "multi_modal_projector.bias": [width],
    }


NINETY_B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 100,
    "num_attention_heads": 64,
    "cross_attention_layers": list(range(3, 100, 5)),
}


@pytest.mark.parametrize(
    ("text", "sizes", "tensors", "parameters"),
    [
        ({}, (4096, 14336, 40), 906, 10_670_220_835),
        (NINETY_B, (8192, 28672, 100), 1494, 88_593_355_323),
    ],
    ids=["11B", "90B"],
)
def test_published_sizes_take_exactly_their_tensors(tmp_path, text, sizes, tensors, parameters):
    shapes = published_shapes(*sizes)
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (tensors, parameters)

    family_of(tmp_path, text).build_on_meta(shapes)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"text": {"cross_attention_layers": []}}, "cross_attention_layers"),
        ({"vision": {"image_size": [560, 280]}}, "image_size"),
        ({"vision": {"num_channels": 1}}, "num_channels"),
        ({"vision": {"intermediate_layers_indices": [33]}}, "intermediate_layers_indices"),
        ({"vision": {"supported_aspect_ratios": [[1, 1]]}}, "supported_aspect_ratios"),
        ({"images": {"size": {"height": 448, "width": 448}}}, "size"),
        ({"images": {"max_image_tiles": 6}}, "max_image_tiles"),
        ({"images": {"do_pad": False}}, "do_pad"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(StartupError, match=f"needs .*{named}"):
        family_of(tmp_path, **changes)


def test_tile_grids_equal_the_references_at_the_published_size(tmp_path):
    family = family_of(tmp_path)
    for case in json.loads((DATA / "tile_grids.json").read_text()):
        plan = family.plan_image(*case["size"])

        assert list(plan.layout.grid) == case["grid"], case
        assert family.claim.config.grids.index(plan.layout.grid) + 1 == case["id"], case
        assert (len(plan.token_ids), plan.cross_rows) == (1, 1601 * math.prod(case["grid"]))


# A checkpoint unlike the tiny one, written by transformers: six tiles of 5x5 patches.
TILE, TILES, TAPS = 35, 6, [4, 1, 2]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mllama")
    torch.manual_seed(0)
    grids = [[r, c] for r in range(1, 7) for c in range(1, 7) if r * c <= TILES]
    config = MllamaConfig(
        image_token_index=768,
        text_config={
            "vocab_size": 768,
            "hidden_size": 72,
            "intermediate_size": 100,
            "num_hidden_layers": 5,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "cross_attention_layers": [0, 2, 4],
            "bos_token_id": 512,
            "eos_token_id": 513,
            "pad_token_id": 516,
        },
        vision_config={
            "hidden_size": 30,
            "intermediate_size": 44,
            "attention_heads": 3,
            "num_hidden_layers": 4,
            "num_global_layers": 1,
            "image_size": TILE,
            "patch_size": 7,
            "norm_eps": 0.01,
            "max_num_tiles": TILES,
            "supported_aspect_ratios": grids,
            "intermediate_layers_indices": TAPS,
            "vision_output_dim": 120,
        },
    )
    model = MllamaForConditionalGeneration(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        tensor.normal_(1 if is_gain else 0.7 if tensor.numel() == 1 else 0, 0.15)
    model.save_pretrained(folder, max_shard_size="300KB")
    images = MllamaImageProcessorPil(
        size={"height": TILE, "width": TILE},
        max_image_tiles=TILES,
        image_mean=[0.3, 0.5, 0.6],
        rescale_factor=1 / 200,
        resample=3,
    )
    processor = MllamaProcessor(images, PreTrainedTokenizerFast.from_pretrained(TINY))
    processor.save_pretrained(folder)
    shutil.copy(TINY / "chat_template.jinja", folder)
    # This transformers taps a layer's output, and Meta's code its input.
    model.model.vision_model.intermediate_layers_indices = [tap - 1 for tap in TAPS]
    llm = LLM(str(folder), dtype="float32", max_num_batched_tokens=16)
    return llm, model, processor, BoundPlugin(folder)


@pytest.fixture(scope="module")
def built(other):
    *_, family = other
    return family, family.build_model()


def reference_logprobs(model, inputs, token_ids):
    """Each position's logprobs, with Meta's rule: no attention before the first image."""
    first = token_ids.index(768)
    mask = inputs["cross_attention_mask"]
    mask = mask[:, torch.arange(len(token_ids)).clamp(max=mask.shape[1] - 1)]

    def silence(module, arguments, output):
        output[0][:, :first] = 0

    layers = model.model.language_model.layers
    hooks = [layers[i].cross_attn.register_forward_hook(silence) for i in (0, 2, 4)]
    pixels = {key: inputs[key] for key in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}
    logits = model(torch.tensor([token_ids]), cross_attention_mask=mask, **pixels).logits
    for hook in hooks:
        hook.remove()
    return logits[0].log_softmax(-1)


def test_other_dimensions_equal_transformers(other):
    llm, model, processor, _ = other
    sizes = [(20, 9), (100, 60), (30, 200), (640, 1), (1, 1), (60, 60)]
    a, b, c, d, e, f = (random_image(seed, size) for seed, size in enumerate(sizes))
    turns = [
        ["Look closely.", b, "What is this?"],
        [a, "and then the river", c, "Which colour is the largest one?"],
        ["First", d, e, f, "those, and now", b, b],
    ]

    results = llm.chat([[message("user", *parts)] for parts in turns], greedy(8, logprobs=0))

    for parts, result in zip(turns, results, strict=True):
        images = [part for part in parts if not isinstance(part, str)]
        inputs = processor(
            images=[images], text=result.prompt, add_special_tokens=False, return_tensors="pt"
        )
        prompt, [output] = inputs["input_ids"][0].tolist(), result.outputs
        expected = reference_logprobs(model, inputs, prompt + output.token_ids)
        best = expected[len(prompt) - 1 : -1].max(-1)
        assert result.prompt_token_ids == prompt
        assert output.token_ids == best.indices.tolist()
        assert logprobs_of(output) == pytest.approx(best.values.tolist(), abs=2e-4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(width=st.integers(4, 400), height=st.integers(4, 400))
def test_pixels_equal_the_processors(other, width, height):
    _, _, processor, family = other
    image = random_image(size=(width, height))
    expected = processor.image_processor([[image]], do_rescale=False, do_normalize=False)

    [pixels] = family.cut_image(image, family.plan_image(width, height))

    tiles = pixels.reshape(-1, TILE, TILE, 3).transpose(0, 3, 1, 2)
    assert [[len(tiles)]] == expected["num_tiles"]
    np.testing.assert_array_equal(tiles, expected["pixel_values"][0, 0, : len(tiles)])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(width=SIDES, height=SIDES, low=st.booleans())
@example(width=1, height=1, low=False)
@example(width=640, height=1, low=False)
@example(width=1, height=8000, low=False)
@example(width=8000, height=8000, low=False)
def test_planned_rows_are_produced_and_never_exceed_the_dummys(built, width, height, low):
    family, model = built
    [dummy] = (family.plan_image(*image.size) for image in family.dummy_images())
    plan = family.plan_image(width, height, ImageOptions(low_detail=low))

    [pixels] = family.cut_image(Image.new("RGB", (width, height)), plan)
    encoded = family.encode(model, [pixels])

    assert len(family.merge(model, plan, encoded)) == plan.pieces[0].rows
    assert plan.cross_rows <= (26 if low else dummy.cross_rows)
    assert plan.pieces[0].cost <= dummy.pieces[0].cost


def test_low_detail_equals_the_image_shrunk_to_one_tile(other):
    image = random_image(size=(140, 80))
    chats = [[message("user", image, detail="low")], [message("user", image.resize((35, 20), 3))]]

    low, shrunk = (r.outputs[0] for r in other[0].chat(chats, greedy(logprobs=0)))

    assert logprobs_of(low) == pytest.approx(logprobs_of(shrunk), abs=1e-4)
