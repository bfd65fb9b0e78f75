"""LLaVA-NeXT at published widths, with few layers and random weights, against transformers."""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from PIL import Image

from mmcore import LLM, SamplingParams
from race import PHOTOS, random_crop
from timing import in_turns, ratio, seconds

_TOKENIZER = Path(__file__).parent.parent / "plugins/llava_next/tests/data"
# Those of llava-v1.6-mistral-7b, which has 32 and 24 layers.
_TEXT = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32064}
_VISION = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
_TEXT_LAYERS, _VISION_LAYERS = 2, 4
_PHOTO_SIZE, _STEPS = (640, 320), 16

Generate = Callable[[str, Image.Image | None, int], object]


def write_config(folder: Path) -> None:
    shutil.copytree(_TOKENIZER, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {**_TEXT, "num_hidden_layers": _TEXT_LAYERS}
    config["vision_config"] |= {**_VISION, "num_hidden_layers": _VISION_LAYERS}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": _TEXT["vocab_size"]}))


def ours(folder: Path) -> Generate:
    llm = LLM(
        str(folder),
        load_format="dummy",
        dtype="bfloat16",
        device="cpu",
        max_num_seqs=1,
        speculative_config="none",
    )

    def generate(text: str, image: Image.Image | None, tokens: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        prompt: Any = {"prompt": text, "multi_modal_data": {"image": image}}
        if error := llm.generate(prompt, params, use_tqdm=False)[0].error:
            raise RuntimeError(error)

    return generate


def theirs(folder: Path) -> Generate:
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    def generate(text: str, image: Image.Image | None, tokens: int) -> None:
        inputs = processor(text=text, images=image, return_tensors="pt").to(torch.bfloat16)
        model.eval().generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens)

    return generate


def first_token(generate: Generate) -> float:
    photo = random_crop(PHOTOS[0], _PHOTO_SIZE)
    return seconds(lambda: generate("<image>What is this?", photo, 1))


def next_token(generate: Generate) -> float:
    longer, shorter = (seconds(partial(generate, "Hello", None, n)) for n in (1 + _STEPS, 1))
    return (longer - shorter) / _STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        write_config(folder := Path(scratch, "model"))
        engines = {"ours": ours(folder), "theirs": theirs(folder)}
    title = f"LLaVA-NeXT 7B, {_TEXT_LAYERS} + {_VISION_LAYERS} layers"
    print(f"| {title} | mmcore | transformers | ratio |\n" + "| --- " * 4 + "|")
    for label, measure in ("photo: first token, s", first_token), ("next token, s", next_token):
        found = in_turns({name: partial(measure, one) for name, one in engines.items()}, rounds)
        times = " | ".join(f"{median(own):.3g}" for own in found.values())
        print(f"| {label} | {times} | {ratio(found['theirs'], found['ours']):.2f}x |")


if __name__ == "__main__":
    main()
