"""Random LoRA adapters in PEFT's format, and what transformers answers with them."""

import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mmcore import LoRARequest
from support.chats import greedy, logprobs_of

TOKENS = 5


@dataclass
class Adapter:
    folder: Path
    updates: dict  # by module: the change to its weight

    @property
    def request(self):
        return LoRARequest(self.folder.name, 1, str(self.folder))


def write_adapter(model, folder, seed, targets=".*", *, rank=4, kinds=(nn.Linear,), **config):
    """For each module of those `kinds` whose name matches. `config` may have patterns of ranks."""
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, **config}
    generator, tensors, updates = torch.Generator().manual_seed(seed), {}, {}
    for name, module in model.named_modules():
        if not (isinstance(module, kinds) and re.fullmatch(targets, name)):
            continue
        r, alpha = (
            next((v for k, v in config.get(key, {}).items() if name.endswith(f".{k}")), usual)
            for key, usual in (("rank_pattern", rank), ("alpha_pattern", config["lora_alpha"]))
        )
        weight, embeds = module.weight.detach(), isinstance(module, nn.Embedding)
        outputs, *inputs = weight.T.shape if embeds else weight.shape
        down = torch.randn(r, *inputs, generator=generator)
        up = torch.randn(outputs, r, generator=generator) * weight.std() * 0.1
        update = up @ down.flatten(1) * alpha / (r**0.5 if config.get("use_rslora") else r)
        updates[name] = update.T if embeds else update.view(weight.shape)
        stem = f"base_model.model.{name}.lora_"
        if embeds:
            tensors |= {f"{stem}embedding_A": down, f"{stem}embedding_B": up}
        else:
            up = up.view(outputs, r, *[1] * (len(inputs) - 1))
            tensors |= {f"{stem}A.weight": down, f"{stem}B.weight": up}
    assert updates
    save_adapter(folder, tensors, config)
    return Adapter(Path(folder), updates)


def save_adapter(folder, tensors, config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    Path(folder, "adapter_config.json").write_text(json.dumps(config))


@contextmanager
def merged(model, adapter):
    """A merged weight is a new tensor, so a layer that was tied to it stays as it was."""
    updates = adapter.updates if adapter else {}
    before = {name: model.get_submodule(name).weight for name in updates}
    for name, weight in before.items():
        model.get_submodule(name).weight = nn.Parameter(weight + updates[name])
    try:
        yield
    finally:
        for name, weight in before.items():
            model.get_submodule(name).weight = weight


def expected_cases(reference, adapters, chats):
    """A golden case for each chat under each adapter, of which None is the base."""
    cases = []
    for adapter in adapters:
        with merged(reference.model, adapter):
            own = [reference.case(str(n), chat, TOKENS) for n, chat in enumerate(chats)]
        cases += [case | {"request": adapter and adapter.request} for case in own]
    answers = {tuple(case["output_logprobs"]) for case in cases}
    assert len(answers) > len(chats) or len(adapters) == 1, "the adapters change nothing"
    return cases


def check_cases(llm, cases, tolerance=5e-4):
    """In one batch."""
    results = llm.chat(
        [case["messages"] for case in cases],
        [greedy(len(case["output_token_ids"]), logprobs=0) for case in cases],
        use_tqdm=False,
        lora_request=[case["request"] for case in cases],
    )
    for case, result in zip(cases, results, strict=True):
        check_result(result, case, tolerance)
    return results


def check_result(result, case, tolerance=5e-4):
    where = case["name"], case["request"], result.error
    assert result.outputs[0].token_ids == case["output_token_ids"], where
    wanted = pytest.approx(case["output_logprobs"], abs=tolerance)
    assert logprobs_of(result.outputs[0]) == wanted, where
