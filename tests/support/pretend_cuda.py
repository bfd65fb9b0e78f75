"""Fake CUDA tensors: they say that they are on a GPU, and keep their values on the host.

They show device mix-ups and waits, and nothing about CUDA itself. `install` changes torch for good,
so call it only in a process of its own.
"""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from mmcore.worker import device as opening
from mmcore.worker import profile
from mmcore_kernels import Kernels, Routing, StateArray, Visibility, select_kernels
from mmcore_kernels.capture_safety import CaptureSafety, tensors_in
from mmcore_kernels.interface import LowRank

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
counts = Counter()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    # A CPU build of torch cannot index a CUDA tensor, so only Python is told that this is one.
    device, is_cuda, is_meta = CUDA, True, False

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="meta"
        )
        tensor.held = held
        return tensor

    def __setitem__(self, index, value):
        super().__setitem__(
            index, torch.as_tensor(value) if isinstance(value, float | int) else value
        )

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _on_host(value):
    if isinstance(value, torch.device):
        return CPU
    return value.held if isinstance(value, OnDevice) else value


def _run(func, args, kwargs):
    tensors = tensors_in((args, kwargs))
    target = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.device)), None)
    remote = [x for x in tensors if isinstance(x, OnDevice)]
    if not remote and target in (None, CPU):
        return func(*args, **kwargs)
    if (
        remote
        and any(x.is_cpu and x.dim() for x in tensors)
        and func != torch.ops.aten.copy_.default
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device ({func})")
    result = func(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
    if target == CPU:
        counts["reads"] += 1
        return result.clone()
    if not remote:
        return OnDevice(result.clone())
    given = {id(_on_host(x)): x for x in tensors}

    def placed(x):
        return given[id(x)] if id(x) in given else OnDevice(x)

    return tree_map(lambda x: placed(x) if isinstance(x, torch.Tensor) else x, result)


class _Placement(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _demand_device(value):
    if isinstance(value, Visibility | StateArray | Routing | LowRank):
        tensors = {k: v for k, v in vars(value).items() if isinstance(v, torch.Tensor)}
        return replace(value, **tree_map(_demand_device, tensors))
    if isinstance(value, torch.Tensor) and not isinstance(value, OnDevice):
        raise RuntimeError("A kernel was given a host tensor.")
    return _on_host(value)


def _kernel(name):
    def call(self, *args, **kwargs):
        with _disable_current_modes():
            args, kwargs = tree_map(_demand_device, (args, kwargs))
            result = getattr(self._real, name)(*args, **kwargs)
            return None if result is None else OnDevice(result)

    return call


class PretendKernels(Kernels):
    name = description = "pretend"
    device, page_size, can_capture = CUDA, 32, True
    linear, embed, norm, rotate = map(_kernel, ["linear", "embed", "norm", "rotate"])
    new_cache, write_kv, attention = map(_kernel, ["new_cache", "write_kv", "attention"])
    gate, experts, convolve, delta_rule = map(
        _kernel, ["gate", "experts", "convolve", "delta_rule"]
    )
    activate, add_low_rank = map(_kernel, ["activate", "add_low_rank"])

    def __init__(self):
        self._real = select_kernels(CPU)

    @property
    def _substitute(self):
        return self._real._substitute

    @_substitute.setter
    def _substitute(self, substitute):
        self._real._substitute = substitute

    def _can_coarsen(self, matrix):
        return self._real._can_coarsen(matrix)

    def _coarsen(self, matrix, importance):
        with _disable_current_modes():
            return self._real._coarsen(matrix, importance)

    def pack_experts(self, weights, **options):
        with _disable_current_modes():
            return self._real.pack_experts(weights, **options)

    def route(self, *args, **kwargs):
        with _disable_current_modes():
            args, kwargs = tree_map(_demand_device, (args, kwargs))
            routing = self._real.route(*args, **kwargs)
            return Routing(OnDevice(routing.ids), OnDevice(routing.shares))

    def _pack(self, weight, bias, gated, scheme):
        weight = weight.dense()  # a plugin may have computed it on the device
        with _disable_current_modes():
            return self._real.pack(_on_host(weight), _on_host(bias), gated=gated, scheme=scheme)

    def capture(self, function, rows):
        function()
        with CaptureSafety(CUDA):
            function()
        return SimpleNamespace(replay=lambda rows: function())


def _select(device, *args):
    return PretendKernels() if device.type == "cuda" else select_kernels(device, *args)


def _pinned(tensor):
    copy = tensor.clone()
    copy.pinned = True
    return copy


def install():
    """Returns the mode under which the device exists."""
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor would copy unseen
    torch.Tensor.pin_memory = _pinned
    torch.Tensor.is_pinned = lambda tensor: hasattr(tensor, "pinned")
    event = SimpleNamespace(
        record=lambda stream: None,
        synchronize=lambda: counts.update(["waits"]),
        query=lambda: True,
        elapsed_time=lambda later: 1.0,
    )
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_capability": (9, 0),
        "mem_get_info": (1 << 30, 1 << 30),
        "memory_reserved": 0,
        "max_memory_reserved": 0,
        "reset_peak_memory_stats": None,
        "empty_cache": None,
        "current_stream": SimpleNamespace(query=lambda: True),
        "Event": event,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    opening.select_kernels = _select
    profile._GPU_PIECE_BUDGET = 1300  # two tiles of CLIP's
    return _Placement()
