"""Tensor names, published sizes, and the configs that are refused."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from llava_next_checkpoints import TINY, assert_golden, llama, update
from mmcore import LLM
from mmcore.plugin import StartupError
from mmcore.testing import (
    BoundPlugin,
)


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
        family.build_on_meta({n: s for n, s in shapes.items() if s})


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
        BoundPlugin(folder)


def test_grids_of_partial_tiles_are_refused(folder):
    for file in ("config.json", "preprocessor_config.json"):
        update(folder / file, image_grid_pinpoints=[[336, 500]])

    with pytest.raises(StartupError, match="multiple of 336"):
        BoundPlugin(folder)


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

    assert BoundPlugin(folder).build_on_meta(shapes).decoder.width == figures[0]
