"""Runs transformers' stacked experts on mmcore's `Experts`, where both compute the same."""

from __future__ import annotations

import copy
import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from mmcore.layers import Experts, Weights

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu")
_TRIAL_ROWS = 4


def serve_experts(language: nn.Module, weights: Weights, *, exact: bool) -> None:
    """The modules must still be on the host. Each one's tensors are freed before the next packs.

    If `exact`, they are sharded but never quantised.
    """
    decoder = replace(weights, ranks=weights.sharded().ranks) if exact else weights.sharded()
    for module in language.modules():
        if _is_plain(module, weights) and (activation := _activation(module)):
            _serve(module, activation, weights, decoder)


def servable_activation(unloaded: Any, weights: Weights) -> str | None:
    """For a module on the meta device: its activation, if `Experts` computes the same as it does.

    It is tried as two experts with random weights.
    """
    trial, random = copy.copy(unloaded), torch.Generator().manual_seed(0)
    trial.num_experts, trial._parameters = 2, {}
    for name, parameter in unloaded.named_parameters(recurse=False):
        values = torch.randn(2, *parameter.shape[1:], generator=random)
        values *= parameter.shape[-1] ** -0.5
        trial._parameters[name] = nn.Parameter(values.to(weights.dtype), requires_grad=False)
    activation = _activation(trial) if _is_plain(trial, weights) else None
    return activation if activation and _agrees(trial, activation, weights) else None


def serve_stored_experts(module: Any, activation: str, stored: Weights) -> None:
    """Packs the checkpoint's own tensors. The module holds only stand-ins of their shapes."""
    count, width, hidden = _tensors(module)[1].shape
    _replace(module, Experts(stored, width, hidden, count, 1, activation), stored.dtype)


def find_routers(language: nn.Module) -> set[nn.Module]:
    """The linear layers beside stacked experts that give one logit for each of them."""
    return {
        layer
        for block in language.modules()
        for experts in block.children()
        if hasattr(experts, "is_transposed") and hasattr(experts, "num_experts")
        for layer in block.modules()
        if getattr(layer, "out_features", None) == experts.num_experts
    }


def _is_plain(module: Any, weights: Weights) -> bool:
    """Whether it follows transformers' experts interface, with two matrices and nothing else."""
    held = dict(module.named_parameters()) | dict(module.named_buffers())
    if held.keys() != {"gate_up_proj", "down_proj"} or not hasattr(module, "is_transposed"):
        return False
    if any(tensor.dim() != 3 or tensor.dtype != weights.dtype for tensor in held.values()):
        return False
    gate_up, down = _tensors(module)
    count, width, hidden = down.shape
    return (
        gate_up.shape == (count, 2 * hidden, width)
        and getattr(module, "num_experts", None) == count
        and hidden >= weights.sharded().ranks.size
    )


def _tensors(module: Any) -> tuple[Tensor, Tensor]:
    """Each is [experts, outputs, inputs]."""
    gate_up, down = module.gate_up_proj.detach(), module.down_proj.detach()
    return (gate_up.mT, down.mT) if module.is_transposed else (gate_up, down)


def _activation(module: Any) -> str | None:
    """The values go far past those of any trial, so that a clamp shows."""
    sizes = torch.logspace(-2, 4, 64)
    gate = torch.cat([sizes, -sizes]).repeat(2)
    up = torch.cat([sizes, sizes, -sizes, -sizes])
    theirs = module._apply_gate(torch.cat([gate, up])[None])[0]
    for name in _ACTIVATIONS:
        if torch.allclose(theirs / up, ACT2FN[name](gate), rtol=1e-5, atol=1e-5):
            return name
    return None


def _build(weights: Weights, gate_up: Tensor, down: Tensor, activation: str) -> Experts:
    count, width, hidden = down.shape
    return Experts(weights, width, hidden, count, 1, activation, tensors=(gate_up, down))


def _serve(module: Any, activation: str, weights: Weights, decoder: Weights) -> None:
    if _agrees(module, activation, weights):
        _replace(module, _build(decoder, *_tensors(module), activation), weights.dtype)


def _replace(module: Any, experts: Experts, dtype: torch.dtype) -> None:
    module.forward = partial(_forward, experts, dtype)
    del module.gate_up_proj, module.down_proj


def _agrees(module: Any, activation: str, weights: Weights) -> bool:
    """The probe shares the served experts, so it would miss a difference.

    The first and last experts are tried, whole and not quantised, so every rank decides alike.
    """
    gate_up, down = _tensors(module)
    chosen = torch.tensor(sorted({0, len(down) - 1}))
    random = torch.Generator().manual_seed(0)
    x = torch.randn(_TRIAL_ROWS, down.shape[1], generator=random).to(weights.dtype)
    ids = torch.arange(len(chosen)).repeat(_TRIAL_ROWS, 1)
    shares = torch.rand(ids.shape, generator=random).to(weights.dtype)
    # The class's own loop runs on the host in any dtype, unlike what the interface may pick.
    theirs = inspect.unwrap(type(module).forward)(module, x, chosen[ids], shares).float()
    trial = _build(weights, gate_up[chosen], down[chosen], activation)
    ours = trial.routed(*(one.to(weights.device) for one in (x, ids, shares))).cpu()
    rounding = max(1e-4, 4 * torch.finfo(weights.dtype).eps)
    return bool((ours - theirs).norm() <= rounding * theirs.norm())


def _forward(
    experts: Experts,
    dtype: torch.dtype,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    rows = hidden_states.to(dtype).contiguous()
    return experts.routed(rows, top_k_index, top_k_weights).to(hidden_states.dtype)
