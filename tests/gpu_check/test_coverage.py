"""The check leaves nothing out, and its verdicts can be failures."""

import importlib
import json
from contextlib import nullcontext

import pytest
import torch

from gpu_check import parts, rounding, running, triton_kernels
from gpu_check.goldens import GOLDENS
from gpu_check.machine import ROOT, Machine, environment
from gpu_check.results import Results, append
from mmcore import LLM
from mmcore.testing import greedy, read_golden

KERNELS = """
import triton

@triton.jit
def _helper(x): ...

@triton.jit(do_not_specialize=["n"])
def _kernel(x, n): _helper(x)

def launch(x): _kernel[(1,)](x, 1)
"""


def test_the_first_part_launches_every_triton_kernel(tmp_path):
    pytest.importorskip("triton")
    results = Results(tmp_path / "out", ["first"])
    first = parts.every_part(results.file, tmp_path, dry_run=True)[0]
    variables = environment(tmp_path, results.tuning, dry_run=True)
    runner = running.Runner(Machine("a test", 1, True), variables, tmp_path, results)
    assert set(parts.ONE_OF_EACH) < set(first.steps[0].targets)

    runner.run(running.Part("first", "", 1, [running.Tests(parts.ONE_OF_EACH), first.steps[1]]))

    assert results["first"].verdict == "passed", results.report.read_text()


def test_a_kernel_that_only_a_whole_model_launched_is_not_covered(tmp_path, monkeypatch):
    (source := tmp_path / "new.py").write_text(KERNELS)
    monkeypatch.setattr(triton_kernels, "every_kernel", lambda: triton_kernels.kernels_in([source]))
    passed, file = {"part": "first", "status": "passed", "kernels": ["new._kernel"]}, tmp_path / "r"

    append(file, test="tests/gpu_check/check_first.py::test_a_model", **passed)
    with pytest.raises(SystemExit, match=r"No test launched new\._kernel\. "):
        triton_kernels.main(str(file), "first")

    append(file, test="tests/kernels/test_cuda_new.py::test_values", **passed)
    triton_kernels.main(str(file), "first")


def test_every_file_of_checks_is_in_a_part(tmp_path):
    steps = [step for part in parts.every_part(tmp_path, tmp_path) for step in part.steps]
    targets = {target for step in steps for target in getattr(step, "targets", ())}
    files = [*ROOT.glob("tests/gpu_check/check_*.py"), ROOT / "tests/kernels/test_cuda_kernels.py"]

    assert set(files) <= {ROOT / target.partition("::")[0] for target in targets}


def test_every_family_is_checked_and_has_its_references_error():
    folders = {file.parent for file in ROOT.glob("plugins/*/tests/data/**/golden*.json")}
    plugins = {file.parent.name for file in ROOT.glob("plugins/*/pyproject.toml")}
    with_goldens = {file.relative_to(ROOT).parts[1] for file in GOLDENS.values()}

    assert folders == {file.parent for file in GOLDENS.values()}
    assert plugins - with_goldens == {"smolvlm", "transformers"}  # whose checkpoints are generated
    assert all(rounding.stored(family).median > 0 for family in GOLDENS)


@pytest.mark.parametrize(
    "family", [n if n == "gemma3" else pytest.param(n, marks=pytest.mark.slow) for n in GOLDENS]
)
def test_the_stored_errors_are_those_of_transformers(family):
    """Roughly, since each processor rounds in its own way."""
    assert rounding.stored(family).median == pytest.approx(rounding.measure(family).median, rel=0.4)


@pytest.mark.parametrize("is_right", [True, False])
def test_16_bits_do_not_hide_a_wrong_rotary_base(is_right):
    file = GOLDENS["qwen2_vl"]
    cases, config = read_golden(file), json.loads(file.with_name("config.json").read_text())
    theta = config["rope_theta"] * (1 if is_right else 1.5)
    llm = LLM(str(file.parent), dtype="bfloat16", hf_overrides={"rope_theta": theta})
    params = [greedy(len(case["output_token_ids"]), logprobs=20) for case in cases]

    results = llm.chat([case["messages"] for case in cases], params, use_tqdm=False)

    with nullcontext() if is_right else pytest.raises(AssertionError, match="transformers has"):
        rounding.assert_within(rounding.stored("qwen2_vl"), cases, results)


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setenv("MMCORE_DRY_RUN", "1")
    return importlib.import_module("gpu_check.engines")


def test_another_back_end_fails_where_triton_should_run(engines, text_model, monkeypatch):
    monkeypatch.setattr(engines, "DRY", False)
    monkeypatch.setattr(engines, "TRITON", True)

    with pytest.raises(AssertionError, match="back end"):
        engines.Engine(text_model)


def test_graphs_that_are_captured_but_never_replayed_fail(engines, text_model, monkeypatch):
    engine = engines.Engine(text_model)
    if not engine.has_graphs:
        pytest.skip("the native kernels are not built")
    monkeypatch.setattr(engine.runner, "_graphs", None)
    engine.llm.generate(["a", "b", "c"], [greedy(n) for n in (3, 9, 3)], use_tqdm=False)

    with pytest.raises(AssertionError, match="did not replay"):
        engine.assert_graphs_were_used()


@pytest.mark.parametrize("fault", [None, "wrong row", "NaN"])
def test_a_faster_setting_wins_only_if_it_is_right(fault, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tuning, in_use = importlib.import_module("gpu_check.tuning"), []
    monkeypatch.setattr(
        tuning, "rival_seconds", lambda rivals, _: {n: [9 - int(n)] for n in rivals}
    )

    def trying(launch):
        in_use[:] = [launch]
        return nullcontext()

    def run():
        out = torch.ones(500, 8)
        if fault and in_use == ["faster"]:
            out[-1] = 1.1 if fault == "wrong row" else torch.nan
        return out

    winner, _, _ = tuning.fastest(trying, ["built in", "faster"], run, torch.device("cpu"))

    assert winner == ("built in" if fault else "faster")
