"""Compiles Triton's launches without a GPU, and reads the machine code that comes out."""

import re
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most for one block
ALL_SHARED_KB = SHARED_KB | {75: 64, 86: 99}  # sm_86 is as sm_89, but has no 8-bit floats
TENSOR_MEMORY_COLUMNS = 512  # of sm_100
# In nvdisasm's listing.
INSTRUCTION = re.compile(r"(@\S+ )?([A-Z]\S*) ?(.*?) ?;")
FIRST_REGISTER = re.compile(r"(?:U?P\w+, )*R(\d+)")
NO_RESULT = re.compile(r"\w*SETP|R2UR|R2P|FCHK|WARPSYNC|BAR|NANOSLEEP|RET|BRX")


def only_compile(monkeypatch, architecture):
    """From now on a launch only compiles. Returns each kernel's variants, by their hash."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled, run = defaultdict(dict), jit.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= ALL_SHARED_KB[architecture] * 1024, options
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, options
        compiled[self.__name__][kernel.hash] = kernel

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    return compiled


def registers_written(name, operands):
    found = FIRST_REGISTER.match(operands)
    if not found or NO_RESULT.match(name):
        return set()
    if re.search(r"\.128|88\.4|^HMMA", name):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|88\.2|^CS2R$", name) else 1
    return set(range(int(found[1]), int(found[1]) + count))


def overwritten_operands(text):
    """The instructions that write a register which one of Hopper's products may still be reading.

    Those products run behind the thread, in groups that it waits for. It follows every branch.
    """
    code, labels = [], {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if line.strip().endswith(":"):
            labels[line.strip(" :")] = len(code)
        elif found := INSTRUCTION.fullmatch(" ".join(line.split())):
            code.append(found.groups())
    # A state is a place in the code, and the registers of each group. The last group is open.
    faults, visited, states = set(), set(), [(0, (frozenset(),))]
    while states:
        place, groups = state = states.pop()
        if state in visited or place >= len(code):
            continue
        visited.add(state)
        guard, name, operands = code[place]
        if name.startswith("HGMMA"):
            if left := re.match(r"R\d+, R(\d+)", operands):
                groups = *groups[:-1], groups[-1] | {*range(int(left[1]), int(left[1]) + 4)}
            if "gsb0" in operands:
                groups = (*groups, frozenset())[-16:]
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(groups) and registers_written(name, operands) & frozenset().union(*groups):
            faults.add(f"{name} {operands}")
        if name.startswith("BRA"):
            states.append((labels[re.search(r"`\((.*)\)", operands)[1]], groups))
        if guard or name not in ("BRA", "EXIT") or "," in operands:
            states.append((place + 1, groups))
    return sorted(faults)


def assert_sound_code(compiled, folder):
    """Nothing spills, and no product on Hopper can lose its operand."""
    faults, tools = [], triton.knobs.nvidia

    def read(tool, option):
        command = [tool.path, option, folder / "kernel"]
        return subprocess.run(command, text=True, check=True, capture_output=True).stdout

    for name, kinds in compiled.items():
        for index, kernel in enumerate(kinds.values()):
            (folder / "kernel").write_bytes(kernel.asm["cubin"])
            if size := int(re.search(r"STACK:(\d+)", read(tools.cuobjdump, "-res-usage"))[1]):
                faults.append((name, index, f"spills {size} bytes"))
            if "wgmma" in kernel.asm["ptx"]:
                code = read(tools.nvdisasm, "-c")
                assert "HGMMA" in code and "WARPGROUP.DEPBAR" in code
                faults += [(name, index, write) for write in overwritten_operands(code)[:1]]
    assert not faults
