"""Writes what --load-format dummy cannot make up: a quantised checkpoint's files, and adapters."""

import json
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from mmcore import LoRARequest
from mmcore.checkpoint.adapter_fit import AdapterRoom
from rehearsal.under import ROOT

_DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
}
_SHARD_BYTES = 2 << 30  # a file is mapped whole, which Linux may refuse for a very large one
_RANK = 16


def _save_sparse(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """A tensor on the meta device is a hole in the file, which takes no room on the disk."""
    header, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + tensor.nbytes
        dtype = _DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + end)
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                stream.seek(8 + len(text) + header[name]["data_offsets"][0])
                stream.write(tensor.contiguous().view(torch.uint8).numpy())


def write_quantised_pixtral(folder: Path, form: str) -> None:
    """Adds weights, in one of the formats of the benchmarks' Pixtral, to its published config."""
    sys.path.append(str(ROOT / "benchmarks"))
    import generated_pixtral as pixtral

    def hole(_: object, block: Tensor, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=block.dtype, device="meta")

    shards: list[dict[str, Tensor]] = [{}]
    with patch.object(pixtral._Noise, "_tiled", hole), patch.object(pixtral, "_BLOCK", 8):
        for name, tensor in pixtral._tensors(form, pixtral.LAYERS, pixtral.PUBLISHED):
            if sum(held.nbytes for held in shards[-1].values()) > _SHARD_BYTES:
                shards.append({})
            shards[-1][name] = tensor
    index = {}
    for number, shard in enumerate(shards):
        _save_sparse(file := folder / f"model-{number}.safetensors", shard)
        index |= dict.fromkeys(shard, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = pixtral.FORMATS[form]
    (folder / "config.json").write_text(json.dumps(config))


def write_adapter(folder: Path, room: AdapterRoom, targets: str) -> LoRARequest:
    tensors = {}
    for name, layer in room.layers.items():
        if re.search(targets, name):
            outputs, inputs = layer.shape[0], math.prod(layer.shape[1:])
            stem = f"base_model.model.{name}.lora_"
            tensors[f"{stem}A.weight"] = torch.full((_RANK, inputs), 0.01, dtype=torch.float16)
            tensors[f"{stem}B.weight"] = torch.full((outputs, _RANK), 0.01, dtype=torch.float16)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, 1, str(folder))
