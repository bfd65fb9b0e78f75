"""Checks that every family's plugin runs: goldens, published tensor names, planned rows."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mmcore import EngineArgs
from mmcore.family import Family, Source
from mmcore.layers import Weights
from mmcore_kernels.reference import ReferenceKernels
from support.chats import image_part

IMAGES = Path(__file__).parent / "images"


def golden_cases(file):
    """Cases with their images as data URLs and their runs of prompt ids written out."""
    cases = json.loads(Path(file).read_text())
    for case in cases:
        for message in case["messages"]:
            parts = message["content"] if isinstance(message["content"], list) else []
            for index, part in enumerate(parts):
                if part["type"] == "image_url":
                    parts[index] = image_part((IMAGES / part["image_url"]["url"]).read_bytes())
        runs = (run if isinstance(run, list) else [run, 1] for run in case["prompt_token_ids"])
        case["prompt_token_ids"] = [token for token, count in runs for _ in range(count)]
    return cases


def assert_goldens_pass(server, cases, tolerance=0.002):
    """Sends every case at once. A negative golden id stands for any placeholder."""

    def ask(case):
        return server.chat(
            case["messages"], max_tokens=len(case["output_token_ids"]), logprobs=True
        )

    with ThreadPoolExecutor(len(cases)) as pool:
        responses = list(pool.map(ask, cases))
    for case, response in zip(cases, responses, strict=True):
        assert response.is_success, (case["name"], response.text)
        reply = response.json()
        [choice] = reply["choices"]
        assert reply["usage"]["prompt_tokens"] == case["prompt_token_count"], case["name"]
        pairs = zip(reply["prompt_token_ids"], case["prompt_token_ids"], strict=True)
        assert all(ours == golden or golden < 0 for ours, golden in pairs), case["name"]
        assert choice["token_ids"] == case["output_token_ids"], case["name"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(case["output_logprobs"], abs=tolerance), case["name"]


def claimed(folder, **settings):
    """The family bound to a checkpoint, with nothing loaded."""
    args = EngineArgs(model=folder, **settings)
    return Family(args, Source.locate(args))


class _ShapesOnly:
    def __init__(self, shapes):
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}

    def read(self, name, shape, part):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")[part]


def build_on_meta(family, shapes):
    """Raises unless the model takes exactly these tensor names and shapes."""
    kernels = ReferenceKernels(torch.device("meta"))
    return family.build_model(Weights(_ShapesOnly(shapes), kernels, torch.bfloat16))
