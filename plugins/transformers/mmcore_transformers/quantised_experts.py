"""Finds experts that the checkpoint stores quantised. transformers would stack them as floats."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from mmcore.layers import Weights
from mmcore_transformers.experts import servable_activation
from mmcore_transformers.names import Names
from mmcore_transformers.parts import find_language_model

_FUSED = ("gate_up_proj", "down_proj")
_OF_ONE_EXPERT = re.compile(r"(.+)\.\d+\.(\w+)\.weight")


@dataclass(frozen=True)
class StoredExperts:
    weights: Weights  # as `Experts` takes them
    tensors: list[str]  # in the checkpoint
    activation: str


def find_quantised_experts(
    skeleton: Any, names: Names, weights: Weights
) -> dict[str, StoredExperts]:
    """By the name of the module, for those of the decoder that mmcore's kernels can run."""
    stored_under: dict[str, list[str]] = defaultdict(list)
    for stored, (own, _) in names.loaded_as.items():
        # llm-compressor saves each expert apart, even where transformers expects them stacked.
        one = _OF_ONE_EXPERT.fullmatch(own)
        stored_under[one[1] if one else own.rpartition(".")[0]].append(stored)
    found, in_decoder = {}, set(find_language_model(skeleton).modules())
    for name, module in skeleton.named_modules():
        tensors = stored_under[name]
        if module not in in_decoder or not hasattr(module, "is_transposed"):
            continue
        if not any(map(weights.is_quantised, tensors)):
            continue
        if not all(_takes_as_it_is(names, f"{name}.{own}") for own in _FUSED):
            continue
        view = _view(tensors, names.loaded_as, weights.sharded())
        if view and (activation := servable_activation(module, weights)):
            found[name] = StoredExperts(view, tensors, activation)
    return found


def _takes_as_it_is(names: Names, parameter: str) -> bool:
    """Whether transformers would leave alone a stand-in that has the parameter's name and shape."""
    own, conversion = names.convert(parameter)
    operations = conversion.operations if conversion else []
    return own == parameter and all(getattr(one, "check_dims", False) for one in operations)


def _view(tensors: list[str], loaded_as: Mapping[str, Any], weights: Weights) -> Weights | None:
    """None if transformers does more than stack, join or transpose the tensors."""
    levels, stored_names = set(), {}
    for stored in tensors:
        own, conversion = loaded_as[stored]
        kinds = [type(one) for one in conversion.operations] if conversion else []
        one = _OF_ONE_EXPERT.fullmatch(stored)
        level, last = one.groups() if one else stored.removesuffix(".weight").rsplit(".", 1)
        if one and kinds == [MergeModulelist, Concatenate]:
            role = ("gate_proj", "up_proj")[conversion.place]
        elif one and kinds == [MergeModulelist]:
            role = own.rpartition(".")[2]
        elif kinds in ([], [Transpose]):
            role = last if one else own.rpartition(".")[2]
        else:
            return None
        levels.add(level)
        stored_names[role] = last
    if len(levels) > 1 or stored_names.keys() not in (
        {*_FUSED},
        {"gate_proj", "up_proj", "down_proj"},
    ):
        return None
    return weights.at(levels.pop()).renamed(stored_names)
