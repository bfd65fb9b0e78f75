"""Qwen3.5 and Gemma 4 at published widths, with few layers and random weights.

One stream's decode step is set against memory bandwidth, and a photo's first token against
transformers, which runs in whichever of bfloat16 and float32 this processor multiplies faster.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from runpy import run_path
from statistics import median
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from limits import Hardware, steps_per_second
from mmcore import LLM, SamplingParams
from mmcore.testing.transformers_processor import load_processor, load_tokenizer
from race import PHOTOS, random_crop
from timing import Figures, in_turns, ratio, seconds

_PLUGINS = Path(__file__).parent.parent / "plugins"
_PHOTO_SIZE, _TOWER_LAYERS, _READ_BYTES = (640, 480), 4, 1 << 30
_DELTA, _LOCAL, _FULL = "linear_attention", "sliding_attention", "full_attention"
# The plugin, a published size, its layers here, and other changes that fewer layers need.
MODELS: dict[str, tuple[str, str, list[str], dict[str, int]]] = {
    "Qwen3.5-9B": ("qwen3_5", "9B", [_DELTA] * 3 + [_FULL], {}),
    "Qwen3.5-35B-A3B": ("qwen3_5", "35B-A3B", [_DELTA, _FULL], {}),
    "Gemma-4-E4B": (
        "gemma4",
        "E4B",
        [_LOCAL] * 3 + [_FULL] + [_LOCAL] * 2 + [_FULL],
        {"num_kv_shared_layers": 3},
    ),
    "Gemma-4-26B-A4B": ("gemma4", "26B-A4B", [_LOCAL, _FULL], {}),
}
_TINY = {"qwen3_5": "tiny", "gemma4": "small"}  # for their tokenizers and templates


def write_checkpoint(folder: Path, name: str, **changes: int) -> None:
    """Everything but the weights."""
    plugin, size, layers, needed = MODELS[name]
    tests = _PLUGINS / plugin / "tests"
    published = run_path(str(tests / f"{plugin}_published.py"))
    left_out = shutil.ignore_patterns("*.safetensors", "*processor_config.json")
    shutil.copytree(tests / "data" / _TINY[plugin], folder, ignore=left_out)
    tiny = json.loads((folder / "config.json").read_text())
    config = published["published_config"](size, num_hidden_layers=len(layers))
    config |= {key: value for key, value in tiny.items() if "_token_" in key}
    config["text_config"] |= {"layer_types": layers, "eos_token_id": None, **needed, **changes}
    config.pop("audio_config", None)
    tower = config["vision_config"]
    tower["depth" if "depth" in tower else "num_hidden_layers"] = _TOWER_LAYERS
    defaults = {"image_processor_type": "Gemma4ImageProcessor"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(
        json.dumps(published.get("PROCESSOR", defaults))
    )


def build(folder: Path, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with no_init_weights():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.tie_weights()
    return model.eval()


def active_bytes(folder: Path) -> int:
    """The 16-bit weights that one token needs. Its keys and its recurrent state are left out."""
    with torch.device("meta"):
        model = build(folder, torch.bfloat16)
    text, count = model.config.text_config, model.lm_head.weight.numel()
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", 0)
    for name, weight in model.model.language_model.named_parameters():
        if "embed_tokens" not in name:
            count += weight[:chosen].numel() if ".experts." in name else weight.numel()
    return int(2 * count)


def faster_dtype() -> torch.dtype:
    def product_seconds(dtype: torch.dtype) -> float:
        x, weight = torch.ones(256, 2048, dtype=dtype), torch.ones(2048, 2048, dtype=dtype)
        return min(seconds(lambda: x @ weight.T) for _ in range(3))

    return min(torch.bfloat16, torch.float32, key=product_seconds)


def chat(image_part: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image_part, {"type": "text", "text": "What is this?"}]}]


def our_first_token(llm: LLM, lengths: set[int]) -> float:
    messages = chat({"type": "image_pil", "image_pil": random_crop(PHOTOS[0], _PHOTO_SIZE)})
    params, results = SamplingParams(temperature=0, max_tokens=1), []
    spent = seconds(lambda: results.extend(llm.chat(messages, params, use_tqdm=False)))
    if results[0].error:
        raise RuntimeError(results[0].error)
    lengths.add(len(results[0].prompt_token_ids))
    return spent


def their_first_token(folder: Path, dtype: torch.dtype, lengths: set[int]) -> Callable[[], float]:
    model = build(folder, dtype)
    for weight in model.parameters():
        bound = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1
        weight.data.uniform_(-bound, bound)
    processor = load_processor(folder, model, load_tokenizer(folder))
    text = processor.apply_chat_template(chat({"type": "image"}), add_generation_prompt=True)

    def answer(photo: Any) -> None:
        inputs = processor(text=text, images=photo, return_tensors="pt", add_special_tokens=False)
        lengths.add(inputs["input_ids"].shape[1])
        model.generate(**inputs.to(dtype), max_new_tokens=1, do_sample=False)

    return lambda: seconds(partial(answer, random_crop(PHOTOS[0], _PHOTO_SIZE)))


def spread(figures: Figures, above: str, below: str, factor: float, style: str) -> str:
    each = [factor * a / b for a, b in zip(figures[above], figures[below], strict=True)]
    middle = factor * ratio(figures[above], figures[below])
    return f"{middle:{style}} ({min(each):{style}} to {max(each):{style}})"


def load(folder: Path) -> LLM:
    return LLM(
        str(folder),
        load_format="dummy",
        dtype="bfloat16",
        device="cpu",
        max_num_seqs=1,
        speculative_config="none",
    )


def decode_cells(llm: LLM, folder: Path, rounds: int) -> list[str]:
    size, hardware = active_bytes(folder), Hardware(_READ_BYTES)
    found = in_turns({"steps": partial(steps_per_second, llm), "bytes": hardware.bandwidth}, rounds)
    read = f"{size / 1e6:.0f} MB in {1000 / median(found['steps']):.3g} ms"
    bandwidth = f"{median(found['bytes']) / 1e9:.1f} GB/s"
    return [read, bandwidth, spread(found, "steps", "bytes", size, ".0%")]


def measure(name: str, rounds: int, dtype: torch.dtype) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # With few layers the output layer is much of a step, so the layers are also timed alone.
        write_checkpoint(bare := Path(scratch, "bare"), name, vocab_size=512)
        alone = decode_cells(load(bare), bare, rounds)[-1]
        write_checkpoint(folder := Path(scratch, "model"), name)
        llm, lengths = load(folder), set[int]()
        cells = [
            f"{name}, {len(MODELS[name][2])} layers",
            *decode_cells(llm, folder, rounds),
            alone,
        ]
        theirs = their_first_token(folder, dtype, lengths)
        found = in_turns({"ours": partial(our_first_token, llm, lengths), "theirs": theirs}, rounds)
    if len(lengths) > 1:
        raise RuntimeError(f"The prompts have different lengths: {lengths}.")
    cells += [f"{median(own):.3g} s" for own in found.values()]
    print("|", " | ".join([*cells, spread(found, "theirs", "ours", 1, ".2f")]), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--only", choices=MODELS, nargs="+", default=[*MODELS])
    options, dtype, failures = parser.parse_args(), faster_dtype(), 0
    theirs = f"transformers, {str(dtype).removeprefix('torch.')}"
    columns = ["Published widths", "decode step", "memory", "share (target: 70%)", "layers alone"]
    columns += ["photo: first token", theirs, "ratio (target: over 1)"]
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|", flush=True)
    for name in options.only:  # each in a process of its own, which gives its memory back
        arguments = name, options.rounds, dtype
        process = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        process.start()
        process.join()
        failures += bool(process.exitcode)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
