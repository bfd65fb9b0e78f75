"""Every family's golden cases, answered through `LLM`, with only the core's own libraries."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mmcore.family import Family
from mmcore.testing import TransformersReference, read_golden
from support.chats import greedy, logprobs_of, picture, user
from support.checkpoints import write_vision_model

PLUGINS = Path(__file__).parents[2] / "plugins"
STORED = {
    "llava_next": "llava_next/tests/data/golden.json",
    "mllama": "mllama/tests/data/tiny/golden_meta_rule.json",
    "phi3v": "phi3v/tests/data/tiny/golden.json",
    "pixtral": "pixtral/tests/data/hf/golden.json",
    "pixtral_native": "pixtral/tests/data/native/golden.json",
    "qwen3_vl": "qwen3_vl/tests/data/tiny/golden.json",
}
# Those whose layers differ, keep other state than keys, or have experts; and their relatives.
VARIED = {
    "qwen3_5": "qwen3_5/tests/data/tiny/golden.json",
    "qwen3_5_moe": "qwen3_5/tests/data/tiny_moe/golden.json",
    "qwen3_vl_moe": "qwen3_vl/tests/data/tiny_moe/golden.json",
    "qwen2_5_vl": "qwen2_vl/tests/data/tiny/golden.json",
    "qwen2_vl": "qwen2_vl/tests/data/tiny_qwen2/golden.json",
    "gemma3": "gemma3/tests/data/tiny/golden.json",
    "gemma4_small": "gemma4/tests/data/small/golden.json",
    "gemma4_dense": "gemma4/tests/data/dense/golden.json",
    "gemma4_experts": "gemma4/tests/data/experts/golden.json",
    "mistral3": "pixtral/tests/data/mistral3/golden.json",
    "ministral3": "pixtral/tests/data/ministral3/golden.json",
}
STORED |= VARIED
FAMILIES = ["smolvlm", *STORED]


def checkpoint_and_cases(family, scratch, few=False):
    """With `few`, one case without an image and one with."""
    if family in STORED:
        file = PLUGINS / STORED[family]
        folder, cases = str(file.parent), read_golden(file)
    else:
        folder = write_vision_model(scratch)
        cases = _from_transformers(folder)
    return folder, few_cases(cases) if few else cases


def few_cases(cases):
    shortest = sorted(cases, key=lambda c: ("tiny" not in c["name"], len(c["prompt_token_ids"])))
    by_kind = {_has_image(case): case for case in reversed(shortest)}
    return [by_kind[kind] for kind in sorted(by_kind)]


def _has_image(case):
    return "image_url" in str(case["messages"])


def _from_transformers(folder):
    reference = TransformersReference(folder)
    chats = {"text": ["fox?"], "one": [picture(1), "fox?"], "two": [picture(2), "or", picture(3)]}
    return [reference.case(name, [user(*parts)]) for name, parts in chats.items()]


def capture_few_shapes(monkeypatch):
    """Of Mllama's eight grids, only the one that the few cases need: each takes a CPU seconds."""
    declared = Family.graphs

    def graphs(family):
        whole = declared(family)
        kept = 1 if family.claim.family == "mllama" else None
        return replace(whole, encoder_pieces=whole.encoder_pieces[:kept])

    monkeypatch.setattr(Family, "graphs", graphs)


def expected_graphs(family, mixed=None):
    """The other families' pieces have no fixed size. By default only a GPU has mixed graphs."""
    mixed = torch.cuda.is_available() if mixed is None else mixed
    fixed = family in ("smolvlm", "llava_next", "mllama", "phi3v", "gemma3")
    stages = {"decode": "captured", "encoder": "captured" if fixed else "eager"}
    return stages | ({"mixed": "captured"} if mixed else {})


def assert_answers(llm, cases):
    params = [greedy(len(case["output_token_ids"]), logprobs=0) for case in cases]
    results = llm.chat([case["messages"] for case in cases], params, use_tqdm=False)
    for case, result in zip(cases, results, strict=True):
        [answer] = result.outputs
        assert answer.token_ids == case["output_token_ids"], (case["name"], result.error)
        assert logprobs_of(answer) == pytest.approx(case["output_logprobs"], abs=0.002), case[
            "name"
        ]
