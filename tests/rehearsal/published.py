"""Checkpoints of published size for --load-format dummy: a tiny one's tokenizer, and a real config.

A key that is left out has the published value by default, or in the tiny checkpoint's own config.
"""

import json
import runpy
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rehearsal.under import BUILD, ROOT

PLUGINS = ROOT / "plugins"
_GEMMA4 = runpy.run_path(str(PLUGINS / "gemma4/tests/gemma4_published.py"))
_QWEN3_5 = runpy.run_path(str(PLUGINS / "qwen3_5/tests/qwen3_5_published.py"))


@dataclass(frozen=True)
class Published:
    tiny: str  # a folder in plugins/
    config: Mapping[str, Any]
    images: Mapping[str, Any] = field(default_factory=dict)  # changes to preprocessor_config.json
    processor: Mapping[str, Any] | None = None  # all of processor_config.json
    extends: bool = False  # `config` holds only changes to the tiny one


def _sizes(width: int, mlp_width: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(keys, (width, mlp_width, layers, heads), strict=True)) | more


def _decoder(*sizes: int, kv_heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    return _sizes(*sizes, num_key_value_heads=kv_heads, vocab_size=vocabulary, **more)


_CLIP = _sizes(1024, 4096, 24, 16)
_SIGLIP = _sizes(1152, 4304, 27, 16, patch_size=14)
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _mllama(width: int, mlp_width: int, layers: int, heads: int) -> Published:
    text = _decoder(width, mlp_width, layers, heads, kv_heads=8, vocabulary=128256)
    text |= {"cross_attention_layers": [*range(3, layers, 5)], "rope_scaling": _LLAMA3_ROPE}
    config = {"model_type": "mllama", "text_config": text, "vision_config": {"image_size": 560}}
    return Published("mllama/tests/data/tiny", config)


MODELS = {
    "pixtral-12b": Published(
        "pixtral/tests/data/hf",
        {
            "text_config": _decoder(
                5120, 14336, 40, 32, kv_heads=8, vocabulary=131072, head_dim=128
            ),
            "vision_config": _sizes(1024, 4096, 24, 16, head_dim=64),
        },
        extends=True,
    ),
    "llama-3.2-90b-vision": _mllama(8192, 28672, 100, 64),
    "llama-3.2-11b-vision": _mllama(4096, 14336, 40, 32),
    "llava-next-7b": Published(
        "llava_next/tests/data",
        {
            "text_config": _decoder(4096, 14336, 32, 32, kv_heads=8, vocabulary=32064),
            "vision_config": _CLIP,
            "vocab_size": 32064,
        },
        extends=True,
    ),
    "phi-3.5-vision": Published(
        "phi3v/tests/data/tiny",
        _decoder(3072, 8192, 32, 32, kv_heads=32, vocabulary=32064, sliding_window=262144)
        | {
            "img_processor": {"image_dim_out": 1024, "num_hidden_layers": 24},
            "rope_scaling": {"short_factor": [1.1] * 48, "long_factor": [32.0] * 48},
        },
        {"num_crops": 4},
        extends=True,
    ),
    "smolvlm2-2.2b": Published(
        "smolvlm/tests/data",
        {
            "model_type": "smolvlm",
            "scale_factor": 3,
            "text_config": _decoder(2048, 8192, 24, 32, kv_heads=32, vocabulary=49280)
            | {"model_type": "llama", "max_position_embeddings": 8192},
            "vision_config": _SIGLIP | {"image_size": 384},
        },
        {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}},
    ),
    "qwen2.5-vl-7b": Published(
        "qwen2_vl/tests/data/tiny",
        _decoder(3584, 18944, 28, 28, kv_heads=4, vocabulary=152064)
        | {
            "model_type": "qwen2_5_vl",
            "max_position_embeddings": 128000,
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
            "vision_config": {
                "hidden_size": 1280,
                "intermediate_size": 3420,
                "out_hidden_size": 3584,
            },
        },
        {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14},
    ),
    "qwen3-vl-30b-a3b": Published(
        "qwen3_vl/tests/data/tiny_moe",
        {
            "model_type": "qwen3_vl_moe",
            "text_config": _decoder(2048, 6144, 48, 32, kv_heads=4, vocabulary=151936, head_dim=128)
            | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
            | {
                "max_position_embeddings": 262144,
                "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
            },
            "vision_config": {"out_hidden_size": 2048},
        },
        _QWEN3_5["PROCESSOR"],
    ),
    "qwen3-vl-8b": Published(
        "qwen3_vl/tests/data/tiny",
        {
            "model_type": "qwen3_vl",
            "text_config": _decoder(
                4096, 12288, 36, 32, kv_heads=8, vocabulary=151936, head_dim=128
            )
            | {
                "max_position_embeddings": 262144,
                "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
            },
            "vision_config": {"out_hidden_size": 4096},
        },
        _QWEN3_5["PROCESSOR"],
    ),
    "qwen3.5-9b": Published(
        "qwen3_5/tests/data/tiny", _QWEN3_5["published_config"]("9B"), _QWEN3_5["PROCESSOR"]
    ),
    "gemma-3-4b": Published(
        "gemma3/tests/data/tiny",
        {
            "model_type": "gemma3",
            "text_config": _decoder(2560, 10240, 34, 8, kv_heads=4, vocabulary=262208)
            | {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": _SIGLIP | {"image_size": 896, "vision_use_head": False},
        },
        {"size": {"height": 896, "width": 896}},
        {"image_seq_length": 256},
    ),
    "gemma-4-e4b": Published(
        "gemma4/tests/data/small",
        _GEMMA4["published_config"]("E4B"),
        processor={"image_processor": {"max_soft_tokens": 280, "patch_size": 16}},
    ),
    "llama-3.2-3b": Published(
        "mllama/tests/data/tiny",
        _decoder(3072, 8192, 28, 24, kv_heads=8, vocabulary=128256, tie_word_embeddings=True)
        | {"model_type": "llama", "max_position_embeddings": 131072, "rope_scaling": _LLAMA3_ROPE},
    ),
    "llava-1.5-7b": Published(
        "llava_next/tests/data",
        {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "text_config": _decoder(4096, 11008, 32, 32, kv_heads=32, vocabulary=32064)
            | {"model_type": "llama", "max_position_embeddings": 4096},
            "vision_config": _CLIP,
        },
        {"image_processor_type": "CLIPImageProcessor", "processor_class": "LlavaProcessor"},
        {"processor_class": "LlavaProcessor", "patch_size": 14, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        extends=True,
    ),
}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged


def checkpoint(name: str, parent: Path = BUILD / "models") -> Path:
    model, folder = MODELS[name], parent / name
    tiny, unwanted = PLUGINS / model.tiny, shutil.ignore_patterns("*.safetensors", "golden*")
    shutil.copytree(tiny, folder, ignore=unwanted, dirs_exist_ok=True)

    def write(file: str, content: Mapping[str, Any], *, extend: bool) -> None:
        base = json.loads((tiny / file).read_text()) if extend and (tiny / file).exists() else {}
        (folder / file).write_text(json.dumps(_merged(base, content)))

    write("config.json", model.config, extend=model.extends)
    if model.images:
        write("preprocessor_config.json", model.images, extend=True)
    if model.processor:
        write("processor_config.json", model.processor, extend=False)
    return folder


if __name__ == "__main__":
    print(checkpoint(sys.argv[1]))
