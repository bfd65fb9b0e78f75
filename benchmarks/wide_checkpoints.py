"""Writes a text model with Mistral-7B's widths and four random layers, in several formats.

Its weights fit in no cache, so it shows how a server does on models of real size.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

GROUP, ADAPTERS, RANK = 128, 4, 16
Tensors = dict[str, Tensor]


def write_original(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    LlamaForCausalLM._from_config(LlamaConfig(**settings), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


def in_words(codes: Tensor) -> Tensor:
    """Eight nibbles in each int32, along the last axis."""
    codes = codes.to(torch.uint8).contiguous()
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)


def as_awq(weight: Tensor) -> Tensors:
    def interleaved(codes: Tensor) -> Tensor:
        return in_words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    groups = weight.T.unflatten(0, (-1, GROUP))
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = (high - low) / 15
    zeros = (-low / scales).round()
    codes = (groups / scales + zeros).round().clamp(0, 15).flatten(0, 1)
    return {
        "qweight": interleaved(codes),
        "qzeros": interleaved(zeros[:, 0]),
        "scales": scales[:, 0].half(),
    }


def as_gptq(weight: Tensor) -> Tensors:
    """With `desc_act`, which costs the most."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    group_of = order.argsort() // GROUP
    scales = weight[:, order].unflatten(1, (-1, GROUP)).abs().amax(2) / 7.5
    codes = (weight / scales[:, group_of] + 8).round().clamp(0, 15)
    return {
        "qweight": in_words(codes).T,
        "qzeros": in_words(torch.full(scales.T.shape, 7)),
        "scales": scales.T.half(),
        "g_idx": group_of.int(),
    }


def as_fp8(weight: Tensor) -> Tensors:
    blocks = weight.view(-1, GROUP, weight.shape[1] // GROUP, GROUP)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales[:, 0, :, 0]}


FORMATS: dict[str, tuple[Callable[[Tensor], Tensors], dict[str, Any]]] = {
    "awq": (as_awq, {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
    "gptq": (as_gptq, {"bits": 4, "group_size": GROUP, "desc_act": True, "sym": True}),
    "fp8": (as_fp8, {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}),
}


def write_quantised(original: Path, folder: Path, method: str) -> None:
    """As such checkpoints are published: the embedding, which is also the head, stays as it is."""
    quantise, settings = FORMATS[method]
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        for part, tensor in quantise(tensors.pop(name).float()).items():
            tensors[name.removesuffix("weight") + part] = tensor.contiguous()
    AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((original / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": method, **settings}
    (folder / "config.json").write_text(json.dumps(config))


def write_adapter(original: Path, folder: Path) -> None:
    """Of every projection."""
    tensors = {}
    for name, weight in load_file(original / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = torch.randn(RANK, weight.shape[1]) / 100
            tensors[f"{layer}.lora_B.weight"] = torch.randn(weight.shape[0], RANK) / 100
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_missing(root: Path) -> None:
    original = root / "wide"
    if not (original / "tokenizer.json").exists():
        write_original(original)
    for method in FORMATS:
        if not (root / method / "config.json").exists():
            write_quantised(original, root / method, method)
    for folder in (root / f"adapter{index}" for index in range(ADAPTERS)):
        if not (folder / "adapter_config.json").exists():
            write_adapter(original, folder)
