"""mmcore doctor"""

from __future__ import annotations

import argparse
import platform
from typing import Any

from mmcore.args import EngineArgs
from mmcore.errors import StartupError
from mmcore.version import __version__

_LIBRARIES = ("torch", "transformers", "triton", "flash-attn", "ray", "pillow-heif")


def add_command(commands: Any) -> None:
    summary = "show devices, memory, back ends and plugins, and test the ranks' connection"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        metavar="N",
        help="default: every GPU, or 2 on a CPU",
    )
    parser.add_argument("--distributed-executor-backend", default="mp", metavar="mp|ray")
    parser.add_argument("--step-timeout", type=float, default=60.0, metavar="SECONDS")


def run(options: argparse.Namespace) -> None:
    import torch

    from mmcore.family.discovery import discover
    from mmcore.log import show_logs
    from mmcore.machine import available_memory
    from mmcore.processes.replica import Replica
    from mmcore.worker.memory import readable
    from mmcore_kernels import select_kernels

    def show(name: str, text: str) -> None:
        print(f"{name:<12} {text}", flush=True)

    def backend(device: torch.device) -> str:
        try:
            return select_kernels(device).description
        except ValueError as error:
            return str(error)

    show_logs()
    show("mmcore", f"{__version__}, Python {platform.python_version()}, {platform.platform()}")
    show("libraries", ", ".join(map(_versioned, _LIBRARIES)))
    room = f"{torch.get_num_threads()} threads, {readable(available_memory())} free"
    show("cpu", f"{room}; back end: {backend(torch.device('cpu'))}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(gpus):
        card, (free, total) = (
            torch.cuda.get_device_properties(index),
            torch.cuda.mem_get_info(index),
        )
        name, room = (
            f"{card.name} (sm_{card.major}{card.minor})",
            f"{readable(free)} of {readable(total)} free",
        )
        show(f"cuda:{index}", f"{name}, {room}; back end: {backend(torch.device('cuda', index))}")
    if not gpus:
        show("cuda", "no device")
    for plugin in discover():
        state = f" failed to load: {plugin.failure}" if plugin.failure else ": "
        show("plugin", plugin.name + state + ", ".join(plugin.families))

    args = EngineArgs(
        tensor_parallel_size=options.tensor_parallel_size or gpus or 2,
        distributed_executor_backend=options.distributed_executor_backend,
        step_timeout=options.step_timeout,
    )
    if args.tensor_parallel_size == 1:
        return show("all-reduce", "not tested: there is one rank")
    replica = Replica(args, None)
    try:
        replica.start()
    except StartupError:
        show("all-reduce", f"failed on {args.tensor_parallel_size} ranks")
        raise
    finally:
        replica.retire()
    needs = "".join(
        f", but only with {name}={value}" for name, value in replica.environment.items()
    )
    return show("all-reduce", f"passed on {args.tensor_parallel_size} ranks{needs}")


def _versioned(library: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"{library} {version(library)}"
    except PackageNotFoundError:
        return f"no {library}"
