"""Quantises a model with llm-compressor, and saves the floats that its result stands for.

llm-compressor pins its own version of transformers, so give it an environment of its own:

    python benchmarks/compress_model.py HuggingFaceTB/SmolVLM-500M-Instruct W4A16 models/w4a16

This writes models/w4a16, and models/w4a16-floats as compressed-tensors dequantises it in float32.
"""

from __future__ import annotations

import argparse
import json
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from huggingface_hub import snapshot_download
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer


def compress(name: str, preset: str, folder: Path, group_size: int | None, tower: bool) -> None:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if group_size:
        scheme.weights.group_size = group_size
    ignored = ["lm_head", *([] if tower else ["re:.*vision_model.*", "re:.*connector.*"])]
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=ignored)
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(name), recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)
    small = snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"])
    for file in Path(small).glob("*"):
        if file.suffix in (".json", ".txt") and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def decompress(packed: Path, folder: Path) -> None:
    shutil.copytree(packed, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    stated = QuantizationConfig.model_validate(config.pop("quantization_config"))
    (folder / "config.json").write_text(json.dumps(config))
    [scheme] = stated.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(stated.format)
    tensors = {n: x for file in packed.glob("*.safetensors") for n, x in load_file(file).items()}
    for layer in [n.removesuffix("weight_scale") for n in tensors if n.endswith("weight_scale")]:
        names = [name for name in tensors if name.startswith(f"{layer}weight")]
        own = {name.removeprefix(layer): tensors.pop(name) for name in names}
        own["weight_scale"] = own["weight_scale"].float()  # the weights take its dtype
        tensors[f"{layer}weight"] = compressor.decompress(own, scheme)["weight"].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scheme", help="one that needs no data, such as W4A16 or FP8_DYNAMIC")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--group-size", type=int, help="it must divide the layers' widths")
    parser.add_argument("--tower", action="store_true", help="also the tower and the projector")
    args = parser.parse_args()
    compress(args.model, args.scheme, args.folder, args.group_size, args.tower)
    decompress(args.folder, args.folder.with_name(f"{args.folder.name}-floats"))


if __name__ == "__main__":
    main()
