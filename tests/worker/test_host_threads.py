import pytest
import torch

from mmcore.worker import device
from mmcore.worker.rank_info import RankInfo


@pytest.mark.parametrize(("quota", "ranks", "threads"), [(96, 1, 4), (8, 4, 2), (2, 4, 1)])
def test_a_gpu_worker_takes_few_of_the_cores_that_it_may_use(monkeypatch, quota, ranks, threads):
    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 96)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(device, "usable_cores", lambda: quota)

    device._gpu(RankInfo(neighbours=ranks))

    assert chosen == [threads]
