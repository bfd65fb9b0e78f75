"""Opens a worker's device, and joins the other ranks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from mmcore.args import EngineArgs
from mmcore.errors import StartupError
from mmcore.machine import available_memory, usable_cores
from mmcore.worker.collectives import RankGroup
from mmcore.worker.rank_info import Heartbeat, RankInfo
from mmcore_kernels import Kernels, select_kernels

T = TypeVar("T")

# Beside a GPU, torch's threads only copy, and idle ones spin on cores that the frontend needs.
_GPU_HOST_THREADS = 4


@dataclass(frozen=True)
class Device:
    kernels: Kernels
    dtype: torch.dtype
    rank_info: RankInfo
    group: RankGroup | None

    @property
    def kind(self) -> str:
        return self.kernels.device.type

    def all_gather(self, own: T) -> list[T]:
        return self.group.all_gather_object(own) if self.group else [own]

    def usable_memory(self, share: float) -> int:
        """The least that any rank may still take. They measure at the same moment."""
        self.all_gather(None)
        if self.kind == "cpu":
            return min(self.all_gather(int(available_memory(self.rank_info.neighbours) * share)))
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return min(
            self.all_gather(int(min(free * 0.95, total * share - torch.cuda.memory_reserved())))
        )


def open_device(
    args: EngineArgs, rank_info: RankInfo, heartbeat: Heartbeat, config: Mapping[str, Any]
) -> Device:
    device = (
        _gpu(rank_info)
        if args.device != "cpu" and torch.cuda.is_available()
        else _cpu(args, rank_info)
    )
    dtype = _automatic_dtype(device, config) if args.dtype == "auto" else getattr(torch, args.dtype)
    try:
        kernels = select_kernels(device, args.attention_backend, dtype)
    except ValueError as error:
        raise StartupError(str(error)) from None
    kernels.on_progress = heartbeat.beat
    opened = Device(
        kernels,
        dtype,
        rank_info,
        RankGroup(rank_info, kernels, heartbeat) if rank_info.size > 1 else None,
    )
    if len(set(choices := opened.all_gather(f"{dtype} in pages of {kernels.page_size}"))) > 1:
        raise StartupError(
            f"The ranks chose differently: {'; '.join(choices)}. Set --dtype and "
            f"--attention-backend to what all their devices support."
        )
    return opened


def _automatic_dtype(device: torch.device, config: Mapping[str, Any]) -> torch.dtype:
    if device.type == "cpu":
        return torch.bfloat16  # the only 16-bit type that processors multiply directly
    stored_as_half = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 and not stored_as_half else torch.float16


def _gpu(rank_info: RankInfo) -> torch.device:
    if rank_info.device_index is not None:
        if rank_info.device_index >= (count := torch.cuda.device_count()):
            raise StartupError(
                f"{rank_info.neighbours} GPUs are needed, but torch sees {count}. Lower the "
                f"tensor- or data-parallel size, or check CUDA_VISIBLE_DEVICES."
            )
        torch.cuda.set_device(rank_info.device_index)
    _limit_threads(rank_info, _GPU_HOST_THREADS)
    return torch.device("cuda", torch.cuda.current_device())


def _cpu(args: EngineArgs, rank_info: RankInfo) -> torch.device:
    if args.device == "cuda":
        raise StartupError("torch sees no CUDA device. Check the driver, or use --device cpu.")
    _limit_threads(rank_info, torch.get_num_threads())
    return torch.device("cpu")


def _limit_threads(rank_info: RankInfo, most: int) -> None:
    usual = torch.get_num_threads()  # more threads than a cgroup's quota would be throttled
    threads = max(1, min(most, min(usual, usable_cores()) // rank_info.neighbours))
    if threads < usual and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
