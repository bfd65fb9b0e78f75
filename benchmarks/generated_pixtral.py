"""Writes Pixtral-12B at its published size with random weights, in bfloat16 or quantised."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor

LAYERS, PATCH = 40, 16
_SHARD_BYTES = 2 << 30
_BLOCK = 1_000_003  # values that are tiled; a prime, so that no two rows are the same
_DEVIATION = 0.02
_HEAD_DIM, _TOWER_HEAD_DIM = 128, 64
# At the published ids.
_SPECIALS = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 10: "[IMG]", 11: "<pad>"}
_SPECIALS |= {12: "[IMG_BREAK]", 13: "[IMG_END]"}
_TEMPLATE = (
    "<s>{% for m in messages %}{{ '[INST]' if m.role != 'assistant' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}{% endif %}"
    "{{ '</s>' if m.role == 'assistant' else '[/INST]' }}{% endfor %}"
)


@dataclass(frozen=True)
class Sizes:
    """The defaults are the published ones."""

    width: int = 5120
    mlp_width: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 131072
    tower_width: int = 1024
    tower_mlp_width: int = 4096
    tower_layers: int = 24
    longest_edge: int = 1024


PUBLISHED = Sizes()
TOY = Sizes(128, 128, 2, 1, 1024, 128, 128, 1, 64)  # for a rehearsal on a CPU


def _compressed_tensors(form: str, **weights: object) -> dict[str, object]:
    group = {"targets": ["Linear"], "weights": {"symmetric": True, "dynamic": False, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["re:.*lm_head", "re:vision_tower.*", "re:multi_modal_projector.*"],
    }


# Each format's `quantization_config`. As is usual, only the decoder's layers are quantised.
FORMATS: dict[str, dict[str, object] | None] = {
    "bf16": None,
    "w4a16": _compressed_tensors(
        "pack-quantized", type="int", num_bits=4, strategy="group", group_size=128
    ),
    "fp8": _compressed_tensors("float-quantized", type="float", num_bits=8, strategy="channel"),
    "nvfp4": _compressed_tensors(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


class _Noise:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._normal = torch.randn(_BLOCK, generator=self._generator)

    def floats(self, *shape: int, dtype: torch.dtype, deviation: float = _DEVIATION) -> Tensor:
        return self._tiled((self._normal * deviation).to(dtype), shape)

    def codes(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = (_BLOCK * dtype.itemsize,)
        block = torch.randint(256, size, generator=self._generator, dtype=torch.uint8)
        return self._tiled(block.view(dtype), shape)

    def scales(self, *shape: int, dtype: torch.dtype, near: float) -> Tensor:
        return self._tiled(((self._normal / 8).exp() * near).to(dtype), shape)

    def _tiled(self, block: Tensor, shape: tuple[int, ...]) -> Tensor:
        count, start = math.prod(shape), int(torch.randint(_BLOCK, (), generator=self._generator))
        return block.repeat(count // _BLOCK + 2)[start : start + count].view(shape)


def _linear(noise: _Noise, form: str, outputs: int, inputs: int) -> dict[str, Tensor]:
    half, step = torch.bfloat16, _DEVIATION / 4
    if form == "w4a16":
        return {
            "weight_packed": noise.codes(outputs, inputs // 8, dtype=torch.int32),
            "weight_scale": noise.scales(outputs, inputs // 128, dtype=half, near=step),
            "weight_shape": torch.tensor([outputs, inputs]),
        }
    if form == "awq":
        return {
            "qweight": noise.codes(inputs, outputs // 8, dtype=torch.int32),
            "qzeros": noise.codes(inputs // 128, outputs // 8, dtype=torch.int32),
            "scales": noise.scales(inputs // 128, outputs, dtype=torch.float16, near=step),
        }
    if form == "fp8":
        return {
            "weight": noise.floats(outputs, inputs, dtype=torch.float8_e4m3fn, deviation=64),
            "weight_scale": noise.scales(outputs, 1, dtype=half, near=_DEVIATION / 64),
        }
    if form == "nvfp4":
        return {
            "weight_packed": noise.codes(outputs, inputs // 2, dtype=torch.uint8),
            "weight_scale": noise.scales(outputs, inputs // 16, dtype=torch.float8_e4m3fn, near=1),
            "weight_global_scale": torch.tensor([1 / step]),
        }
    if form == "nf4":
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16"}
        text = json.dumps(state | {"shape": [outputs, inputs]}).encode()
        blocks = outputs * inputs // 64
        return {
            "weight": noise.codes(blocks * 32, 1, dtype=torch.uint8),
            "weight.absmax": noise.scales(blocks, dtype=torch.float32, near=2 * _DEVIATION),
            "weight.quant_map": torch.linspace(-1, 1, 16),
            "weight.quant_state.bitsandbytes__nf4": torch.tensor([*text], dtype=torch.uint8),
        }
    return {"weight": noise.floats(outputs, inputs, dtype=half)}


def _layer_shapes(
    attention: str, mlp: str, width: int, queries: int, keys: int, hidden: int
) -> dict[str, tuple[int, int]]:
    return {
        f"{attention}.q_proj": (queries, width),
        f"{attention}.k_proj": (keys, width),
        f"{attention}.v_proj": (keys, width),
        f"{attention}.o_proj": (width, queries),
        f"{mlp}.gate_proj": (hidden, width),
        f"{mlp}.up_proj": (hidden, width),
        f"{mlp}.down_proj": (width, hidden),
    }


def _tensors(form: str, layers: int, sizes: Sizes) -> Iterator[tuple[str, Tensor]]:
    noise, half = _Noise(), torch.bfloat16
    text, projector = "language_model.model", "multi_modal_projector"
    norms = {f"{text}.norm": sizes.width, "vision_tower.ln_pre": sizes.tower_width}
    plain: dict[str, tuple[int, ...]] = {
        f"{text}.embed_tokens.weight": (sizes.vocabulary, sizes.width),
        "language_model.lm_head.weight": (sizes.vocabulary, sizes.width),
        "vision_tower.patch_conv.weight": (sizes.tower_width, 3, PATCH, PATCH),
        f"{projector}.linear_1.weight": (sizes.width, sizes.tower_width),
        f"{projector}.linear_1.bias": (sizes.width,),
        f"{projector}.linear_2.weight": (sizes.width, sizes.width),
        f"{projector}.linear_2.bias": (sizes.width,),
    }
    widths = sizes.tower_width, sizes.tower_width, sizes.tower_width, sizes.tower_mlp_width
    tower = _layer_shapes("attention", "feed_forward", *widths)
    for layer in (f"vision_tower.transformer.layers.{n}" for n in range(sizes.tower_layers)):
        plain |= {f"{layer}.{name}.weight": shape for name, shape in tower.items()}
        norms |= {f"{layer}.{name}_norm": sizes.tower_width for name in ("attention", "ffn")}
    for name, shape in plain.items():
        yield name, noise.floats(*shape, dtype=half)
    widths = sizes.width, sizes.heads * _HEAD_DIM, sizes.kv_heads * _HEAD_DIM, sizes.mlp_width
    for layer in (f"{text}.layers.{n}" for n in range(layers)):
        norms |= {f"{layer}.{name}_layernorm": sizes.width for name in ("input", "post_attention")}
        for name, shape in _layer_shapes("self_attn", "mlp", *widths).items():
            for part, tensor in _linear(noise, form, *shape).items():
                yield f"{layer}.{name}.{part}", tensor
    for name, length in norms.items():
        yield f"{name}.weight", torch.ones(length, dtype=half)


def _config(form: str, layers: int, sizes: Sizes) -> dict[str, object]:
    text = {
        "model_type": "mistral",
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": _HEAD_DIM,
        "max_position_embeddings": 1_024_000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e9,
        "sliding_window": None,
    }
    tower = {
        "model_type": "pixtral",
        "hidden_act": "silu",
        "hidden_size": sizes.tower_width,
        "intermediate_size": sizes.tower_mlp_width,
        "num_hidden_layers": sizes.tower_layers,
        "num_attention_heads": sizes.tower_width // _TOWER_HEAD_DIM,
        "head_dim": _TOWER_HEAD_DIM,
        "image_size": 1024,
        "patch_size": PATCH,
    }
    return {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": tower,
        "image_token_index": 10,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        **({"quantization_config": FORMATS[form]} if FORMATS[form] else {}),
    }


def words(count: int) -> list[str]:
    """The first words of the generated tokenizer. After a space, each is one token."""
    return ["".join(letters) for letters in islice(product(ascii_lowercase, repeat=4), count)]


def _write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Nearly every token is a word, so a random answer's tokens each show in a stream."""
    specials = [_SPECIALS.get(n, f"<SPECIAL_{n}>") for n in range(max(_SPECIALS) + 1)]
    names = specials + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names += [f"\u0120{word}" for word in words(vocabulary - len(names))]  # the byte-level space
    ids = {name: index for index, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def write(
    folder: Path, form: str, layers: int = LAYERS, sizes: Sizes = PUBLISHED, *, tekken: bool = True
) -> None:
    """The config comes last, so a folder that has one is complete.

    Without `tekken` the tokenizer is generated too, in transformers' format.
    """
    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def save() -> None:
        file = f"model-{len(set(index.values())) + 1:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        index.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in _tensors(form, layers, sizes):
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            save()
        shard[name] = tensor
    save()
    if tekken:  # mistral-common comes with Pixtral's tokenizer
        published = files("mistral_common") / "data/tekken_240911.json"
        shutil.copy(str(published), folder / "tekken.json")
    else:
        _write_tokenizer(folder, sizes.vocabulary)
    for name, content in {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": index},
        "preprocessor_config.json": {
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": sizes.longest_edge},
            "patch_size": {"height": PATCH, "width": PATCH},
        },
        "processor_config.json": {"processor_class": "PixtralProcessor", "patch_size": PATCH},
        "config.json": _config(form, layers, sizes),
    }.items():
        (folder / name).write_text(json.dumps(content, indent=1))
