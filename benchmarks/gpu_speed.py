"""Decode and prefill speed of a generated model, against transformers and memory bandwidth.

The model is also timed with int4 weights and with adapters, and one layer in each published layout.
"""

from __future__ import annotations

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from gpu_products import product_times
from mmcore import LLM, LoRARequest, SamplingParams

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
_SHAPES = {
    "Mistral-7B": (4096, 14336, 32, 32000),
    "Llama-3.2-1B": (2048, 8192, 16, 128256),
    "a toy": (256, 256, 2, 512),
}
_BYTES_FOR_7B = 22 << 30
_BATCH, _SHORT_PROMPT = 16, 16
_ADAPTERS, _RANK = 4, 16

Generate = Callable[[list[list[int]], int], object]


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of three runs, of which the first also warms up."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def _bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second that a plain sum reads."""
    block = torch.ones(size // 4, device=device)
    return 10 * size / _seconds(lambda: [block.sum() for _ in range(10)], device)


def _rates(generate: Generate, device: torch.device, prompt: int, steps: int) -> dict[str, float]:
    """Tokens a second. Decode leaves out the time to the first token."""
    draw = random.Random(0).randrange

    def run(batch: int, length: int, new: int) -> float:
        prompts = [[draw(3, 500) for _ in range(length)] for _ in range(batch)]
        return _seconds(lambda: generate(prompts, new), device)

    rates = {}
    for batch in (1, _BATCH):
        decoding = run(batch, _SHORT_PROMPT, 1 + steps) - run(batch, _SHORT_PROMPT, 1)
        rates[f"decode, batch {batch}"] = batch * steps / decoding
    return rates | {f"prefill of {prompt}": prompt / run(1, prompt, 1)}


def _transformers(config: Any, device: torch.device, dtype: torch.dtype) -> tuple[Generate, int]:
    """Also returns the bytes of weights that a decode step reads."""
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def generate(prompts: list[list[int]], new: int) -> object:
        ids = torch.tensor(prompts, device=device)
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, min_new_tokens=new
        )

    read = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    return generate, read


def _write_adapter(config: Any, folder: Path) -> LoRARequest:
    """A random one, for every projection of the decoder."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            shapes = {"A": (_RANK, layer.in_features), "B": (layer.out_features, _RANK)}
            for side, shape in shapes.items():
                tensors[f"base_model.model.{name}.lora_{side}.weight"] = torch.randn(shape) / 1000
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(folder.name, 1 + int(folder.name), str(folder))


def _mmcore(
    config: Any,
    folder: str,
    device: torch.device,
    dtype: torch.dtype,
    quantization: str | None = None,
    adapters: int = 0,
) -> Generate:
    """The prompts of a batch take turns at the adapters."""
    requests = [_write_adapter(config, Path(folder, str(n))) for n in range(adapters)]
    config.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    llm = LLM(
        folder,
        load_format="dummy",
        device=device.type,
        dtype=dtype,
        max_num_seqs=_BATCH,
        enable_prefix_caching=False,
        quantization=quantization,
        enable_lora=bool(adapters),
        speculative_config="none",  # random weights loop, and a loop is easy to draft
    )

    def generate(prompts: list[list[int]], new: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
        chosen = [requests[n % adapters] if adapters else None for n in range(len(prompts))]
        for result in llm.generate(prompts, params, use_tqdm=False, lora_request=chosen):
            if len(result.outputs[0].token_ids) != new:
                raise RuntimeError(f"A request did not finish: {result.error}")

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="a toy model on the CPU")
    if parser.parse_args().dry_run:
        device, where, name, dtype = torch.device("cpu"), "the CPU", "a toy", torch.float32
        prompt, steps, block = 64, 8, 1 << 20
    else:
        device, where = torch.device("cuda"), torch.cuda.get_device_name()
        name = "Mistral-7B" if torch.cuda.mem_get_info()[0] > _BYTES_FOR_7B else "Llama-3.2-1B"
        dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
        prompt, steps, block = 2048, 64, 1 << 30
    config = transformers.LlamaConfig(
        **dict(zip(_KEYS, _SHAPES[name], strict=True)),
        architectures=["LlamaForCausalLM"],
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=4096,
        pad_token_id=0,
    )
    bandwidth = _bandwidth(device, block)
    generate, weight_bytes = _transformers(config, device, dtype)
    theirs = _rates(generate, device, prompt, steps)
    del generate

    def measured(quantization: str | None = None, adapters: int = 0) -> dict[str, float]:
        gc.collect()
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            own = _mmcore(config, folder, device, dtype, quantization, adapters)
            return _rates(own, device, prompt, steps)

    ours, int4, adapted = measured(), measured("int4"), measured(adapters=_ADAPTERS)
    gc.collect()
    torch.cuda.empty_cache()

    print(f"Random weights in the shape of {name}, {dtype}, on {where}")
    print(f"{'tokens a second':<20}{'mmcore':>10}{'transformers':>14}{'ratio':>8}", end="")
    print(f"{'int4':>10}{f'{_ADAPTERS} adapters':>12}")
    for case, rate in ours.items():
        print(f"{case:<20}{rate:>10.0f}{theirs[case]:>14.0f}{rate / theirs[case]:>8.2f}", end="")
        print(f"{int4[case]:>10.0f}{adapted[case]:>12.0f}")
    reached = ours["decode, batch 1"] * weight_bytes
    print(
        f"One request reads weights at {reached / 1e9:.0f} GB/s: {reached / bandwidth:.0%} "
        f"of the measured memory bandwidth, {bandwidth / 1e9:.0f} GB/s."
    )
    shape = 2 * config.intermediate_size, config.hidden_size
    batches = 1, _BATCH, 128, prompt
    print(f"Microseconds for one product with weights of {shape}, by rows")
    print(f"{'':<20}" + "".join(f"{rows:>10}" for rows in batches))
    for layout, times in product_times(device, dtype, shape, batches):
        print(f"{layout:<20}" + "".join(f"{seconds * 1e6:>10.0f}" for seconds in times))


if __name__ == "__main__":
    main()
