"""The parts of the check, the most informative first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpu_check.machine import ROOT
from gpu_check.running import Part, Script, Tests

_OWN, _KERNELS = "tests/gpu_check/check_", "tests/kernels/test_cuda_"
_QUANTISED = ("quantised", "fp8", "low_rank")

# Between them these launch every Triton kernel, or the part `first` fails.
ONE_OF_EACH = [
    _KERNELS + test
    for test in (
        "kernels.py::test_scores_far_from_zero_neither_overflow_nor_vanish[triton-decode]",
        "kernels.py::test_delta_rule[triton-torch.float16-shape1]",
        "kernels.py::test_convolve[triton-torch.float16-7-2]",
        "kernels.py::test_experts[triton-torch.float16-shape1]",
        "kernels.py::test_routes[triton]",
        "kernels.py::test_gates_and_added_norms[torch.float16]",
        "kernels.py::test_norm_alone_and_after_adding[torch.float16-128-False]",
        "kernels.py::test_rotate_changes_only_its_heads_and_pairs[torch.float16-128]",
        "kernels.py::test_write_kv_changes_only_live_slots[triton-torch.float16-3-80-slots0]",
        "sampling.py::test_a_row_that_is_not_finite_says_so_and_harms_no_other[triton]",
        "sampling.py::test_seeded_noise_is_that_of_numpy[257]",
        "quantised.py::test_a_row_that_is_not_finite_spoils_no_other",
        "quantised.py::test_turing[awq-vectors]",
        "quantised.py::test_turing[awq-restored]",
        "quantised.py::test_experts_in_tall_tiles",
        "fp8.py::test_activations_round_to_the_nearest_code_and_ties_to_the_even_one",
        "low_rank.py::test_what_is_not_finite_reaches_only_its_own_rows[triton]",
        "low_rank.py::test_activate_leaves_its_input_alone[triton-torch.float16-True]",
    )
]
_TUNED = [
    *(f"kernels.py::test_{name}" for name in ("paged_attention", "packed_attention")),
    *(f"kernels.py::test_{name}" for name in ("experts", "delta_rule")),
    "quantised.py::test_many_rows",
]


def kernel_test_files() -> list[str]:
    """Those that run on a GPU if there is one."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    own = (file for file in files if "= device_and_dtypes()" in file.read_text())
    return [file.relative_to(ROOT).as_posix() for file in own]


def every_part(
    results: Path, model: Path, urls: Sequence[str] = (), dry_run: bool = False, triton: bool = True
) -> list[Part]:
    """Without `triton`, as on a card older than Ampere, the steps that need it are left out."""

    def benchmark(name: str, *arguments: str) -> Script:
        command = [f"benchmarks/{name}.py", *arguments]
        rehearsed = ["-m", "support.gpu_interpreter", *command, "--dry-run"]
        return Script(name, rehearsed if dry_run else command)

    def serving(*arguments: str) -> Script:
        rounds = ["--rounds=1"] * dry_run
        return benchmark("gpu_serving", f"--model={model}", *arguments, *rounds)

    files = kernel_test_files()
    quantised = [file for file in files if any(word in file for word in _QUANTISED)]
    coverage = Script("every kernel", ["-m", "gpu_check.triton_kernels", str(results), "first"])
    variants = ["adapters"] if dry_run else ["int4", "int8", "adapters", "--streams=32"]
    tuning = [
        Tests([f"{_OWN}tuning.py::test_a_candidate_is_right"], alone=dry_run),
        Tests([f"{_OWN}tuning.py::test_the_fastest_is_kept"], alone=True),
        Tests([_KERNELS + test for test in _TUNED], sampled=dry_run),
    ]
    parts = [
        Part(
            "first",
            "the back end, two whole models, and each kernel once",
            2,
            [Tests([f"{_OWN}first.py", *ONE_OF_EACH]), *[coverage] * triton],
        ),
        Part(
            "kernels",
            "attention, sampling and the other kernels, in every dtype",
            2.5,
            [Tests([file for file in files if file not in quantised], sampled=dry_run)],
        ),
        Part(
            "serving",
            "Pixtral-12B's first token, decode and throughput",
            5,
            [serving("mmcore", *(urls or ["transformers"]))],
        ),
        Part("families", "every family's answers", 3, [Tests([f"{_OWN}families.py"])]),
        Part(
            "features",
            "int8, int4, adapters, drafts, sampling and video",
            2,
            [Tests([f"{_OWN}features.py"])],
        ),
        Part(
            "quantised",
            "the kernels for quantised weights, FP8 and adapters",
            2,
            [Tests(quantised, sampled=dry_run)],
        ),
        Part("ranks", "NCCL and tensor parallelism", 0.5, [Tests([f"{_OWN}ranks.py"], alone=True)]),
        Part(
            "attention",
            "Triton's attention timed against torch's",
            1,
            [benchmark("gpu_attention")] * triton,
        ),
        Part("tuning", "the fastest launch settings that are right", 2.5, tuning * triton),
        Part("products", "a product timed in each layout", 1.5, [benchmark("gpu_products")]),
        Part("variants", "Pixtral-12B in int4, in int8 and with adapters", 5, [serving(*variants)]),
    ]
    return [replace(part, minutes=part.minutes / 10) for part in parts] if dry_run else parts
