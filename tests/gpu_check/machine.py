"""What the check runs on, and the environment that stands in for an install.

Run as a module, it prints that description. That way the check's own process never opens the GPU.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from support.checkouts import import_path

ROOT = Path(__file__).resolve().parents[2]

_NEEDED = ("torch", "triton", "transformers", "pluggy", "PIL", "safetensors", "pytest")
_GIB = 1 << 30
_LARGEST_TEST, _WORKER_ON_DEVICE, _WORKER_ON_HOST = 9 * _GIB, 2 * _GIB, 4 * _GIB
_MOST_WORKERS = 24
_PROBE_SECONDS = 180
_DRY_RUN = {"MMCORE_CPU_ENCODER_GRAPHS": "1", "MMCORE_CPU_MIXED_GRAPHS": "1"}
_DRY_RUN |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class CannotCheck(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    description: str
    workers: int  # processes that fit at once
    triton: bool  # whether its kernels run here, if only in the interpreter


def environment(scratch: Path, tuning: Path, dry_run: bool) -> dict[str, str]:
    helpers = ROOT / "tests", ROOT / "benchmarks"
    path = [*import_path(ROOT, scratch), *helpers, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "MMCORE_CACHE_DIR": "off",
        "MMCORE_TUNING_DIR": str(tuning),
        "MMCORE_DRY_RUN": str(int(dry_run)),
        "TRITON_INTERPRET": str(int(dry_run)),
        **(_DRY_RUN if dry_run else {}),
    }


def examine(variables: dict[str, str], workers: int | None = None) -> Machine:
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise CannotCheck(f"{sys.executable} lacks {', '.join(missing)}. Name another as PYTHON=.")
    command = [sys.executable, "-m", "gpu_check.machine"]
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise CannotCheck(f"The GPU did not answer within {_PROBE_SECONDS} s.") from None
    if done.returncode:
        raise CannotCheck(done.stderr.strip() or f"Opening the GPU ended with {done.returncode}.")
    found = json.loads(done.stdout.splitlines()[-1])
    return Machine(**found | {"workers": workers or found["workers"]})


def _describe() -> Machine:
    from mmcore.machine import available_memory, usable_cores

    cores = usable_cores()
    workers = min(cores, available_memory() // _WORKER_ON_HOST, _MOST_WORKERS)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    if os.environ["MMCORE_DRY_RUN"] == "1":
        return Machine(f"A dry run on the CPU; {libraries}", max(1, min(workers, 2)), True)

    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so nothing was checked. ARGS=--dry-run rehearses on the CPU.")
    import triton

    card, free = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info(0)[0]
    if card.major >= 8:  # or else every test would fail, each after its own start
        triton.runtime.driver.active.get_current_target()
    description = (
        f"{torch.cuda.device_count()} x {card.name} (sm_{card.major}{card.minor}, "
        f"{free / _GIB:.0f} GiB free), {cores} cores; {libraries}, triton {triton.__version__}"
    )
    workers = min(workers, (free - _LARGEST_TEST) // _WORKER_ON_DEVICE)
    return Machine(description, max(1, workers), card.major >= 8)


if __name__ == "__main__":
    print(json.dumps(asdict(_describe())))
