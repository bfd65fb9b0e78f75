"""Graphs on the CPU's recording, and the handling of CUDA's failures with its calls mocked."""

import gc
from unittest.mock import MagicMock

import pytest
import torch

from mmcore import LLM
from mmcore.errors import EngineError
from mmcore.step import StepPlan
from mmcore.worker.capture import capture_graphs
from mmcore.worker.encoder_graphs import EncoderGraphs
from mmcore.worker.launched import LaunchedStep
from mmcore_kernels import CaptureError, select_kernels
from mmcore_kernels.cuda.graphs import CudaGraphs
from mmcore_smolvlm.model import TileEncoder
from support.chats import greedy, picture, user
from support.gpu_goldens import (
    FAMILIES,
    assert_answers,
    capture_few_shapes,
    checkpoint_and_cases,
    expected_graphs,
)

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setenv("MMCORE_CPU_ENCODER_GRAPHS", "1")
    return lambda folder: LLM(folder, dtype="float32", device="cpu", max_num_seqs=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_declared_stage_is_captured_and_replays_the_goldens(
    recorded, family, tmp_path, monkeypatch, caplog
):
    folder, cases = checkpoint_and_cases(family, tmp_path, few=True)
    capture_few_shapes(monkeypatch)
    llm = recorded(folder)

    assert llm._frontend.worker_info.graphs == expected_graphs(family, mixed=False), caplog.text
    encoder = llm.llm_engine._steps.core._runner.encoder._encoder
    if isinstance(encoder, EncoderGraphs):
        encoder._encoder = None  # every piece must have a graph
    assert_answers(llm, cases)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda tile: tile + 0 * int(tile.max()), r"test_graph_capture.py:{line} reads"),
        (lambda tile: torch.from_numpy(tile.numpy().copy()), "differ from eager"),
    ],
)
def test_an_encoder_that_reads_on_the_host_runs_eagerly_and_still_answers(
    recorded, vision_model, llm, monkeypatch, caplog, read, cause
):
    encode, chat = TileEncoder.__call__, [user(picture(), "fox")]
    expected = llm.chat(chat, greedy())[0].outputs
    monkeypatch.setattr(TileEncoder, "__call__", lambda self, xs: encode(self, [*map(read, xs)]))

    own = recorded(vision_model)

    assert own._frontend.worker_info.graphs == {"decode": "captured", "encoder": "eager"}
    assert cause.format(line=read.__code__.co_firstlineno) in caplog.text
    assert own.chat(chat, greedy())[0].outputs == expected


def test_a_job_is_split_over_the_graphs_and_comes_back_in_order():
    def doubling(pieces):
        yield
        return [2 * piece.float() for piece in pieces]

    graphs = EncoderGraphs(select_kernels(CPU), doubling, [torch.zeros(3, 2).numpy()], [2, 4])
    pieces = [torch.full((5 if n == 2 else 3, 2), float(n)) for n in range(12)]

    stages = graphs(pieces)
    with pytest.raises(StopIteration) as finished:
        while True:
            next(stages)

    assert [x.tolist() for x in finished.value.value] == [(2 * x).tolist() for x in pieces]


def test_a_stage_that_failed_on_another_rank_runs_eagerly(recorded, vision_model, caplog):
    own, asked = recorded(vision_model), []
    runner = own.llm_engine._steps.core._runner
    parts = runner._family, runner._model, runner._kernels, runner._buffers

    def agree(succeeded):
        asked.append(succeeded)
        return len(asked) == 2

    with torch.inference_mode():
        graphs = capture_graphs(*parts, own._frontend.worker_info.capacity, agree=agree)

    assert (asked, graphs.statuses) == ([True, True], {"decode": "eager", "encoder": "captured"})
    assert "another rank" in caplog.text


def test_python_in_a_recording_runs_at_replay_between_the_native_calls():
    kernels, x = select_kernels(CPU), torch.ones(1, 4)
    doubling, ran = kernels.pack(2 * torch.eye(4)), []

    def step():
        y = kernels.linear(x, doubling)
        kernels._recording.add_python(lambda: ran.append(y.add_(1)))
        return kernels.linear(y, doubling)

    graph = kernels.capture(step, 1)

    assert not ran
    assert graph.replay(1).tolist() == [[6] * 4]


@pytest.fixture
def cuda(monkeypatch):
    mock = MagicMock()
    mock.graph_pool_handle.side_effect = range(9)
    for name in ("device", "stream"):
        getattr(mock, name).return_value.__exit__.return_value = False
    monkeypatch.setattr(torch, "cuda", mock)
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool", "_cuda_clearCublasWorkspaces"):
        monkeypatch.setattr(torch._C, name, getattr(mock, name), raising=False)
    return mock


def test_graphs_share_a_pool_until_a_capture_fails_or_none_is_left(cuda):
    graphs, graph = CudaGraphs(CPU), cuda.CUDAGraph.return_value

    def capture():
        return graphs.capture(lambda: torch.ones(1), 1)

    kept = [capture(), capture()]
    graph.capture_end.side_effect = [RuntimeError("invalidated\nadvice"), None, None, None]
    with pytest.raises(CaptureError, match=r"^invalidated$"):
        capture()
    kept.append(capture())

    assert [one.pool for one in kept] == [0, 0, 1]
    kept.clear()
    assert capture().pool == 2
    assert gc.isenabled() and graph.capture_begin.call_count == graph.capture_end.call_count
    assert {c.kwargs["capture_error_mode"] for c in graph.capture_begin.mock_calls} == {
        "thread_local"
    }


def test_graphs_copy_their_results_to_one_place_if_it_is_large_enough(cuda):
    graphs = CudaGraphs(CPU)
    results = torch.rand(4, 6), torch.rand(3, 2).T.half(), torch.rand(5, 6)

    kept = [graphs.capture(result.clone, 1) for result in results]

    first, smaller, larger = (graph.replay(1) for graph in kept)
    assert first.data_ptr() == smaller.data_ptr() != larger.data_ptr()
    assert torch.equal(smaller, results[1]) and torch.equal(larger, results[2])


def test_a_graph_shares_no_cublas_workspace_with_eager_calls(cuda):
    CudaGraphs(CPU).capture(lambda: torch.ones(1), 1)

    clear, begin, end = "_cuda_clearCublasWorkspaces", "capture_begin", "capture_end"
    calls = [name.rpartition(".")[2] for name, _, _ in cuda.mock_calls]
    assert [name for name in calls if name in (clear, begin, end)] == [clear, begin, end, clear]


def test_an_unsafe_function_never_reaches_cudas_capture(cuda):
    with pytest.raises(CaptureError, match=r"test_graph_capture.py:\d+"):
        CudaGraphs(CPU).capture(lambda: torch.ones(2).nonzero(), 1)

    assert not cuda.CUDAGraph.called


def test_a_sticky_error_stops_the_engine_and_another_does_not(cuda):
    event = MagicMock(**{"synchronize.side_effect": RuntimeError("passing")})
    step = LaunchedStep(StepPlan(), 0, _arrival=(event, CUDA))
    with pytest.raises(RuntimeError, match="passing"):
        step.result()

    cuda.current_stream.return_value.query.side_effect = RuntimeError("illegal memory access")
    with pytest.raises(EngineError, match="illegal memory access"):
        step.result()
