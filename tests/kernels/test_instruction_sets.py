"""The families' tests run on the best instruction set. These run their goldens on the others."""

import pytest

from mmcore import LLM
from mmcore_kernels.cpu.library import usable_instruction_sets
from support.gpu_goldens import FAMILIES, assert_answers, checkpoint_and_cases


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_goldens_pass_on_every_instruction_set(family, tmp_path, monkeypatch):
    folder, cases = checkpoint_and_cases(family, tmp_path, few=True)

    for instruction_set in usable_instruction_sets()[:-1]:
        monkeypatch.setenv("MMCORE_CPU_ISA", instruction_set)
        assert_answers(LLM(folder, dtype="float32", max_num_seqs=2), cases)
