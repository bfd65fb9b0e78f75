"""Takes expected values from a model of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch.nn import Module

_Model = TypeVar("_Model", bound="Module")


def randomise(model: _Model) -> _Model:
    """Give every parameter a seeded random value, and return the model in evaluation mode.

    transformers starts biases at 0 and norms at 1, which would hide mistakes in using them.
    """
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                parameter.copy_(noise * 1.5 * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(noise * 0.2 + name.endswith("weight"))
    return model.eval()


def transformers_answer(
    model: Module, inputs: Mapping[str, Any], tokens: int
) -> tuple[list[int], list[float]]:
    """The greedy token ids for one prompt, ignoring end-of-sequence, and their logprobs."""
    import torch

    ids, logprobs = [], []
    inputs = {key: value for key, value in inputs.items() if key != "attention_mask"}
    with torch.inference_mode():
        for _ in range(tokens):
            output = model(**inputs, use_cache=True)
            best = output.logits[0, -1].float().log_softmax(-1).max(-1)
            ids.append(int(best.indices))
            logprobs.append(float(best.values))
            inputs = {
                "input_ids": best.indices.view(1, 1),
                "past_key_values": output.past_key_values,
            }
    return ids, logprobs
