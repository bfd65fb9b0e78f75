"""What a rank says at a roll call. On a GPU its group does not see a graph's collectives."""

from types import SimpleNamespace

import pytest
import torch

from mmcore import LLM
from mmcore.step import Chunk, Phase, StepPlan
from mmcore.worker import capture
from mmcore.worker.lockstep import Leader


@pytest.mark.parametrize(("phase", "tokens"), [(Phase.PREFILL, 5), (Phase.DECODE, 1)])
def test_a_rank_that_failed_before_a_replay_is_told_from_one_that_failed_after_it(
    text_model, monkeypatch, phase, tokens
):
    monkeypatch.setenv("MMCORE_CPU_MIXED_GRAPHS", "1")
    monkeypatch.setattr(capture, "mixed_sizes", lambda width, rows: [16])
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    llm = LLM(text_model, device="cpu", max_num_seqs=2, speculative_config="none")
    runner, said = llm.llm_engine._steps.core._runner, []
    group = SimpleNamespace(
        collectives=0,
        broadcast_object=lambda message: message,
        all_gather_object=lambda own: said.append(own) or [own],
    )
    plan = StepPlan([Chunk(0, phase, 0, [1] * tokens, runner._buffers.dummy_views([0])[0])])

    for owner, name in [(runner._buffers, "fill")] * 2 + [(runner.encoder, "advance")]:
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(owner, name, None)
            Leader(runner, group).launch(plan)

    before, again, after = said
    assert before == again != after
