"""Has transformers load the checkpoint, but for the linear layers, which are read as they pack."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mmcore.layers import Weights
from mmcore.plugin import StartupError
from mmcore_transformers.experts import serve_experts, serve_stored_experts
from mmcore_transformers.linear import ServedLinear
from mmcore_transformers.names import Names
from mmcore_transformers.parts import find_language_model
from mmcore_transformers.quantised_experts import find_quantised_experts

Shape = tuple[int, ...]


@dataclass
class _Unread:
    """transformers indexes a stored tensor when it needs it."""

    weights: Weights
    name: str
    shape: Shape
    was_read: bool = False

    def __getitem__(self, _: object) -> Tensor:
        self.was_read = True
        tensor = self.weights.read_any(self.name, self.shape)
        return tensor.clone()  # a view would keep its whole file mapped


def load_model(skeleton: Any, weights: Weights) -> Any:
    """transformers' model on the device, with its plain linear layers and experts on mmcore's."""
    shapes = weights.shapes()
    if shapes is None:
        expected, tied = skeleton.state_dict(), skeleton.all_tied_weights_keys
        shapes = {name: tuple(expected[name].shape) for name in expected if name not in tied}
    names = Names(skeleton, shapes)
    stored = _stored_linears(skeleton, names, shapes, weights.dtype)
    experts = find_quantised_experts(skeleton, names, weights)
    tensors: dict[str, Any] = {name: _Unread(weights, name, shapes[name]) for name in shapes}
    stand_in = torch.zeros((), dtype=weights.dtype).expand
    for name in (f"{layer}.weight" for layer in stored.values()):
        tensors[name] = stand_in(shapes[name])
    for module, found in experts.items():
        for name in found.tensors:
            del tensors[name]
        for name, parameter in skeleton.get_submodule(module).named_parameters(module):
            tensors[name] = stand_in(parameter.shape)
    with _quietly():
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=tensors,
            dtype=weights.dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    _check(report)
    offered = [tensor for tensor in tensors.values() if isinstance(tensor, _Unread)]
    for tensor in offered:
        if not tensor.was_read:  # as in transformers, a spare tensor does no harm
            weights.skip(tensor.name)
    # What transformers has made from a quantised weight must not be quantised a second time.
    exact = any(tensor.was_read and weights.is_quantised(tensor.name) for tensor in offered)
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if type(layer) is nn.Linear and layer.weight.dtype == weights.dtype:
            served = ServedLinear(name, layer, weights, stored.get(name), exact=exact)
            model.set_submodule(name, served)
        elif isinstance(layer, nn.MultiheadAttention):
            # It reads this layer's weight without calling it, so PEFT's update is idle there too.
            weights.skip(f"{name}.out_proj")
    for module, found in experts.items():
        serve_stored_experts(model.get_submodule(module), found.activation, found.weights)
    serve_experts(find_language_model(model.requires_grad_(False)), weights, exact=exact)
    return model.to(weights.device)


def _stored_linears(
    skeleton: Any, names: Names, shapes: Mapping[str, Shape], dtype: torch.dtype
) -> dict[str, str]:
    """The checkpoint's name for each linear layer that transformers would load as it is stored."""
    expected, sources = names.expected, {}
    for name, (own, conversion) in names.loaded_as.items():
        if conversion is None and own in expected and shapes[name] == expected[own].shape:
            sources[own] = name
    tied, in_float = skeleton.all_tied_weights_keys, skeleton._get_dtype_plan(dtype)
    found = {}
    for name, layer in skeleton.named_modules():
        weight = f"{name}.weight"
        source = sources.get(weight, "")
        plain = type(layer) is nn.Linear and source.endswith(".weight")
        if not plain or weight in (*tied, *tied.values()) or any(k in weight for k in in_float):
            continue
        prefix = source.removesuffix(".weight")
        if layer.bias is None or sources.get(f"{name}.bias") == f"{prefix}.bias":
            found[name] = prefix
    return found


def _check(report: Mapping[str, Any]) -> None:
    """transformers would fill these with random numbers."""
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise StartupError(
            f"The tensor {name} has shape {list(stored)}, but the config implies {list(wanted)}. "
            f"Check that the config belongs to these weights."
        )
    if missing := report["missing_keys"]:
        raise StartupError(
            f"The checkpoint lacks the tensor {min(missing)}. It is incomplete, or is not in the "
            f"layout that transformers' own class reads."
        )


@contextmanager
def _quietly() -> Iterator[None]:
    logging = transformers.logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
