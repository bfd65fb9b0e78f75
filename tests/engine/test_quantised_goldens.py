"""Checkpoints that each format's own library packed, against that library's answers.

They are too large to keep here. MMCORE_GOLDENS names a folder that holds them in quantised/, each
with its golden.json, and their images in families/images/.
"""

import os
from pathlib import Path

import pytest

from mmcore import LLM
from mmcore.testing import check_golden, read_golden

ROOT = os.environ.get("MMCORE_GOLDENS")
GOLDENS = sorted(Path(ROOT).resolve().glob("quantised/*/golden.json")) if ROOT else []


@pytest.mark.slow
@pytest.mark.skipif(not ROOT, reason="MMCORE_GOLDENS is not set")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("golden", GOLDENS, ids=lambda golden: golden.parent.name)
def test_alone_and_batched(tmp_path, golden, ranks):
    (tmp_path / "images").symlink_to(golden.parents[2] / "families/images")
    (tmp_path / golden.name).symlink_to(golden)
    cases = read_golden(tmp_path / golden.name)
    settings = {"dtype": "float32", "enable_prefix_caching": False, "max_model_len": 4096}
    llm = LLM(str(golden.parent), tensor_parallel_size=ranks, **settings)

    for case in cases:
        check_golden(llm, [case], tolerance=1e-4)
    check_golden(llm, cases, tolerance=1e-4)
