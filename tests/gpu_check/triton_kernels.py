"""Which Triton kernels the source has, and which of them were launched.

python -m gpu_check.triton_kernels RESULTS PART fails unless that part launched them all.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_check.machine import ROOT
from gpu_check.results import read

_SOURCES = ("core/**/*.py", "kernels/**/*.py", "plugins/*/mmcore_*/**/*.py")


def kernels_in(files: Iterable[Path]) -> set[str]:
    """As `module.name`. A function that another of Triton's uses is a part of that one."""
    texts = ((file, text) for file in files if "triton" in (text := file.read_text()))
    jitted = [
        (file.stem, node)
        for file, text in texts
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
        and any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    called = {
        (module, ast.unparse(node.func).rpartition(".")[2])
        for module, function in jitted
        for node in ast.walk(function)
        if isinstance(node, ast.Call)
    }
    public = {name for _, name in called if not name.startswith("_")}
    return {
        f"{module}.{function.name}"
        for module, function in jitted
        if (module, function.name) not in called and function.name not in public
    }


def every_kernel() -> set[str]:
    return kernels_in(file for pattern in _SOURCES for file in ROOT.glob(pattern))


def watch_launches() -> set[str]:
    """A set that each launch from now on adds its kernel to."""
    launched: set[str] = set()
    if not find_spec("triton"):
        return launched
    from triton.runtime.jit import KernelInterface

    with_grid = KernelInterface.__getitem__

    def noting(kernel: Any, grid: Any) -> Any:
        function = kernel
        while hasattr(function, "fn"):
            function = function.fn
        launched.add(f"{function.__module__.rpartition('.')[2]}.{function.__name__}")
        return with_grid(kernel, grid)

    KernelInterface.__getitem__ = noting
    return launched


def main(file: str, part: str) -> None:
    tests = read(Path(file))[part].tests
    # A whole model launches kernels too, but only a kernel's own test compares its values.
    own = (record for name, record in tests.items() if not name.startswith("tests/gpu_check/"))
    launched, kernels = {name for one in own for name in one.get("kernels", ())}, every_kernel()
    if missed := ", ".join(sorted(kernels - launched)):
        sys.exit(f"No test launched {missed}. Add one to ONE_OF_EACH in tests/gpu_check/parts.py.")
    print(f"All {len(kernels)} Triton kernels were launched by their tests.")


if __name__ == "__main__":
    main(*sys.argv[1:])
