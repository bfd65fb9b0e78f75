"""Builds the CPU kernels and the image resizer. Everything else is in pyproject.toml."""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/mmcore_kernels/cpu/src")
# Without contraction, a value is rounded the same way in every copy of an inlined function.
COMMON = ["-std=c++17", "-O2", "-g0", "-fopenmp", "-ffp-contract=off", "-fvisibility=hidden"]
# Python's own flags include -fwrapv, which slows loops, and -Wall, which GCC's intrinsics trip.
OVERRIDES = ["-fno-wrapv", "-fno-strict-aliasing", "-Wno-uninitialized"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
X86 = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_bf16": [*AVX512, "-mavx512bf16"],
    "amx": [*AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-bf16", "-mamx-int8", "-DMMCORE_AMX"],
}
BUILDS = {"portable": [], **(X86 if platform.machine() in ("x86_64", "AMD64") else {})}
# Image workers load it without torch. At -O2, GCC would not vectorise its loops.
RESIZER = Extension(
    "mmcore.plugin._resizing",
    sources=["core/mmcore/plugin/resizing.cpp"],
    extra_compile_args=[*(flag for flag in COMMON if flag != "-fopenmp"), "-O3", *OVERRIDES],
    optional=True,  # without a compiler, Pillow serves
)


class BuildEachApart(build_ext):
    """The builds share one source file, so each needs its own folder for objects."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        apart = copy.copy(self)
        apart.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(apart, ext)


setup(
    cmdclass={"build_ext": BuildEachApart},
    ext_modules=[
        Extension(
            f"mmcore_kernels.cpu._{name}",
            sources=[str(SOURCES / "native.cpp")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[*COMMON, *flags, *OVERRIDES],
            extra_link_args=["-fopenmp"],
            optional=True,  # without a compiler, the reference back end serves
        )
        for name, flags in BUILDS.items()
    ]
    + [RESIZER],
)
