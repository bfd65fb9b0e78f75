import subprocess
from pathlib import Path

import pytest

import mmcore_kernels.cpu
from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import (
    INSTRUCTION_SETS,
    Library,
    load_library,
    usable_instruction_sets,
)


@pytest.fixture(scope="session", params=[*INSTRUCTION_SETS, "emulated_amx"])
def native(request, tmp_path_factory):
    needed = "avx512_bf16" if request.param == "emulated_amx" else request.param
    if needed not in usable_instruction_sets():
        pytest.skip(f"this processor cannot run {needed}")
    if request.param != "emulated_amx":
        return CpuKernels(load_library(request.param))
    built = tmp_path_factory.mktemp("amx") / "emulated.so"
    flags = (
        "-shared -fPIC -std=c++17 -O2 -fopenmp -fno-strict-aliasing -march=cooperlake -DMMCORE_AMX"
    )
    source = Path(mmcore_kernels.cpu.__file__).parent / "src/native.cpp"
    emulation = Path(__file__).parent / "amx_emulation.h"
    subprocess.run(["g++", *flags.split(), "-include", emulation, source, "-o", built], check=True)
    return CpuKernels(Library("amx", str(built)))
