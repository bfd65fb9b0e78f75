"""What a graph's proof lets through in 16 bits, and the sizes that a GPU captures."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mmcore import LLM
from mmcore.layers.basic import Linear, RowParallelLinear
from mmcore.worker import graphs
from mmcore.worker.graphs import DecodeGraphs, check_replay, decode_sizes
from mmcore_kernels import CaptureError


@pytest.fixture(scope="module")
def engine(vision_model):
    return LLM(vision_model, dtype="bfloat16", device="cpu", max_num_seqs=8, enforce_eager=True)


def prove(engine, capture):
    runner, capacity = engine.llm_engine._steps.core._runner, engine._frontend.worker_info.capacity
    kernels = SimpleNamespace(capture=partial(capture, runner._buffers))
    with torch.inference_mode():
        DecodeGraphs(kernels, runner._decoder, runner._buffers, [1, 2, 8], capacity)


@pytest.fixture
def on_four_gpus(monkeypatch):
    """The ranks' parts are summed in bfloat16, and in the opposite order inside a graph."""
    order = [0, 1, 2, 3]

    def summed(self, x, *, as_float=False, add_to=None):
        owners = torch.arange(x.shape[1]) * 4 // x.shape[1]
        total = sum(Linear.__call__(self, x * (owners == rank)) for rank in order)
        return total.float() if add_to is None else add_to.add_(total)

    def capture(buffers, function, rows):
        def replay(rows):
            order.reverse()
            logits = function()
            order.reverse()
            return logits

        return SimpleNamespace(replay=replay)

    monkeypatch.setattr(RowParallelLinear, "__call__", summed)
    return capture


def test_another_order_of_reduction_passes_in_16_bits_only(engine, on_four_gpus, monkeypatch):
    with pytest.raises(CaptureError, match="differ from eager"):
        prove(engine, on_four_gpus)

    monkeypatch.setattr(graphs, "rounding_of", lambda buffers: torch.bfloat16)
    prove(engine, on_four_gpus)


@pytest.mark.parametrize(
    "stale",
    [
        lambda buffers: buffers.token_ids,
        lambda buffers: buffers.groups[0]._fields.device[1],
        lambda buffers: buffers.groups[0]._fields.device[2],
    ],
    ids=["tokens", "key ranges", "slots"],
)
def test_a_stale_input_is_still_caught(engine, monkeypatch, stale):
    def capture(buffers, function, rows):
        then = stale(buffers).clone()

        def replay(rows):
            now = stale(buffers).clone()
            stale(buffers).copy_(then)
            logits = function()
            stale(buffers).copy_(now)
            return logits

        return SimpleNamespace(replay=replay)

    monkeypatch.setattr(graphs, "rounding_of", lambda buffers: torch.bfloat16)
    with pytest.raises(CaptureError, match="differ from eager"):
        prove(engine, capture)


@pytest.mark.parametrize(
    ("rows", "error", "passes"),
    [(8, 0.03, True), (2, 0.3, True), (3, 0.3, False), (1, 1, False), (1, torch.nan, False)],
)
def test_a_few_rows_may_move_further_as_when_an_expert_is_swapped(rows, error, passes):
    eager, noise = torch.randn(2, 8, 999, generator=torch.Generator().manual_seed(0))
    eager += 30  # an offset that all logits share hides nothing
    replayed = eager.clone()
    replayed[:rows] += error * noise[:rows]

    if passes:
        check_replay(replayed, eager, "logits", torch.bfloat16)
    else:
        with pytest.raises(CaptureError):
            check_replay(replayed, eager, "logits", torch.bfloat16)


@pytest.mark.parametrize("most", [33, 200, 256, 1024])
def test_a_gpu_pads_a_decode_step_of_over_32_rows_by_less_than_an_eighth(most):
    sizes = decode_sizes(None, most, torch.device("cuda"))

    for rows in range(33, most + 1):
        assert min(size for size in sizes if size >= rows) - rows < rows / 8
    assert decode_sizes([3, 2 * most], most, torch.device("cuda")) == [3]
