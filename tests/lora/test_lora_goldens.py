"""A base and two adapters that PEFT saved, against its answers.

MMCORE_GOLDENS names a folder that holds them in quantised/lora/, and images in families/images/.
"""

import os
from pathlib import Path

import pytest

from mmcore import LLM, LoRARequest
from mmcore.testing import read_golden
from support.adapters import check_cases

ROOT = os.environ.get("MMCORE_GOLDENS")


@pytest.mark.slow
@pytest.mark.skipif(not ROOT, reason="MMCORE_GOLDENS is not set")
@pytest.mark.parametrize("ranks", [1, 2])
def test_alone_and_batched(tmp_path, ranks):
    root, cases = Path(ROOT).resolve(), []
    folder = root / "quantised/lora"
    (tmp_path / "images").symlink_to(root / "families/images")
    for name in ("base", "a", "b"):
        (golden := tmp_path / f"{name}.json").symlink_to(folder / name / "golden.json")
        request = None if name == "base" else LoRARequest(name, 1, str(folder / name))
        cases += [case | {"request": request} for case in read_golden(golden)]
    llm = LLM(str(folder / "base"), dtype="float32", enable_lora=True, tensor_parallel_size=ranks)

    check_cases(llm, cases, 1e-4)
    for case in cases:
        check_cases(llm, [case], 1e-4)
