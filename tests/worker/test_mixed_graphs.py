"""Steps with prefills, replayed from the CPU's recording with their padding computed."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mmcore import LLM
from mmcore.layers import Decoder, GatedDeltaNet
from mmcore.worker import capture
from mmcore.worker.mixed_graphs import MixedGraphs, mixed_sizes
from qwen3_5_checkpoints import write_checkpoint
from support.adapters import check_cases
from support.chats import greedy, picture, user
from support.gpu_adapted import quantised_model_and_cases
from support.gpu_goldens import FAMILIES, assert_answers, checkpoint_and_cases

# Between them: axes, inner features, recurrence, experts, windows and spans.
QUICK = ["qwen3_vl", "qwen3_5_moe", "gemma4_dense"]


@pytest.fixture
def replays(monkeypatch):
    """The inputs of each replay, with only a few sizes captured."""
    monkeypatch.setenv("MMCORE_CPU_MIXED_GRAPHS", "1")
    monkeypatch.setattr(capture, "mixed_sizes", lambda width, rows: [16, rows])
    seen, replay = [], MixedGraphs.replay
    monkeypatch.setattr(MixedGraphs, "replay", lambda *a: seen.append(a[1]) or replay(*a))
    return seen


@pytest.fixture
def start(replays):
    def start(folder, status="captured", **settings):
        defaults = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "speculative_config": "none"}
        llm = LLM(folder, dtype="float32", device="cpu", **defaults | settings)
        graphs = llm._frontend.worker_info.graphs
        assert (graphs["decode"], graphs["mixed"]) == ("captured", status)
        replays.clear()
        return llm

    return start


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in FAMILIES]
)
def test_prefills_beside_decodes_replay_the_goldens(start, replays, family, tmp_path):
    folder, cases = checkpoint_and_cases(family, tmp_path, few=True)

    assert_answers(start(folder), cases)

    assert sum(len(inputs.hidden) for inputs in replays) >= len(cases[0]["prompt_token_ids"])
    if family == "qwen3_vl":
        assert any(one.inner_features and one.coordinates is not None for one in replays)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_dense"])
def test_the_triton_kernels_take_a_padded_step(family, tmp_path):
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here.parent), *sys.path])
    flags = {"TRITON_INTERPRET": "1", "MMCORE_CPU_MIXED_GRAPHS": "1", "PYTHONPATH": paths}
    command = [sys.executable, here / "gpu/mixed_through_triton.py", family, tmp_path]

    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-6000:]


def test_adapters_share_a_replayed_step(start, replays, tmp_path):
    folder, cases = quantised_model_and_cases(tmp_path)

    check_cases(start(folder, enable_lora=True), cases, tolerance=0.002)

    assert replays


def test_prompt_logprobs_and_a_multi_token_head_get_what_an_eager_step_gives(
    start, replays, tmp_path, monkeypatch
):
    folder = write_checkpoint(tmp_path, head=True)
    chats = [[user(picture(1), "the quick brown fox " * 12)], [user("a dog")]]
    drafting = {"speculative_config": {"method": ["mtp"], "adaptive": False}}
    engines = [start(folder, **drafting)]
    monkeypatch.setattr(capture, "mixed_sizes", lambda width, rows: [])
    engines.append(start(folder, status="eager", **drafting))

    replayed, eager = (llm.chat(chats, greedy(16, prompt_logprobs=1)) for llm in engines)

    assert replays
    assert [(r.prompt_logprobs, r.outputs) for r in replayed] == [
        (r.prompt_logprobs, r.outputs) for r in eager
    ]
    ours, theirs = (llm.llm_engine._steps.core.scheduler.drafts for llm in engines)
    assert ours.accepted_tokens == theirs.accepted_tokens > 0


def reading_on_the_host(hidden, batch):
    if batch.seen.longest_run > 1:
        int(batch.positions.max())


def trusting_the_longest_run(hidden, batch):
    if 1 < batch.seen.longest_run < len(hidden):
        hidden.neg_()


@pytest.mark.parametrize(
    ("in_a_prefill", "cause"),
    [(reading_on_the_host, "reads a tensor's values"), (trusting_the_longest_run, "differ from")],
)
def test_a_decoder_that_is_safe_only_in_decode_quietly_keeps_those_graphs(
    start, replays, vision_model, monkeypatch, caplog, in_a_prefill, cause
):
    forward = Decoder.forward

    def own_forward(self, hidden, batch):
        in_a_prefill(hidden, batch)
        return forward(self, hidden, batch)

    monkeypatch.setattr(Decoder, "forward", own_forward)
    with caplog.at_level(logging.INFO, "mmcore"):
        llm = start(vision_model, status="eager")

    [record] = [record for record in caplog.records if "mixed step runs" in record.message]
    assert record.levelno == logging.INFO and cause in record.message
    assert llm.chat([user("fox")], greedy(3))[0].error is None and not replays


def test_a_layer_that_keeps_the_wrong_state_in_a_graph_is_found_out(start, tmp_path, monkeypatch):
    call = GatedDeltaNet.__call__

    def forgetful(self, x, batch, *others, **options):
        arrays = batch.recurrent[self._index]
        if len(arrays[0].sources) < len(x) == arrays[0].longest_run > 1:
            arrays = [replace(a, targets=torch.full_like(a.targets, -1)) for a in arrays]
        return call(self, x, replace(batch, recurrent={self._index: arrays}), *others, **options)

    monkeypatch.setattr(GatedDeltaNet, "__call__", forgetful)

    start(write_checkpoint(tmp_path, tower=False), status="eager")


@pytest.mark.parametrize(
    "settings",
    [{"max_num_seqs": 1}, {"max_model_len": 24}, {"num_gpu_blocks_override": 7}],
    ids=str,
)
def test_a_small_engine_proves_the_sizes_that_it_can(start, replays, vision_model, llm, settings):
    own, params = start(vision_model, **settings), greedy(4)

    assert own.generate("a fox", params)[0].outputs == llm.generate("a fox", params)[0].outputs
    assert replays


def test_they_can_be_turned_off_without_the_decode_graphs(start, text_model, monkeypatch):
    monkeypatch.setenv("MMCORE_MIXED_GRAPHS", "0")

    start(text_model, status="eager")


def test_buckets_end_with_the_step_or_where_the_device_is_the_slower():
    assert mixed_sizes(5120, 100) == [16, 32, 64, 96, 100]
    assert (mixed_sizes(5120, 8192)[-1], mixed_sizes(2048, 8192)[-1]) == (1024, 2048)
