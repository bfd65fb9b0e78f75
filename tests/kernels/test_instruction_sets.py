"""The families' tests run on the best instruction set. These run their goldens on the others."""

import pytest

from mmcore import LLM
from mmcore_kernels.cpu.library import INSTRUCTION_SETS, usable_instruction_sets
from support.gpu_goldens import FAMILIES, assert_answers, checkpoint_and_cases


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_goldens_pass_on_every_instruction_set(instruction_set, family, tmp_path, monkeypatch):
    usable = usable_instruction_sets()
    if instruction_set not in usable:
        pytest.skip(f"this processor cannot run {instruction_set}")
    if instruction_set == usable[-1]:
        pytest.skip(f"{instruction_set} is the best here, so the families' own tests run on it")
    folder, cases = checkpoint_and_cases(family, tmp_path, few=True)
    monkeypatch.setenv("MMCORE_CPU_ISA", instruction_set)

    assert_answers(LLM(folder, dtype="float32", max_num_seqs=2), cases)
