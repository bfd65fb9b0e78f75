"""The tiny checkpoint, its goldens from Microsoft's code, and the published sizes."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from safetensors.torch import save_file

from mmcore.testing import (
    logprobs_of,
    read_golden,
)

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny"
CASES = read_golden(TINY / "golden.json") + read_golden(TINY / "golden_rope_crossing.json")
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
