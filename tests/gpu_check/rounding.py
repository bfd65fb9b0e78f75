"""How far 16 bits may move an answer, judged by how far they move transformers' own.

python -m gpu_check.rounding measures that for every stored golden, and writes rounding.json.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from gpu_check.goldens import GOLDENS
from mmcore import RequestOutput
from mmcore.testing import TransformersReference, read_golden

Case = Mapping[str, Any]

STORED = Path(__file__).with_suffix(".json")
# transformers does not read Mistral's own format. These hold the same weights in its format.
_TWINS = {"pixtral_native": "pixtral", "ministral3_native": "ministral3"}
_CLASSES = {"lighton_ocr": "LightOnOcrForConditionalGeneration"}  # its config has an older name
_LIKELIEST = 4  # tokens that are compared at each position
# Two computations that round equally often have errors of one size, but never the same ones.
_MEDIAN_FACTOR, _LARGEST_FACTOR = 2, 3


class Rounding(NamedTuple):
    """Of the absolute errors in logprobs."""

    median: float
    largest: float

    @classmethod
    def of(cls, errors: Sequence[float]) -> Rounding:
        return cls(round(median(errors), 5), round(max(errors), 5))


def of_transformers(
    folder: str | Path, cases: Sequence[Case], reference: TransformersReference | None = None
) -> Rounding:
    """bfloat16 against float32, along the cases' answers, on the device of the `reference`."""
    reference = reference or TransformersReference(folder)
    exact = reference.model
    # Loaded anew, since a cast would round the rotary frequencies too, and overstate the error.
    options = {"dtype": torch.bfloat16, "experts_implementation": "eager"}
    rounded = type(exact).from_pretrained(folder, **options).to(exact.device)
    errors = []
    for case in cases:
        inputs, answer, rows = reference.inputs(case["messages"]), case["output_token_ids"][:-1], []
        for reference.model in rounded, exact:
            rows.append(reference.logprobs(_on_model(inputs, reference.model), answer))
        errors += _differences(*rows)
    return Rounding.of(errors)


def assert_within(
    rounding: Rounding, cases: Sequence[Case], results: Sequence[RequestOutput]
) -> None:
    errors = [_errors(case, result) for case, result in zip(cases, results, strict=True)]
    ours = Rounding.of([error for own in errors for error in own])
    worst = cases[max(range(len(cases)), key=lambda index: max(errors[index]))]["name"]
    told = f"ours is {ours}, at its worst in {worst!r}; transformers has {rounding}"
    assert ours.median <= _MEDIAN_FACTOR * rounding.median, told
    assert ours.largest <= _LARGEST_FACTOR * rounding.largest, told


def _errors(case: Case, result: RequestOutput) -> list[float]:
    """In the logprobs of the reference's tokens, up to the first that rounding has changed."""
    [answer], errors = result.outputs, []
    expected = zip(case["output_token_ids"], case["output_logprobs"], strict=True)
    for own, row, (token, logprob) in zip(
        answer.token_ids, answer.logprobs, expected, strict=False
    ):
        # A token that is not among the alternatives is at best as likely as the last of them.
        found = row[token].logprob if token in row else min(one.logprob for one in row.values())
        # The reference gives no token more than its own, so the excess is an error too.
        errors.append(max(abs(found - logprob), row[own].logprob - logprob))
        if own != token:
            break
    return [math.inf if math.isnan(error) else error for error in errors]


def move(reference: TransformersReference, device: torch.device) -> None:
    """For a model that is too large for one core."""
    inputs = reference.inputs
    reference.model.to(device)
    reference.inputs = lambda *given: _on_model(inputs(*given), reference.model)


def _on_model(inputs: Mapping[str, Any], model: Any) -> dict[str, Any]:
    return {
        key: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for key, value in inputs.items()
    }


def _differences(rounded: torch.Tensor, exact: torch.Tensor) -> list[float]:
    return (rounded - exact).abs().gather(1, exact.topk(_LIKELIEST).indices).flatten().tolist()


def _of_phi3s_decoder(folder: Path, cases: Sequence[Case]) -> Rounding:
    """transformers has no class for Phi-3-vision's tower, so only text is measured."""
    settings = json.loads((folder / "config.json").read_text())
    config = transformers.Phi3Config(**{k: v for k, v in settings.items() if k != "model_type"})
    models = [
        transformers.Phi3ForCausalLM.from_pretrained(folder, config=config, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    ]
    errors = []
    for case in (case for case in cases if min(case["prompt_token_ids"]) >= 0):
        answer = case["output_token_ids"]
        ids = torch.tensor([case["prompt_token_ids"] + answer[:-1]])
        with torch.inference_mode():
            logits = [model(ids, logits_to_keep=len(answer)).logits[0] for model in models]
        errors += _differences(*(own.float().log_softmax(-1) for own in logits))
    return Rounding.of(errors)


def measure(family: str) -> Rounding:
    file = GOLDENS[_TWINS.get(family, family)]
    folder, cases = file.parent, read_golden(file)
    if family == "phi3v":
        return _of_phi3s_decoder(folder, cases)
    return of_transformers(folder, cases, TransformersReference(folder, _CLASSES.get(family)))


def stored(family: str) -> Rounding:
    return Rounding(*json.loads(STORED.read_text())[_TWINS.get(family, family)])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    lines = [f' "{name}": {json.dumps(measure(name))}' for name in GOLDENS if name not in _TWINS]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
