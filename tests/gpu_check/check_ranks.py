"""Tensor parallelism. One card can still show that NCCL starts, and that a graph can hold it."""

import pytest
import torch
from torch import distributed

from gpu_check import rounding
from gpu_check.check_families import stored_golden
from gpu_check.engines import DEVICE, DRY, HALF, TRITON, Engine
from mmcore.worker.collectives import RankGroup
from mmcore.worker.rank_info import Heartbeat, RankInfo
from mmcore_kernels import select_kernels

CARDS = 2 if DRY else torch.cuda.device_count()
SPLITS = [("qwen3_vl", HALF, 2), ("qwen3_5_moe", "float32", 2), ("mllama", "float32", 2)]
SPLITS += [("pixtral", HALF, 4)]


def test_a_graph_holds_the_collectives_of_a_group_of_one(tmp_path, request):
    kernels, x = select_kernels(DEVICE), torch.zeros(4, 1024, device=DEVICE)
    group = RankGroup(RankInfo(rendezvous=f"file://{tmp_path}/meeting"), kernels, Heartbeat())
    request.addfinalizer(distributed.destroy_process_group)

    def step():
        y = x + 1
        group.all_reduce(y)
        group.broadcast(y)
        return group.all_gather(y)[0]

    run = kernels.capture(step, 4).replay if TRITON else lambda rows: step()
    x.fill_(2)
    total = run(4).sum().item()
    del run  # NCCL waits for its graphs to go before it ends

    assert distributed.get_backend(group._tensors) == ("gloo" if DRY else "nccl")
    assert total == 3 * x.numel()


@pytest.mark.parametrize(("family", "dtype", "ranks"), SPLITS[:1] if DRY else SPLITS)
def test_ranks_answer_the_goldens(family, dtype, ranks, monkeypatch):
    if ranks > CARDS:
        pytest.skip(f"needs {ranks} GPUs, and NCCL takes no two ranks on one")
    folder, cases = stored_golden(family, monkeypatch)
    engine = Engine(folder, dtype, tensor_parallel_size=ranks)
    client = engine.llm.llm_engine._steps._client

    try:
        engine.check(cases, rounding.stored(family))
        # The ranks recover from a hang or a crash by starting again, perhaps without graphs.
        assert client.pool.restarts == 0
        assert not TRITON or engine.info.graphs["mixed"] == "captured"
    finally:
        client.shutdown()
