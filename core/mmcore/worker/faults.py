"""Tells a step's own failure from a shortage of memory and from a device that is lost."""

from __future__ import annotations

import os
import sys

import torch

from mmcore.errors import EngineError
from mmcore.log import logger


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    words = ("can't allocate memory", "out of memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        w in str(error) for w in words
    )


def stop_if_device_is_lost(device: torch.device) -> None:
    """Call after a failure. A sticky CUDA error fails every later call, whoever makes it."""
    if device.type != "cuda":
        return
    try:
        torch.cuda.current_stream(device).query()  # does not wait, perhaps for another rank
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        message = f"This process can no longer use {device} ({cause})."
        if _is_worker_process():
            logger.critical("%s Exiting, to be restarted.", message, exc_info=error)
            os._exit(1)
        raise EngineError(f"{message} Restart the program.") from error


def _is_worker_process() -> bool:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec is not None and spec.name.startswith("mmcore.processes.")
